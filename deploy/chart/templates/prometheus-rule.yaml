{{- if (.Values.monitoring).enabled }}
{{- /* One Prometheus may watch several releases, and a healthy one must not hide another's alerts. */}}
{{- $scope := printf "{namespace=%q,service=%q}" .Release.Namespace .Release.Name }}
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- if (.Values.backup).enabled }}
{{- $cronJob := printf "namespace=%q,cronjob=%q" .Release.Namespace (include "vwgate.backupName" .) }}
{{- $seconds := mul (.Values.backup.maxAgeHours | default 26) 3600 | toString }}
{{- $backup := .Files.Get "files/backup-alerts.yaml" | replace "{CRONJOB}" (printf "{%s}" $cronJob) | replace "MAX_AGE" $seconds | fromYaml }}
{{- $_ := set $rules "groups" (append $rules.groups $backup) }}
{{- end }}
{{- range $rules.groups }}
{{- range .rules }}
{{- $_ := set . "expr" (regexReplaceAll "\\bvwgate_\\w+" .expr (print "${0}" $scope) | replace "}{" ",") }}
{{- $_ := merge .labels (dict "namespace" $.Release.Namespace "service" $.Release.Name) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ include "vwgate.withLabels" (list (include "vwgate.labels" .) .Values.monitoring.labels) }}
spec: {{- toYaml $rules | nindent 2 }}
{{- end }}
