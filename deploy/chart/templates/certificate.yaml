{{- if (.Values.certificate).enabled }}
{{- $certificate := .Values.certificate }}
{{- $_ := required "set certificate.issuerRef.name to the issuer of kcp's serving certificates" ($certificate.issuerRef).name }}
{{- $host := include "vwgate.serviceHost" . }}
{{- $names := list .Release.Name (trimSuffix ".svc" $host) $host (printf "%s.cluster.local" $host) }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "vwgate.labels" . | nindent 4 }}
spec:
  secretName: {{ quote .Values.tlsSecret }}
  usages: [server auth, digital signature, key encipherment]
  privateKey: {rotationPolicy: Always}
  dnsNames: {{ concat $names ($certificate.dnsNames | default list) | uniq | toJson }}
  {{- range $key, $value := pick $certificate "issuerRef" "ipAddresses" "duration" "renewBefore" }}
  {{- if $value }}
  {{ $key }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
{{- end }}
