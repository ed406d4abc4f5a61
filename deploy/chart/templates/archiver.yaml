{{- if (.Values.archiver).enabled }}
{{- $archiver := .Values.archiver }}
{{- $to := required "set archiver.to to the store, as in s3://archives/kcp" $archiver.to }}
{{- $kubeconfig := required "set archiver.kubeconfigSecret to a Secret with the archiver's kubeconfig" $archiver.kubeconfigSecret }}
{{- if eq (empty $archiver.recipients) (not $archiver.plaintext) }}
{{- fail "an archive has the workspace's Secrets: set either archiver.recipients or archiver.plaintext" }}
{{- end }}

{{- /* The archiver lets kcp sweep what it has stored, so a folder must outlive the pod. */}}
{{- if or (hasPrefix "file:" (lower $to)) (not (contains "://" $to)) }}
{{- $folder := regexReplaceAll "(?i)^file:(//)?" $to "" | clean | printf "%s/" }}
{{- $holder := dict "mountPath" "" }}
{{- range $archiver.extraVolumeMounts }}
{{- if and (hasPrefix (clean .mountPath | printf "%s/") $folder) (gt (len .mountPath) (len $holder.mountPath)) }}
{{- $holder = . }}
{{- end }}
{{- end }}
{{- $lasts := false }}
{{- range $archiver.extraVolumes }}
{{- if and (eq .name ($holder.name | default "")) (omit . "name" "emptyDir" "ephemeral") }}
{{- $lasts = true }}
{{- end }}
{{- end }}
{{- if not $lasts }}
{{- fail (printf "archives in %s would be lost with the pod: mount a persistent volume there with archiver.extraVolumes and archiver.extraVolumeMounts, or set archiver.to to an s3://, gs:// or az:// URL" $to) }}
{{- end }}
{{- end }}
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
            - {{ printf "--to=%s" $to | quote }}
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
