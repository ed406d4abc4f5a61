{{/*
`helm upgrade --reuse-values` gives the templates none of the defaults that are newer than the installed chart. So they
read a nested value as (.Values.a).b, and repeat a default where it is needed.
*/}}

{{- define "vwgate.labels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The name differs, so that the gateway's Service and PodDisruptionBudget do not select the archiver. */}}
{{- define "vwgate.archiverLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-archiver
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "vwgate.backupLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}-backup
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* A CronJob's name has at most 52 characters. */}}
{{- define "vwgate.backupName" -}}
{{ .Release.Name | trunc 45 | trimSuffix "." }}-backup
{{- end }}

{{/* Takes the chart's own labels as YAML, and the user's as a map. Ours win, since selectors depend on them. */}}
{{- define "vwgate.withLabels" -}}
{{- $labels := fromYaml (first .) }}
{{- range $key, $value := last . }}
{{- if not (hasKey $labels $key) }}{{ $_ := set $labels $key (toString $value) }}{{ end }}
{{- end }}
{{- toJson $labels }}
{{- end }}

{{- define "vwgate.serviceHost" -}}
{{ .Release.Name }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* What all pods have in common. */}}
{{- define "vwgate.pod" -}}
automountServiceAccountToken: false
imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- range $key, $value := pick .Values "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "vwgate.container" -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"" -}} {{- /* a number has no exponent then */ -}}
image: "{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ $tag }}"
{{- with .Values.image.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Maps each folder under /etc/vwgate to the source of its volume. Secrets that are not set are left out. */}}
{{- define "vwgate.secrets" -}}
{{- $whole := dict "kubeconfig" .Values.kubeconfigSecret "tls" .Values.tlsSecret "webhook" .Values.webhookSecret }}
{{- range $shard, $secret := .Values.shardKubeconfigSecrets }}
{{- $_ := set $whole (printf "shard-%s" (sha256sum $shard | trunc 12)) $secret }}
{{- end }}
{{- range $folder, $secret := $whole }}
{{- if $secret }}
{{ $folder }}:
  secret: {secretName: {{ quote $secret }}, defaultMode: 288} # 0440
{{- end }}
{{- end }}
{{- with .Values.clientCASecret }}
client-ca: {{- include "vwgate.ca" (list $ . $.Values.clientCAKey) | nindent 2 }}
{{- end }}
{{- with .Values.frontProxyCASecret }}
front-proxy-ca: {{- include "vwgate.ca" (list $ . $.Values.frontProxyCAKey) | nindent 2 }}
{{- end }}
{{- end }}

{{/*
A volume in which ca.crt is the CA to trust. Takes the chart, a Secret, and its key or "".

In a CA's Secret from cert-manager, tls.crt is the CA, and ca.crt is the root that also signed the CA of the tenants'
certificates. Helm cannot see which keys a Secret has, so the kubelet chooses: it writes a projected volume's sources in
order, and the second replaces ca.crt only if there is a tls.crt. It covers the CA's private key in the same way.
In the gateway's own tlsSecret, tls.crt is no CA.
*/}}
{{- define "vwgate.ca" -}}
{{- $secret := index . 1 }}
{{- $key := index . 2 | default (ternary "ca.crt" "" (eq (toString $secret) (toString (first .).Values.tlsSecret))) }}
{{- if $key -}}
secret:
  secretName: {{ quote $secret }}
  defaultMode: 288
  items: [{key: {{ quote $key }}, path: ca.crt}]
{{- else -}}
projected:
  defaultMode: 288
  sources:
    - secret: {name: {{ quote $secret }}}
    - secret:
        name: {{ quote $secret }}
        optional: true
        items: [{key: tls.crt, path: ca.crt}, {key: tls.crt, path: tls.key}]
{{- end }}
{{- end }}

{{/* Takes "archiver" or "backup", and its values. It fails on a store that would leak or lose archives. */}}
{{- define "vwgate.checkStore" -}}
{{- $name := first . }}
{{- $writer := last . }}
{{- $to := required (printf "set %s.to to the store, as in s3://archives/kcp" $name) $writer.to }}
{{- if eq (empty $writer.recipients) (not $writer.plaintext) }}
{{- fail (printf "an archive has the workspace's Secrets: set either %[1]s.recipients or %[1]s.plaintext" $name) }}
{{- end }}

{{- /* An archive may be the only copy, so a folder must outlive the pod. */}}
{{- if or (hasPrefix "file:" (lower $to)) (not (contains "://" $to)) }}
{{- $folder := regexReplaceAll "(?i)^file:(//)?" $to "" | clean | printf "%s/" }}
{{- $holder := dict "mountPath" "" }}
{{- range $writer.extraVolumeMounts }}
{{- if and (hasPrefix (clean .mountPath | printf "%s/") $folder) (gt (len .mountPath) (len $holder.mountPath)) }}
{{- $holder = . }}
{{- end }}
{{- end }}
{{- $lasts := false }}
{{- range $writer.extraVolumes }}
{{- if and (eq .name ($holder.name | default "")) (omit . "name" "emptyDir" "ephemeral") }}
{{- $lasts = true }}
{{- end }}
{{- end }}
{{- if not $lasts }}
{{- fail (printf "archives in %[2]s would be lost with the pod: mount a persistent volume there with %[1]s.extraVolumes and %[1]s.extraVolumeMounts, or set %[1]s.to to an s3://, gs:// or az:// URL" $name $to) }}
{{- end }}
{{- end }}
{{- end }}
