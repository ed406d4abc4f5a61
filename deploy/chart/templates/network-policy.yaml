{{- if (.Values.networkPolicy).enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "vwgate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "vwgate.labels" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    - ports: [{port: https, protocol: TCP}]
      # To Kubernetes, an empty list would mean everyone.
      from: {{ $policy.from | default (list (dict "podSelector" dict)) | toJson }}
  {{- with $policy.egress }}
  egress: {{ toJson . }}
  {{- end }}
{{- end }}
