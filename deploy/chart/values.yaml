image:
  repository: "" # where you pushed the image that the Dockerfile builds
  tag: "" # the chart's appVersion, if empty
  pullSecrets: []

replicas: 2

# Secrets that you create. All are reloaded when they change.
kubeconfigSecret: vwgate-kubeconfig # key kubeconfig: system:masters on the root shard's bare URL
tlsSecret: vwgate-tls # keys tls.crt and tls.key
clientCASecret: "" # key ca.crt: accept client certificates
frontProxyCASecret: "" # key ca.crt: accept identity headers from kcp's front-proxy
frontProxyNames: [kcp-front-proxy]
shardKubeconfigSecrets: {} # shard name: Secret with key kubeconfig

extraArgs: []

service:
  type: ClusterIP
  port: 443

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}
