{{- if .Values.controller.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nvlctl.labels" (list . "controller") | nindent 4 }}
data:
  controller.toml: {{ include "nvlctl.controllerConfig" . | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nvlctl.labels" (list . "controller") | nindent 4 }}
spec:
  type: {{ .Values.controller.serviceType }}
  selector: {{- include "nvlctl.labels" (list . "controller") | nindent 4 }}
  ports:
    - {name: grpc, port: 7472}
    - {name: enrolment, port: 7473}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-controller
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nvlctl.labels" (list . "controller") | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ .Release.Name }}-controller
  # Otherwise a pod that cannot start, for a bad config, would hold up its own correction.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "nvlctl.labels" (list . "controller") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "nvlctl.labels" (list . "controller") | nindent 8 }}
      annotations:
        checksum/config: {{ include "nvlctl.controllerConfig" . | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}-controller
      priorityClassName: system-cluster-critical
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      affinity: {{ toJson .Values.controller.affinity }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 7472
        fsGroup: 7472
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: certificate
          image: {{ include "nvlctl.image" . }}
          command: [nvlctl, pki, issue, controller, {{ .Release.Name }}-controller]
          args:
            - --dir=/etc/nvlctl/pki
            - --out=/certificate/tls
            - --force
            {{- range concat (list (include "nvlctl.host" .) "localhost") .Values.controller.hosts }}
            - {{ printf "--host=%s" . | quote }}
            {{- end }}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nvlctl, readOnly: true}
            - {name: certificate, mountPath: /certificate}
      containers:
        - name: controller
          image: {{ include "nvlctl.image" . }}
          command: [nvl-controller, --config=/etc/nvlctl/controller.toml]
          securityContext: *confined
          ports:
            - {name: grpc, containerPort: 7472}
            - {name: enrolment, containerPort: 7473}
          readinessProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
          resources: {{ toJson .Values.controller.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/nvlctl, readOnly: true}
            - {name: certificate, mountPath: /certificate}
            - {name: state, mountPath: /var/lib/nvl-controller}
            # SQLite fails a large sort or statement if it has nowhere to put a temporary file.
            - {name: temporary, mountPath: /var/tmp}
      volumes:
        - name: config
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: {{ .Release.Name }}-controller}
              - configMap:
                  name: {{ .Values.authority }}
                  items: [{key: ca.crt, path: pki/ca.crt}]
              - secret:
                  name: {{ .Values.authority }}
                  items: [{key: ca.key, path: pki/ca.key}]
              {{- with .Values.controller.secret }}
              - secret: {name: {{ . }}}
              {{- end }}
        - name: certificate
          emptyDir: {medium: Memory}
        - name: temporary
          emptyDir: {}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.controller.storage.className }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.controller.storage.size }}}
{{- end }}
