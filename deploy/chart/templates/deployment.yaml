{{- $secrets := include "vwgate.secrets" . | fromYaml }}
{{- $selector := dict "matchLabels" (include "vwgate.labels" . | fromYaml) }}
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
