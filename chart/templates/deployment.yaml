{{- include "pontoon.restoreSections" . -}}
{{- $secret := printf "%s-config" (include "pontoon.fullname" .) }}
{{- $port := int .Values.securePort }}
{{- /* A Node has no address until it is initialised, so the probes cannot use the pod's. */}}
{{- $probeHost := get (dict "0.0.0.0" "127.0.0.1" "::" "::1") .Values.bindAddress | default .Values.bindAddress }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pontoon.fullname" . }}
  namespace: {{ .Release.Namespace }}
  labels:
    {{- include "pontoon.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicaCount }}
  # A rolling update would wait for ever where there are no more Nodes than replicas.
  # No traffic passes through these pods, so none is lost while they are replaced.
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "pontoon.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "pontoon.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        checksum/config: {{ include "pontoon.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "pontoon.serviceAccount" . }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . }}
      {{- end }}
      # The CNI and the cluster's DNS both wait for this pod.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      {{- range $field := list "imagePullSecrets" "nodeSelector" "affinity" }}
      {{- with get $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      tolerations:
        {{- range list "node.cloudprovider.kubernetes.io/uninitialized" "node.kubernetes.io/not-ready" "node.kubernetes.io/network-unavailable" "node-role.kubernetes.io/control-plane" "node-role.kubernetes.io/master" "node.cluster.x-k8s.io/uninitialized" "node.cilium.io/agent-not-ready" }}
        - {key: {{ . }}, operator: Exists, effect: NoSchedule}
        {{- end }}
        - {key: CriticalAddonsOnly, operator: Exists}
        {{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
        - {key: {{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: 120}
        {{- end }}
        {{- with .Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: pontoon-ccm
          {{- /* A number in a values file is a float, and 20261225 would be printed as 2.0261225e+07. */}}
          {{- $tag := .Values.image.tag | default .Chart.AppVersion }}
          image: {{ printf "%s:%v" .Values.image.repository (kindIs "string" $tag | ternary $tag (int64 $tag)) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - --cloud-config=/etc/pontoon/config.yaml
            - --leader-elect-resource-name={{ .Values.leaderElection.leaseName }}
            - --leader-elect-resource-namespace={{ .Release.Namespace }}
            - {{ printf "--bind-address=%s" .Values.bindAddress | quote }}
            - --secure-port={{ $port }}
            - --v={{ .Values.logVerbosityLevel }}
            {{- if eq (toString .Values.logFormat) "json" }}
            - --logging-format=json
            {{- end }}
            {{- with .Values.enabledControllers }}
            - --controllers={{ join "," . }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if or .Values.apiServer.host .Values.extraEnv }}
          env:
            {{- with .Values.apiServer.host }}
            - {name: KUBERNETES_SERVICE_HOST, value: {{ quote . }}}
            - {name: KUBERNETES_SERVICE_PORT, value: {{ quote $.Values.apiServer.port }}}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            # On the host's network this also keeps the replicas on different Nodes.
            - {name: https, containerPort: {{ $port }}, protocol: TCP}
          livenessProbe:
            httpGet: {scheme: HTTPS, host: {{ quote $probeHost }}, port: https, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {scheme: HTTPS, host: {{ quote $probeHost }}, port: https, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/pontoon, readOnly: true}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ .Values.existingConfigSecret | default $secret }}
                  items:
                    - key: {{ empty .Values.existingConfigSecret | ternary "config.yaml" .Values.existingConfigSecretKey }}
                      path: config.yaml
              {{- with .Values.proxmox }}
              {{- if .existingSecret }}
              - secret:
                  name: {{ .existingSecret }}
                  items:
                    - {key: {{ .existingSecretKeys.user }}, path: proxmox/token_id}
                    - {key: {{ .existingSecretKeys.apiToken }}, path: proxmox/token_secret}
                    {{- if and .existingSecretKeys.caCert (not .caCert) }}
                    - {key: {{ .existingSecretKeys.caCert }}, path: proxmox/ca.crt}
                    {{- end }}
              {{- else if and .user .apiToken }}
              - secret:
                  name: {{ $secret }}
                  items:
                    - {key: token_id, path: proxmox/token_id}
                    - {key: token_secret, path: proxmox/token_secret}
              {{- end }}
              {{- if .caCert }}
              - secret:
                  name: {{ $secret }}
                  items:
                    - {key: proxmox-ca.crt, path: proxmox/ca.crt}
              {{- end }}
              {{- end }}
              {{- with .Values.lbmanager.tls }}
              {{- if or .existingSecret .cert }}
              - secret:
                  name: {{ .existingSecret | default $secret }}
                  items:
                    - {key: tls.crt, path: lbmanager/tls.crt}
                    - {key: tls.key, path: lbmanager/tls.key}
                    - {key: ca.crt, path: lbmanager/ca.crt}
              {{- end }}
              {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
