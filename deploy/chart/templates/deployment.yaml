{{- $secrets := include "vwgate.secrets" . | fromYaml }}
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
      labels: {{- include "vwgate.labels" . | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # enough for the shutdown delay and then one request timeout
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "vwgate.labels" . | nindent 14 }}
      containers:
        - name: vwgate
          image: "{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          args:
            - serve
            - --kubeconfig=/etc/vwgate/kubeconfig/kubeconfig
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
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp} # certificates embedded in a kubeconfig are written here to be loaded
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/vwgate/{{ $folder }}, readOnly: true}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret: {secretName: {{ quote $secret }}, defaultMode: 288} # 0440
        {{- end }}
