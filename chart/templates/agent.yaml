{{- if .Values.agent.enabled }}
# It has no role. Its token only tells the controller which node its pod is on.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nvlctl.labels" (list . "agent") | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nvlctl.labels" (list . "agent") | nindent 4 }}
data:
  agent.toml: {{ include "nvlctl.agentConfig" . | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nvlctl.labels" (list . "agent") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "nvlctl.labels" (list . "agent") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "nvlctl.labels" (list . "agent") | nindent 8 }}
      annotations:
        checksum/config: {{ include "nvlctl.agentConfig" . | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}-agent
      priorityClassName: system-node-critical
      # To read the stacks of a job that hangs.
      hostPID: true
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.agent.nodeSelector }}
      {{- with .Values.agent.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      # It must go on watching a node that it has had tainted.
      tolerations: [{operator: Exists}]
      # For the host's NICs and address.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      securityContext: {runAsUser: 0}
      initContainers:
        - name: enrol
          image: {{ include "nvlctl.image" . }}
          command:
            - sh
            - -ec
            - |
              NODE="${NODE%"$SUFFIX"}"
              { echo "node = \"$NODE\""; cat /given/agent.toml; } > /etc/nvlctl/agent.toml
              exec nvl-agent --config /etc/nvlctl/agent.toml enrol --node "$NODE" \
                --controller "$CONTROLLER" --authority /given/ca.crt < /given/token
          env:
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: SUFFIX
              value: {{ dig "kubernetes" "node_suffix" "" .Values.controller.config | quote }}
            - name: CONTROLLER
              value: {{ default (include "nvlctl.host" .) .Values.agent.controller | quote }}
          volumeMounts:
            - {name: given, mountPath: /given, readOnly: true}
            - {name: config, mountPath: /etc/nvlctl}
      containers:
        - name: agent
          image: {{ include "nvlctl.image" . }}
          command: [nvl-agent, --config=/etc/nvlctl/agent.toml]
          # For /dev/kmsg, and for every GPU and NIC without claiming any.
          securityContext: {privileged: true}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          resources: {{ toJson .Values.agent.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/nvlctl}
            - {name: state, mountPath: /var/lib/nvl-agent}
      volumes:
        - name: given
          projected:
            sources:
              - configMap: {name: {{ .Release.Name }}-agent}
              - configMap: {name: {{ .Values.authority }}}
              - serviceAccountToken: {audience: nvlctl, path: token, expirationSeconds: 600}
        # Its key never leaves memory, and each new pod enrols afresh.
        - name: config
          emptyDir: {medium: Memory}
        - name: state
          hostPath: {path: {{ .Values.agent.stateDir | quote }}, type: DirectoryOrCreate}
{{- end }}
