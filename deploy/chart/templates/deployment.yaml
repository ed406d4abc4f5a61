{{- $secrets := include "vwgate.secrets" . | fromYaml }}
{{- $selector := dict "matchLabels" (include "vwgate.labels" . | fromYaml) }}
{{- range .Values.extraArgs }}
{{- if and ($.Values.history).enabled (has . (list "--no-holds" "--webhook-only")) }}
{{- fail (printf "the history is written as holds are lifted: leave out either history.enabled or %s in extraArgs" .) }}
{{- end }}
{{- if and $.Values.webhookSecret (eq (toString .) "--no-guards") }}
{{- fail "--no-guards turns the webhook off too: leave out either webhookSecret or --no-guards in extraArgs" }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name | quote }}
  labels: {{- include "vwgate.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "vwgate.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{ include "vwgate.withLabels" (list (include "vwgate.labels" .) .Values.podLabels) }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "vwgate.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: 75 # enough for the shutdown delay and then one request timeout
      topologySpreadConstraints:
        {{- range .Values.topologySpreadConstraints }}
        - {{ merge (deepCopy .) (ternary dict (dict "labelSelector" $selector) (hasKey . "labelSelector")) | toJson }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {{ toJson $selector }}
        {{- end }}
      containers:
        - name: vwgate
          {{- include "vwgate.container" . | nindent 10 }}
          args:
            - serve
            - --kubeconfig=/etc/vwgate/kubeconfig/kubeconfig
            {{- with .Values.kubeconfigContext }}
            - {{ printf "--context=%s" . | quote }}
            {{- end }}
            - --tls-cert-file=/etc/vwgate/tls/tls.crt
            - --tls-private-key-file=/etc/vwgate/tls/tls.key
            - --shutdown-delay-duration=10s
            {{- if .Values.clientCASecret }}
            - --client-ca-file=/etc/vwgate/client-ca/ca.crt
            {{- end }}
            {{- if .Values.frontProxyCASecret }}
            - --requestheader-client-ca-file=/etc/vwgate/front-proxy-ca/ca.crt
            - {{ printf "--requestheader-allowed-names=%s" (join "," .Values.frontProxyNames) | quote }}
            {{- end }}
            {{- range $shard, $_ := .Values.shardKubeconfigSecrets }}
            - {{ printf "--shard-kubeconfig=%s=/etc/vwgate/shard-%s/kubeconfig" $shard (sha256sum $shard | trunc 12) | quote }}
            {{- end }}
            {{- if .Values.webhookSecret }}
            - --webhook-secret-file=/etc/vwgate/webhook/secret
            {{- end }}
            {{- if (.Values.history).enabled }}
            - --history
            - --history-ttl={{ .Values.history.ttl | default "400d" }}
            {{- end }}
            {{- if .Values.paused }}
            - --paused
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.extraEnv }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: https, containerPort: 6443}
          startupProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # a client certificate is written here to be loaded
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/vwgate/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- range $folder, $source := $secrets }}
        - name: {{ $folder }}
          {{- toYaml $source | nindent 10 }}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
