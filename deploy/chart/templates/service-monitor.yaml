{{- if (.Values.monitoring).enabled }}
{{- $monitoring := .Values.monitoring }}
{{- if eq (empty $monitoring.tokenSecret) (empty $monitoring.clientCertSecret) }}
{{- fail "/metrics needs a credential: set either monitoring.tokenSecret or monitoring.clientCertSecret" }}
{{- end }}
{{- if and $monitoring.clientCertSecret (not .Values.clientCASecret) (not (contains "--client-ca-file" (toJson .Values.extraArgs))) }}
{{- fail "the gateway would refuse monitoring.clientCertSecret: set clientCASecret to the CA that signed it" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{ include "vwgate.withLabels" (list (include "vwgate.labels" .) $monitoring.labels) }}
spec:
  selector:
    matchLabels: {{- include "vwgate.labels" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      path: /metrics
      interval: {{ $monitoring.interval | default "30s" }}
      {{- with $monitoring.tokenSecret }}
      authorization:
        credentials: {name: {{ quote . }}, key: token}
      {{- end }}
      tlsConfig:
        serverName: {{ $monitoring.serverName | default (include "vwgate.serviceHost" .) | quote }}
        ca:
          secret:
            name: {{ $monitoring.caSecret | default .Values.tlsSecret | quote }}
            key: {{ $monitoring.caKey | default "ca.crt" | quote }}
        {{- with $monitoring.clientCertSecret }}
        cert:
          secret: {name: {{ quote . }}, key: tls.crt}
        keySecret: {name: {{ quote . }}, key: tls.key}
        {{- end }}
{{- end }}
