{{- if (.Values.monitoring).enabled }}
{{- /* One Prometheus may watch several releases, and a healthy one must not hide another's alerts. */}}
{{- $scope := printf "{namespace=%q,service=%q}" .Release.Namespace .Release.Name }}
{{- $rules := .Files.Get "files/alerts.yaml" | fromYaml }}
{{- range $rules.groups }}
{{- range .rules }}
{{- $_ := set . "expr" (regexReplaceAll "vwgate_\\w+" .expr (print "${0}" $scope) | replace "}{" ",") }}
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
