{{- define "vwgate.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Maps each folder under /etc/vwgate to the Secret that is mounted there. Secrets that are not set are left out. */}}
{{- define "vwgate.secrets" -}}
{{- $all := dict "kubeconfig" .Values.kubeconfigSecret "tls" .Values.tlsSecret "client-ca" .Values.clientCASecret "front-proxy-ca" .Values.frontProxyCASecret }}
{{- range $shard, $secret := .Values.shardKubeconfigSecrets }}
{{- $_ := set $all (printf "shard-%s" (sha256sum $shard | trunc 12)) $secret }}
{{- end }}
{{- range $folder, $secret := $all }}
{{- if $secret }}
{{ $folder }}: {{ $secret | quote }}
{{- end }}
{{- end }}
{{- end }}
