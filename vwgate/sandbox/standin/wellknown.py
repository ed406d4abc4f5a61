"""kcp's own names for its APIs, labels, annotations and finalizers."""

ROOT = "root"
SHARD_CLUSTER = "system:shard"  # every shard has one of its own
MASTERS = "system:masters"

CORE = "/apis/core.kcp.io/v1alpha1"
CLUSTERS = f"{CORE}/logicalclusters"
SHARDS = f"{CORE}/shards"
TENANCY_GROUP = "tenancy.kcp.io"
WORKSPACES = f"/apis/{TENANCY_GROUP}/v1alpha1/workspaces"
TYPES = f"/apis/{TENANCY_GROUP}/v1alpha1/workspacetypes"

CLUSTER_ANNOTATION = "kcp.io/cluster"
PATH_ANNOTATION = "kcp.io/path"
SHARD_ANNOTATION = "core.kcp.io/shard"
OWNER_ANNOTATION = "experimental.tenancy.kcp.io/owner"
SCHEDULED_ANNOTATION = "internal.tenancy.kcp.io/cluster"  # on a Workspace: the cluster that was chosen for it
TYPE_ANNOTATION = "internal.tenancy.kcp.io/type"
INACTIVE_ANNOTATIONS = ("core.kcp.io/inactive", "internal.kcp.io/inactive")
PHASE_LABEL = "tenancy.kcp.io/phase"

WORKSPACE_FINALIZER = "core.kcp.io/logicalcluster"
SWEEP_FINALIZER = "core.kcp.io/logicalcluster-deletion"
TERMINATOR_FINALIZER = "kcp.io/has-terminators"

# A WorkspaceType asks for a role with spec.<role>. A LogicalCluster lists those who have it in <role>s.
ROLES = {"terminator": "terminating", "initializer": "initializing"}
