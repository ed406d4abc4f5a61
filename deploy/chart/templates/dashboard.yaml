{{- if ((.Values.monitoring).dashboard).enabled }}
{{- $labels := .Values.monitoring.dashboard.labels | default (dict "grafana_dashboard" "1") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{ include "vwgate.withLabels" (list (include "vwgate.labels" .) $labels) }}
data:
  vwgate.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
