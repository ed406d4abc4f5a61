{{- if (.Values.archiver).enabled }}
{{- $archiver := .Values.archiver }}
{{- include "vwgate.checkStore" (list "archiver" $archiver) }}
{{- $kubeconfig := required "set archiver.kubeconfigSecret to a Secret with the archiver's kubeconfig" $archiver.kubeconfigSecret }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-archiver
  labels: {{- include "vwgate.archiverLabels" . | nindent 4 }}
spec:
  replicas: {{ ternary $archiver.replicas 1 (hasKey $archiver "replicas") }}
  strategy: {type: Recreate} # deleted workspaces wait meanwhile, and a volume may attach to only one node
  selector:
    matchLabels: {{- include "vwgate.archiverLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{ include "vwgate.withLabels" (list (include "vwgate.archiverLabels" .) .Values.podLabels) }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "vwgate.pod" . | nindent 6 }}
      {{- with $archiver.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      containers:
        - name: archiver
          {{- include "vwgate.container" . | nindent 10 }}
          args:
            - archive
            - {{ required "set archiver.terminator, as in root:archived" $archiver.terminator | quote }}
            - --kubeconfig=/etc/vwgate/kubeconfig/kubeconfig
            - {{ printf "--to=%s" $archiver.to | quote }}
            {{- range $archiver.recipients }}
            - {{ printf "--recipient=%s" . | quote }}
            {{- else }}
            - --plaintext
            {{- end }}
            {{- range $archiver.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with $archiver.extraEnv }}
          env: {{ toJson . }}
          {{- end }}
          {{- with $archiver.envSecret }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          resources: {{ toJson $archiver.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: kubeconfig, mountPath: /etc/vwgate/kubeconfig, readOnly: true}
            {{- range $archiver.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: {{ $archiver.tmpSizeLimit | default "10Gi" | toJson }}}
        - name: kubeconfig
          secret: {secretName: {{ quote $kubeconfig }}, defaultMode: 288} # 0440
        {{- range $archiver.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
