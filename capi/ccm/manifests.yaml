# Generated from chart/ by scripts/lib/render-ccm. Do not edit.
---
# Source: pontoon-ccm/templates/serviceaccount.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: pontoon-ccm
  namespace: kube-system
  labels:
    app.kubernetes.io/name: "pontoon-ccm"
    app.kubernetes.io/instance: "pontoon-ccm"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: pontoon-capi
---
# Source: pontoon-ccm/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: pontoon-ccm
  labels:
    app.kubernetes.io/name: "pontoon-ccm"
    app.kubernetes.io/instance: "pontoon-ccm"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: pontoon-capi
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services/status]
    verbs: [patch]
  # Its UID tells this cluster from others that use the same agents.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
---
# Source: pontoon-ccm/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: pontoon-ccm
  labels:
    app.kubernetes.io/name: "pontoon-ccm"
    app.kubernetes.io/instance: "pontoon-ccm"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: pontoon-capi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: pontoon-ccm
subjects:
  - kind: ServiceAccount
    name: pontoon-ccm
    namespace: kube-system
---
# Source: pontoon-ccm/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: pontoon-ccm
  namespace: kube-system
  labels:
    app.kubernetes.io/name: "pontoon-ccm"
    app.kubernetes.io/instance: "pontoon-ccm"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: pontoon-capi
rules:
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["cloud-controller-manager"]
    verbs: [get, update]
  # It holds the renewed certificate for the agents. The key stays in the Secret, which the CCM cannot change.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [pontoon-ccm-certificate]
    verbs: [get, update]
---
# Source: pontoon-ccm/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: pontoon-ccm
  namespace: kube-system
  labels:
    app.kubernetes.io/name: "pontoon-ccm"
    app.kubernetes.io/instance: "pontoon-ccm"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: pontoon-capi
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: pontoon-ccm
subjects:
  - kind: ServiceAccount
    name: pontoon-ccm
    namespace: kube-system
---
# Source: pontoon-ccm/templates/deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: pontoon-ccm
  namespace: kube-system
  labels:
    app.kubernetes.io/name: "pontoon-ccm"
    app.kubernetes.io/instance: "pontoon-ccm"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: pontoon-capi
spec:
  replicas: 2
  # A rolling update would wait for ever where there are no more Nodes than replicas.
  # No traffic passes through these pods, so none is lost while they are replaced.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: "pontoon-ccm"
      app.kubernetes.io/instance: "pontoon-ccm"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: "pontoon-ccm"
        app.kubernetes.io/instance: "pontoon-ccm"
        app.kubernetes.io/version: "0.1.0"
        app.kubernetes.io/managed-by: pontoon-capi
      annotations:
        checksum/config: "1a6ddd3533d91cae4b3742d4294fb07ee863a4d667fe598f01365bd68a18bcfd"
    spec:
      serviceAccountName: pontoon-ccm
      priorityClassName: system-cluster-critical
      # The CNI and the cluster's DNS both wait for this pod.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - preference:
              matchExpressions:
              - key: node-role.kubernetes.io/control-plane
                operator: Exists
            weight: 100
      tolerations:
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoSchedule}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists, effect: NoSchedule}
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
        - {key: node-role.kubernetes.io/master, operator: Exists, effect: NoSchedule}
        - {key: node.cluster.x-k8s.io/uninitialized, operator: Exists, effect: NoSchedule}
        - {key: node.cilium.io/agent-not-ready, operator: Exists, effect: NoSchedule}
        - {key: CriticalAddonsOnly, operator: Exists}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 120}
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 120}
      securityContext:
        fsGroup: 65532
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: pontoon-ccm
          image: "localhost/pontoon-ccm:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --cloud-config=/etc/pontoon/config.yaml
            - --leader-elect-resource-name=cloud-controller-manager
            - --leader-elect-resource-namespace=kube-system
            - "--bind-address=0.0.0.0"
            - --secure-port=10258
            - --v=2
          ports:
            # On the host's network this also keeps the replicas on different Nodes.
            - {name: https, containerPort: 10258, protocol: TCP}
          livenessProbe:
            httpGet: {scheme: HTTPS, host: "127.0.0.1", port: https, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, host: "127.0.0.1", port: https, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/pontoon, readOnly: true}
      volumes:
        - name: config
          projected:
            defaultMode: 288
            sources:
              - secret:
                  name: pontoon-ccm-config
                  items:
                    - key: config.yaml
                      path: config.yaml
              - secret:
                  name: pontoon-ccm-config
                  items:
                    - {key: token_id, path: proxmox/token_id}
                    - {key: token_secret, path: proxmox/token_secret}
                    - {key: proxmox-ca.crt, path: proxmox/ca.crt}
              - secret:
                  name: pontoon-ccm-config
                  items:
                    - {key: tls.crt, path: lbmanager/tls.crt}
                    - {key: tls.key, path: lbmanager/tls.key}
                    - {key: ca.crt, path: lbmanager/ca.crt}
