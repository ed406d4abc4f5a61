image:
  repository: "" # where you pushed the image that the Dockerfile builds
  tag: "" # the chart's appVersion, if empty
  pullPolicy: "" # Kubernetes' default, if empty
  pullSecrets: [] # as in [{name: registry}]

replicas: 2

# The names of Secrets in the release's namespace. The gateway reloads each when it changes.
# Key `kubeconfig`: a system:masters credential for the root shard. Its server's URL must not have /clusters/ in it.
kubeconfigSecret: vwgate-kubeconfig
# The context to use from it, if not its current one. For a Secret that kcp-operator writes, this is shard-base.
kubeconfigContext: ""
# Keys `tls.crt` and `tls.key`: the gateway's serving certificate. Create it, or see `certificate` below.
tlsSecret: vwgate-tls
# For shards that need their own URL, CA or credential: a Secret with the key `kubeconfig`, as in {alpha: alpha-admin}.
shardKubeconfigSecrets: {}

# If set, the gateway accepts client certificates from the CA in this Secret.
clientCASecret: ""
# If set, the gateway accepts identity headers from a front-proxy whose client certificate is from the CA in this Secret
# and has one of frontProxyNames as its common name. With [], any certificate from that CA will do.
frontProxyCASecret: ""
frontProxyNames: [kcp-front-proxy]
# The key that has the CA in each of those Secrets. If empty, it is `tls.crt`, as for kcp, or `ca.crt` where the Secret has
# no `tls.crt`. Do not name `ca.crt` for a CA that cert-manager made: that key has the root above all of kcp's CAs.
clientCAKey: ""
frontProxyCAKey: ""

# Key `secret`: what ends the webhook's URL, for --webhook-secret-file. See docs/install/webhook.md.
webhookSecret: ""

# Stores a ConfigMap in kcp's root for each deletion. See docs/guides/history.md.
# In an upgrade, turn this on only once every replica has the new image.
history:
  enabled: false
  ttl: 400d # from a deletion's last step; 0s keeps it for ever

# Has cert-manager write tlsSecret. The certificate is for the Service's names, and for these.
certificate:
  enabled: false
  issuerRef: {} # as in {name: kcp-server-issuer, kind: Issuer}
  dnsNames: []
  ipAddresses: []
  duration: "" # cert-manager's defaults, if empty
  renewBefore: ""

# Starts the replicas with --paused, so that they let no deleted workspace go. Set it before you restore kcp's etcd.
paused: false
# More flags for `vwgate serve`, as in [--no-guards].
extraArgs: []
# As in a container or a pod.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

service:
  type: ClusterIP
  port: 443
  annotations: {}

resources:
  requests: {cpu: 250m, memory: 256Mi}
  limits: {memory: 1Gi}

# These apply to the archiver's and the backup's pods too.
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
# A constraint with no labelSelector gets the gateway's. If empty, its pods are spread over nodes where possible.
topologySpreadConstraints: []

# A ServiceMonitor and a PrometheusRule, for Prometheus Operator.
monitoring:
  enabled: false
  labels: {} # those by which your Prometheus selects both, as in {release: kube-prometheus-stack}
  interval: 30s
  # Prometheus's credential, for a user with the role vwgate-metrics. Set one of the two.
  tokenSecret: "" # key `token`
  clientCertSecret: "" # keys `tls.crt` and `tls.key`, from the CA in clientCASecret
  # How Prometheus verifies the gateway's certificate.
  caSecret: "" # tlsSecret, if empty
  caKey: ca.crt
  serverName: "" # <release>.<namespace>.svc, if empty
  # A ConfigMap with the dashboard, for Grafana's sidecar.
  dashboard:
    enabled: false
    labels: {} # {grafana_dashboard: "1"}, if empty

networkPolicy:
  enabled: false
  # The peers that may call the gateway: the front-proxy, Prometheus, controllers, and shards that call the guards'
  # webhook. If empty, the pods in the release's namespace.
  from: []
  # Egress rules for the gateway, which needs DNS, every shard and any OIDC issuer. If empty, egress is not limited.
  egress: []

# Runs `vwgate archive`, which saves each deleted workspace of a type and then releases it. See docs/guides/archives.md.
archiver:
  enabled: false
  terminator: "" # as in root:archived
  to: "" # as in s3://archives/kcp, or a folder on a volume in archiver.extraVolumeMounts
  recipients: [] # age public keys
  plaintext: false # in place of recipients
  # Key `kubeconfig`: the archiver's own user, at the gateway or at the front-proxy.
  kubeconfigSecret: ""
  # The store's credential: a Secret of environment variables, or a ServiceAccount that your cloud gives an identity.
  envSecret: ""
  serviceAccountName: ""
  replicas: 1
  tmpSizeLimit: 10Gi # each archive in progress needs up to three times its size
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

# A CronJob that runs `vwgate backup --all` with the gateway's credential, and prunes the store. With monitoring.enabled
# it has two alerts, which need kube-state-metrics. See docs/guides/scheduled-backups.md.
backup:
  enabled: false
  schedule: 0 2 * * *
  timeZone: "" # that of Kubernetes' controller manager, if empty
  to: "" # as in s3://archives/kcp, or a folder on a volume in backup.extraVolumeMounts
  recipients: [] # age public keys
  plaintext: false # in place of recipients
  types: [] # as in [root:tenant], for only those workspaces and all below them
  # The flags of `vwgate archives prune`. Without any rule, nothing is pruned.
  prune:
    keepLast: 0
    keepDaily: 0
    keepWeekly: 0
    keepMonthly: 0
    keepDeleted: "" # as in 365d
    # Pruning asks the gateway for the legal holds, at the URL that kcp publishes. If that is not the gateway's, or the
    # gateway's own credential does not work there, name a Secret with the key `kubeconfig`, for a user with the verbs
    # legal-hold and inspect, at the gateway or at the front-proxy.
    kubeconfigSecret: ""
  maxAgeHours: 26 # since the last run that succeeded, before the alert
  timeoutHours: 12 # after which a run is ended
  # The store's credential: a Secret of environment variables, or a ServiceAccount that your cloud gives an identity.
  envSecret: ""
  serviceAccountName: ""
  tmpSizeLimit: 10Gi # six archives of each shard are in progress at once
  extraArgs: [] # for `vwgate backup`
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
