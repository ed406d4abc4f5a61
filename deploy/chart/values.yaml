image:
  repository: "" # where you pushed the image that the Dockerfile builds
  tag: "" # the chart's appVersion, if empty
  pullSecrets: []

replicas: 2

# The names of Secrets that you create. The gateway reloads each when it changes.
# Key `kubeconfig`: a system:masters credential for the root shard. Its server's URL must not have /clusters/ in it.
kubeconfigSecret: vwgate-kubeconfig
# Keys `tls.crt` and `tls.key`: the gateway's serving certificate.
tlsSecret: vwgate-tls
# Key `ca.crt`: if set, the gateway accepts client certificates from this CA.
clientCASecret: ""
# Key `ca.crt`: if set, the gateway accepts identity headers from a front-proxy whose client certificate is from this CA
# and has one of frontProxyNames as its common name.
frontProxyCASecret: ""
frontProxyNames: [kcp-front-proxy]
# For shards that need their own URL, CA or credential: a Secret with the key `kubeconfig`, as in {alpha: alpha-admin}.
shardKubeconfigSecrets: {}

# More flags for `vwgate serve`, as in [--no-guards].
extraArgs: []

service:
  type: ClusterIP
  port: 443

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}
