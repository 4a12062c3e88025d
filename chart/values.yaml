# Each comment describes the value below it. docs/reference/helm-values.md is made from them.

image:
  # The image's name. `scripts/package --registry` writes your registry here.
  repository: localhost/pontoon-ccm
  # Empty means the chart's appVersion.
  tag: ""
  # `Always`, `IfNotPresent` or `Never`.
  pullPolicy: IfNotPresent
# Secrets for a private registry, as in `[{name: registry}]`.
imagePullSecrets: []

# One Proxmox VE cluster. For several, use `config.clusters` instead.
proxmox:
  # Required: `https://pve1.example.com:8006`, or a list of the cluster's hosts to fail over between.
  apiURL: ""
  # The token's ID, such as `kubernetes@pve!ccm`.
  user: ""
  # The token's secret.
  apiToken: ""
  # The text of `/etc/pve/pve-root-ca.pem`. Leave it empty if the certificate is publicly trusted.
  caCert: ""
  # A Secret to use in place of `user` and `apiToken`.
  existingSecret: ""
  existingSecretKeys:
    # That Secret's key for the token's ID.
    user: token_id
    # Its key for the token's secret.
    apiToken: token_secret
    # Its key for the CA, if it has one.
    caCert: ""
  # Do not verify Proxmox's certificate.
  insecure: false
  # Seconds that a call may take.
  timeout: 10
  # The Nodes' region label. The Proxmox CSI plugin must be given the same name.
  region: proxmox

# The load balancer agents. Without them, only Nodes are looked after.
lbmanager:
  # The agent's management address, or a list with that of every agent in the group.
  hostname: ""
  # For addresses that have no port.
  port: "9999"
  tls:
    # The client certificate as PEM text, best given with `--set-file`. Required with `hostname`. The CCM renews it.
    cert: ""
    # Its key, likewise.
    key: ""
    # The agents' `ca.pem`, likewise.
    caCert: ""
    # A Secret with `tls.crt`, `tls.key` and `ca.crt`, to use in place of the three above.
    existingSecret: ""
  # Services with this `loadBalancerClass` are served, and so are those with none.
  class: pontoon/ipvs
  # Leave Services without a class to another load balancer.
  classOnly: false

# Cloud config, merged over what the values above give.
config: {}
# A Secret that holds the whole cloud config, in place of the values above. `lbmanager.tls` is still mounted, as
# `lbmanager/{tls.crt,tls.key,ca.crt}` beside it.
existingConfigSecret: ""
# The cloud config's key in that Secret.
existingConfigSecretKey: config.yaml

# Any of `cloud-node`, `cloud-node-lifecycle` and `service`. Empty means all. With `lbmanager`, it must have `service`.
enabledControllers: []
# 4 adds debug lines, and 6 traces.
logVerbosityLevel: 2
# `text` or `json`.
logFormat: text
# More flags for the program.
extraArgs: []
# More environment variables for it.
extraEnv: []
# More volumes for the pod.
extraVolumes: []
# Where to mount them.
extraVolumeMounts: []

leaderElection:
  # The Lease, in the release's namespace.
  leaseName: cloud-controller-manager

apiServer:
  # Where the API server is, for clusters whose `kubernetes` Service does not work before the CNI does.
  host: ""
  # Its port.
  port: 6443

# Where probes and metrics are served, on the Node's own network.
bindAddress: 0.0.0.0
# Their HTTPS port.
securePort: 10258
# The pod shares its host's network, so each replica needs a Node of its own.
replicaCount: 2

serviceMonitor:
  # Make a ServiceMonitor for the CCM. It needs the Prometheus Operator.
  enabled: false
  # The agents' `metrics.listen` addresses, as in `["192.0.2.2:9100"]`. They get a ScrapeConfig.
  agents: []
  # The time between scrapes. The alert rules need at most `1m`.
  interval: 30s
  # Labels by which your Prometheus selects both, such as `release: kube-prometheus-stack`.
  labels: {}
prometheusRule:
  # Make a PrometheusRule with the alerts.
  enabled: false
  # Labels by which your Prometheus selects it.
  labels: {}
grafanaDashboard:
  # Make a ConfigMap with the dashboard.
  enabled: false
  # Labels by which Grafana's sidecar finds it.
  labels: {grafana_dashboard: "1"}

serviceAccount:
  # Make the ServiceAccount.
  create: true
  # Empty means the release's name, or `default` if none is made.
  name: ""
  # Its annotations.
  annotations: {}
rbac:
  # Make the roles and their bindings.
  create: true

# The container's requests and limits.
resources:
  requests:
    cpu: 10m
    memory: 32Mi

# The pod's priority.
priorityClassName: system-cluster-critical
# Use it to keep the credentials off other Nodes.
nodeSelector: {}
# Control-plane Nodes are preferred.
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - weight: 100
        preference:
          matchExpressions:
            - key: node-role.kubernetes.io/control-plane
              operator: Exists
# Added to those that let the pod start on a Node that has neither been initialised nor a CNI.
tolerations: []

# More annotations for the pod.
podAnnotations: {}
# More labels for it.
podLabels: {}
# It runs as a user without privileges.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile:
    type: RuntimeDefault
# It has no capabilities, and a read-only root.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# In place of the chart's name, in labels.
nameOverride: ""
# In place of the release's name, in the objects' names.
fullnameOverride: ""
