# What releases 6e3a432 and 2b9f45a offer. Add to this file at each release, and never take anything out.

connection flags: &connection
  --kubeconfig: {takes: one, default: null, required: false}
  --context: {takes: one, default: null, required: false}
  -s: {takes: one, default: null, required: false}
  --server: {takes: one, default: null, required: false}
  --token: {takes: one, default: null, required: false}
  --certificate-authority: {takes: one, default: null, required: false}

commands:
  vwgate:
    --version: {takes: nothing, default: false, required: false}
  approve:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    argument 2: {takes: one, default: null, required: false}
    -n: {takes: one, default: null, required: false}
    --namespace: {takes: one, default: null, required: false}
    --workspace: {takes: one, default: null, required: false}
    --expires-in: {takes: one, default: 1h, required: false}
  archive:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --to: {takes: one, default: null, required: true}
    --recipient: {takes: many, default: null, required: false}
    --plaintext: {takes: nothing, default: false, required: false}
    --concurrency: {takes: one, default: 2, required: false}
    --timeout: {takes: one, default: 30m, required: false}
    --once: {takes: nothing, default: false, required: false}
  archives: {}
  archives list:
    argument 1: {takes: one, default: null, required: true}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
  archives show:
    argument 1: {takes: one, default: null, required: true}
    --identity: {takes: many, default: null, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
  archives verify:
    argument 1: {takes: one, default: null, required: true}
    --identity: {takes: many, default: null, required: false}
  backup:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --to: {takes: one, default: null, required: true}
    --recipient: {takes: many, default: null, required: false}
    --plaintext: {takes: nothing, default: false, required: false}
    --recursive: {takes: nothing, default: false, required: false}
  completion:
    argument 1: {takes: one, default: null, required: true, choices: !!set {bash, fish, zsh}}
  demo:
    --kcp: {takes: one, default: null, required: false}
  doctor:
    <<: *connection
    --terminator: {takes: one, default: null, required: false}
    --initializer: {takes: one, default: null, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, wide, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, wide, yaml}}
  kubeconfig:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --initializer: {takes: nothing, default: false, required: false}
    --cluster: {takes: one, default: null, required: false}
    --rbac: {takes: one, default: null, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --token-file: {takes: one, default: null, required: false}
  legal-hold: {}
  legal-hold clear:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --reason: {takes: one, default: null, required: false}
    -y: {takes: nothing, default: false, required: false}
    --yes: {takes: nothing, default: false, required: false}
    --dry-run: {takes: nothing, default: false, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
  legal-hold list:
    <<: *connection
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
  legal-hold set:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --reason: {takes: one, default: null, required: true}
    --freeze: {takes: nothing, default: false, required: false}
    -y: {takes: nothing, default: false, required: false}
    --yes: {takes: nothing, default: false, required: false}
    --dry-run: {takes: nothing, default: false, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
  override:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    argument 2: {takes: one, default: null, required: false}
    -n: {takes: one, default: null, required: false}
    --namespace: {takes: one, default: null, required: false}
    --workspace: {takes: one, default: null, required: false}
    --reason: {takes: one, default: null, required: true}
    --expires-in: {takes: one, default: 10m, required: false}
  policies:
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
  preview:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    argument 2: {takes: one, default: null, required: false}
    -n: {takes: one, default: null, required: false}
    --namespace: {takes: one, default: null, required: false}
    --workspace: {takes: one, default: null, required: false}
    --cascade: {takes: one, default: background, required: false, choices: !!set {background, foreground, orphan}}
    --cascade-group: {takes: many, default: null, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --exit-code: {takes: nothing, default: false, required: false}
  proposals:
    <<: *connection
    --workspace: {takes: one, default: null, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    -A: {takes: nothing, default: false, required: false}
    --all-workspaces: {takes: nothing, default: false, required: false}
  propose:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    argument 2: {takes: one, default: null, required: false}
    -n: {takes: one, default: null, required: false}
    --namespace: {takes: one, default: null, required: false}
    --workspace: {takes: one, default: null, required: false}
    --reason: {takes: one, default: '', required: false}
  purge:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --reason: {takes: one, default: '', required: false}
    -y: {takes: nothing, default: false, required: false}
    --yes: {takes: nothing, default: false, required: false}
    --dry-run: {takes: nothing, default: false, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
  reject:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    argument 2: {takes: one, default: null, required: false}
    -n: {takes: one, default: null, required: false}
    --namespace: {takes: one, default: null, required: false}
    --workspace: {takes: one, default: null, required: false}
  release:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --terminator: {takes: one, default: null, required: false}
    --initializer: {takes: one, default: null, required: false}
    -y: {takes: nothing, default: false, required: false}
    --yes: {takes: nothing, default: false, required: false}
    --dry-run: {takes: nothing, default: false, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --reason: {takes: one, default: '', required: false}
  restore:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --into: {takes: one, default: null, required: true}
    --identity: {takes: many, default: null, required: false}
    --type: {takes: one, default: null, required: false}
    --recursive: {takes: nothing, default: false, required: false}
    --existing: {takes: nothing, default: false, required: false}
    --timeout: {takes: one, default: 2m, required: false}
    --dry-run: {takes: nothing, default: false, required: false}
  run:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    argument 2: {takes: many, default: null, required: true}
    --initializer: {takes: nothing, default: false, required: false}
    --concurrency: {takes: one, default: 8, required: false}
    --timeout: {takes: one, default: 10m, required: false}
    --once: {takes: nothing, default: false, required: false}
  sandbox:
    argument 1: {takes: many, default: null, required: false}
    --dir: {takes: one, default: sandbox, required: false}
    --kcp: {takes: one, default: null, required: false}
    --shards: {takes: one, default: 1, required: false}
  serve:
    --kubeconfig: {takes: one, default: null, required: false}
    --context: {takes: one, default: null, required: false}
    --shard-kubeconfig: {takes: many, default: null, required: false}
    --bind-address: {takes: one, default: 0.0.0.0, required: false}
    --secure-port: {takes: one, default: 6443, required: false}
    --tls-cert-file: {takes: one, default: null, required: true}
    --tls-private-key-file: {takes: one, default: null, required: true}
    --client-ca-file: {takes: one, default: null, required: false}
    --requestheader-client-ca-file: {takes: one, default: null, required: false}
    --requestheader-allowed-names: {takes: many, default: null, required: false}
    --requestheader-username-headers: {takes: one, default: X-Remote-User, required: false}
    --requestheader-uid-headers: {takes: one, default: X-Remote-Uid, required: false}
    --requestheader-group-headers: {takes: one, default: X-Remote-Group, required: false}
    --requestheader-extra-headers-prefix: {takes: one, default: X-Remote-Extra-, required: false}
    --oidc-issuer-url: {takes: one, default: null, required: false}
    --oidc-client-id: {takes: one, default: null, required: false}
    --oidc-ca-file: {takes: one, default: null, required: false}
    --oidc-username-claim: {takes: one, default: sub, required: false}
    --oidc-username-prefix: {takes: one, default: null, required: false}
    --oidc-groups-claim: {takes: one, default: null, required: false}
    --oidc-groups-prefix: {takes: one, default: '', required: false}
    --oidc-signing-algs: {takes: many, default: [RS256], required: false}
    --oidc-required-claim: {takes: many, default: null, required: false}
    --allow-status-conditions: {takes: nothing, default: false, required: false}
    --lists-from-cache: {takes: nothing, default: false, required: false}
    --no-holds: {takes: nothing, default: false, required: false}
    --no-guards: {takes: nothing, default: false, required: false}
    --cascade-group: {takes: many, default: null, required: false}
    --webhook-allowed-names: {takes: many, default: null, required: false}
    --webhook-secret-file: {takes: one, default: null, required: false}
    --webhook-only: {takes: nothing, default: false, required: false}
    --request-timeout: {takes: one, default: 60s, required: false}
    --max-requests-inflight: {takes: one, default: 400, required: false}
    --max-mutating-requests-inflight: {takes: one, default: 200, required: false}
    --max-watches-per-user: {takes: one, default: 4096, required: false}
    --shutdown-delay-duration: {takes: one, default: 0s, required: false}
    --audit-log-path: {takes: one, default: null, required: false}
    --log-level: {takes: one, default: info, required: false, choices: !!set {debug, error, info, warning}}
    --authentication-drop-groups: {takes: many, default: null, required: false}
    --list-marker: {takes: nothing, default: false, required: false}
    --hold-lift-delay: {takes: one, default: 30s, required: false}
  status:
    <<: *connection
    --terminator: {takes: one, default: null, required: false}
    --initializer: {takes: one, default: null, required: false}
    --older-than: {takes: one, default: 0s, required: false}
    -w: {takes: nothing, default: false, required: false}
    --watch: {takes: nothing, default: false, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, wide, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, wide, yaml}}
    --exit-code: {takes: nothing, default: false, required: false}
  undelete:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    --reason: {takes: one, default: '', required: false}
    -y: {takes: nothing, default: false, required: false}
    --yes: {takes: nothing, default: false, required: false}
    --dry-run: {takes: nothing, default: false, required: false}
    -o: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, yaml}}
  unhold:
    <<: *connection
    -y: {takes: nothing, default: false, required: false}
    --yes: {takes: nothing, default: false, required: false}
    --dry-run: {takes: nothing, default: false, required: false}
  why:
    <<: *connection
    argument 1: {takes: one, default: null, required: true}
    -o: {takes: one, default: null, required: false, choices: !!set {json, wide, yaml}}
    --output: {takes: one, default: null, required: false, choices: !!set {json, wide, yaml}}
    --exit-code: {takes: nothing, default: false, required: false}

signatures:
  vwgate:Connection: "*, kubeconfig=None, context=None, server=None, token=None, certificate_authority=None"
  vwgate:Workspace: "*, cluster, path, object, server, deletion_timestamp=None"
  vwgate:Controller: "connection=None, *, concurrency=8, timeout=600.0, backoff=1.0, max_backoff=60.0, grace=25.0"
  vwgate:Controller.terminator: "self, name"
  vwgate:Controller.initializer: "self, name"
  vwgate:Controller.run: "self, *, once=False"
  vwgate:Controller.serve: "self, stop=None, *, once=False"
  vwgate:RetryAfter: "seconds, reason=''"
  vwgate.sandbox:Sandbox: "directory, *, kcp=None, shards=1, serve_flags=()"
  vwgate.sandbox:Sandbox.client: "self, user, server=None"
  vwgate.sandbox:Sandbox.kubeconfig: "self, user, server=None"
  vwgate.sandbox.admin:Admin.create: "self, cluster, collection, document"
  vwgate.sandbox.admin:Admin.create_type: "self, name, *, cluster='root', hold=False, annotations=None, **spec"
  vwgate.sandbox.admin:Admin.grant: "self, user, name, *, initializer=False"
  vwgate.sandbox.admin:Admin.create_workspace: "self, name, type_name='root:universal', *, parent='root', **spec"
  vwgate.sandbox.admin:Admin.workspace: "self, name, *, parent='root'"
  vwgate.sandbox.admin:Admin.delete_workspace: "self, name, *, parent='root'"
  vwgate.sandbox.admin:Admin.wait_until_gone: "self, name, *, parent='root', timeout=60.0"
  vwgate.sandbox.admin:wait_for: "condition, what, timeout=60.0"

chart values:
  image: {repository: '', tag: '', pullSecrets: []}
  replicas: 2
  kubeconfigSecret: vwgate-kubeconfig
  tlsSecret: vwgate-tls
  clientCASecret: ''
  frontProxyCASecret: ''
  frontProxyNames: [kcp-front-proxy]
  shardKubeconfigSecrets: {}
  extraArgs: []
  service: {type: ClusterIP, port: 443}
  resources: {requests: {cpu: 250m, memory: 256Mi}, limits: {memory: 1Gi}}

chart values of 2b9f45a:
  image:
    repository: ''
    tag: ''
    pullPolicy: ''
    pullSecrets: []
  replicas: 2
  kubeconfigSecret: vwgate-kubeconfig
  kubeconfigContext: ''
  tlsSecret: vwgate-tls
  shardKubeconfigSecrets: {}
  clientCASecret: ''
  frontProxyCASecret: ''
  frontProxyNames: [kcp-front-proxy]
  clientCAKey: ''
  frontProxyCAKey: ''
  certificate:
    enabled: false
    issuerRef: {}
    dnsNames: []
    ipAddresses: []
    duration: ''
    renewBefore: ''
  extraArgs: []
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
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ''
  topologySpreadConstraints: []
  monitoring:
    enabled: false
    labels: {}
    interval: 30s
    tokenSecret: ''
    clientCertSecret: ''
    caSecret: ''
    caKey: ca.crt
    serverName: ''
    dashboard:
      enabled: false
      labels: {}
  networkPolicy:
    enabled: false
    from: []
    egress: []
  archiver:
    enabled: false
    terminator: ''
    to: ''
    recipients: []
    plaintext: false
    kubeconfigSecret: ''
    envSecret: ''
    serviceAccountName: ''
    replicas: 1
    tmpSizeLimit: 10Gi
    extraArgs: []
    extraEnv: []
    extraVolumes: []
    extraVolumeMounts: []
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 1Gi}

metrics:
  vwgate_waiting_workspaces: {type: gauge, labels: !!set {role, name}}
  vwgate_oldest_waiting_seconds: {type: gauge, labels: !!set {role, name}}
  vwgate_requests_total: {type: counter, labels: !!set {route, code}}
  vwgate_request_duration_seconds_bucket: {type: histogram, labels: !!set {route, le}}
  vwgate_requests_in_flight: {type: gauge, labels: !!set {pool}}
  vwgate_watchers: {type: gauge, labels: !!set {}}
  vwgate_tasks: {type: gauge, labels: !!set {}}
  vwgate_reviews_total: {type: counter, labels: !!set {kind, result}}
  vwgate_releases_total: {type: counter, labels: !!set {role}}
  vwgate_hold_steps_total: {type: counter, labels: !!set {step}}
  vwgate_index_clusters: {type: gauge, labels: !!set {shard}}
  vwgate_index_age_seconds: {type: gauge, labels: !!set {shard}}
  vwgate_watch_age_seconds: {type: gauge, labels: !!set {shard, resource}}
  vwgate_inactive_clusters: {type: gauge, labels: !!set {shard}}
  vwgate_unreadable_objects: {type: gauge, labels: !!set {shard}}
  vwgate_deletions: {type: gauge, labels: !!set {state}}
  vwgate_oldest_deletion_seconds: {type: gauge, labels: !!set {state}}
  vwgate_legal_holds: {type: gauge, labels: !!set {}}
  vwgate_failing_holds: {type: gauge, labels: !!set {}}
  vwgate_content_lost_total: {type: counter, labels: !!set {}}
  vwgate_audit_failures_total: {type: counter, labels: !!set {}}

json fields:
  status:
    items: list
    items[].path: str
    items[].cluster: str
    items[].shard: str
    items[].phase: str
    items[].since: str
    items[].ageSeconds: int
    items[].terminators: list
    items[].initializers: list
    items[].contentHeldFor: list
    items[].finalizers: list
    items[].sweeping: bool
    items[].state: str
    items[].turns: list
    items[].turns[].name: str
    items[].turns[].path: str
    items[].turns[].holds: bool
    items[].turns[].turn: str
    items[].turns[].since: str
    items[].turns[].stage: int
    items[].turns[].deadline: str
    items[].turns[].onDeadline: str
    items[].turns[].overdue: bool
    items[].released: list
    items[].skipped: list
    items[].retainedUntil: str
    items[].retainedBy: list
    items[].canUndelete: bool
    items[].purged: bool
    items[].legalHolds: list
    items[].underLegalHold: bool
    items[].frozen: bool
    items[].deletedAncestor: str
    items[].forcedAway: bool
    items[].inactive: bool
    items[].unverified: bool
    items[].problems: list
    items[].conditions: list
    items[].typePaths: dict
    unseen: list
  why:
    kind: str
    text: str
    children: list
    children[].kind: str
    children[].text: str
    children[].command: str
    children[].children: list
    status: dict
    status.path: str
    status.cluster: str
    status.shard: str
    status.phase: str
    status.since: str
    status.ageSeconds: int
    status.terminators: list
    status.initializers: list
    status.contentHeldFor: list
    status.finalizers: list
    status.sweeping: bool
    status.state: str
    status.turns: list
    status.released: list
    status.skipped: list
    status.retainedUntil: str
    status.retainedBy: list
    status.canUndelete: bool
    status.purged: bool
    status.legalHolds: list
    status.underLegalHold: bool
    status.frozen: bool
    status.deletedAncestor: str
    status.forcedAway: bool
    status.inactive: bool
    status.unverified: bool
    status.problems: list
    status.conditions: list
    status.typePaths: dict
  doctor:
    items: list
    items[].check: str
    items[].result: str
    items[].detail: str
    items[].remedy: str
  preview:
    tree: dict
    tree.kind: str
    tree.text: str
    tree.children: list
    counts: dict
    terminators: list
    unseen: dict
    refused: bool
    answer: str
  proposals:
    items: list
    items[].object: str
    items[].state: str
    items[].proposedBy: str
    items[].proposedAt: str
    items[].reason: str
    items[].approvedBy: str
    items[].cluster: str
    items[].path: str
    unseen: list

stored:
  hold annotation: vwgate/hold-content
  hold finalizer: vwgate/hold
  hold condition: {type: ContentHeld, status: "True", message: "Content is kept for: TERMINATOR"}
  guard label: vwgate/guard
  approval annotations:
    vwgate/deletion-proposal: {by: str, uid: str, at: str, reason: str}
    vwgate/deletion-approval: {by: str, uid: str, covers: list, expires: str}
