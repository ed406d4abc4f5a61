{{- if (.Values.backup).enabled }}
{{- $backup := .Values.backup }}
{{- include "vwgate.checkStore" (list "backup" $backup) }}
{{- $secrets := dict "kubeconfig" .Values.kubeconfigSecret }}
{{- $connection := list "--kubeconfig=/etc/vwgate/kubeconfig/kubeconfig" }}
{{- with .Values.kubeconfigContext }}{{ $connection = append $connection (printf "--context=%s" .) }}{{ end }}

{{- $run := concat (list "backup" "--all" (printf "--to=%s" $backup.to)) $connection }}
{{- range $shard, $secret := .Values.shardKubeconfigSecrets }}
{{- $folder := printf "shard-%s" (sha256sum $shard | trunc 12) }}
{{- $_ := set $secrets $folder $secret }}
{{- $run = append $run (printf "--shard-kubeconfig=%s=/etc/vwgate/%s/kubeconfig" $shard $folder) }}
{{- end }}
{{- range $backup.recipients }}{{ $run = append $run (printf "--recipient=%s" .) }}{{ else }}{{ $run = append $run "--plaintext" }}{{ end }}
{{- range $backup.types }}{{ $run = append $run (printf "--type=%s" .) }}{{ end }}
{{- $commands := dict "backup" (concat $run ($backup.extraArgs | default list)) }}

{{- $rules := list }}
{{- range $rule, $value := pick ($backup.prune | default dict) "keepLast" "keepDaily" "keepWeekly" "keepMonthly" "keepDeleted" }}
{{- if and $value (ne (toString $value) "0") }}{{ $rules = append $rules (printf "--%s=%s" (kebabcase $rule) (toJson $value | trimAll "\"")) }}{{ end }}
{{- end }}
{{- if $rules }}
{{- with $backup.prune.kubeconfigSecret }}
{{- $_ := set $secrets "prune" . }}
{{- $connection = list "--kubeconfig=/etc/vwgate/prune/kubeconfig" }}
{{- end }}
{{- $_ := set $commands "prune" (concat (list "archives" "prune" $backup.to "--yes") $connection $rules) }}
{{- end }}
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ include "vwgate.backupName" . | quote }}
  labels: {{- include "vwgate.backupLabels" . | nindent 4 }}
spec:
  schedule: {{ $backup.schedule | default "0 2 * * *" | quote }}
  {{- with $backup.timeZone }}
  timeZone: {{ quote . }}
  {{- end }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # the next run tries again what has failed
      activeDeadlineSeconds: {{ mul ($backup.timeoutHours | default 12) 3600 }} # or one that hangs would keep out all others
      template:
        metadata:
          labels: {{ include "vwgate.withLabels" (list (include "vwgate.backupLabels" .) .Values.podLabels) }}
          {{- with .Values.podAnnotations }}
          annotations: {{ toJson . }}
          {{- end }}
        spec:
          {{- include "vwgate.pod" . | nindent 10 }}
          {{- with $backup.serviceAccountName }}
          serviceAccountName: {{ quote . }}
          {{- end }}
          restartPolicy: Never
          containers: # side by side, so that a workspace that keeps failing does not stop the pruning
            {{- range $name, $args := $commands }}
            - name: {{ $name }}
              {{- include "vwgate.container" $ | nindent 14 }}
              args: {{ toStrings $args | toJson }}
              {{- with $backup.extraEnv }}
              env: {{ toJson . }}
              {{- end }}
              {{- with $backup.envSecret }}
              envFrom: [{secretRef: {name: {{ quote . }}}}]
              {{- end }}
              resources: {{ toJson $backup.resources }}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                {{- range $folder, $_ := $secrets }}
                - {name: {{ $folder }}, mountPath: /etc/vwgate/{{ $folder }}, readOnly: true}
                {{- end }}
                {{- range $backup.extraVolumeMounts }}
                - {{ toJson . }}
                {{- end }}
            {{- end }}
          volumes:
            - name: tmp
              emptyDir: {sizeLimit: {{ $backup.tmpSizeLimit | default "10Gi" | toJson }}}
            {{- range $folder, $secret := $secrets }}
            - name: {{ $folder }}
              secret: {secretName: {{ quote $secret }}, defaultMode: 288} # 0440
            {{- end }}
            {{- range $backup.extraVolumes }}
            - {{ toJson . }}
            {{- end }}
{{- end }}
