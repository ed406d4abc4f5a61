# Apply in workspace root. A deleted workspace of the type customer can be undeleted for seven days.
apiVersion: tenancy.kcp.io/v1alpha1
kind: WorkspaceType
metadata:
  name: customer
  annotations:
    vwgate/retain-for: 7d
spec:
  extend:
    with:
      - {path: root, name: universal}
---
# user-1 may delete the workspaces in root, and take that back.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: delete-and-undelete}
rules:
  - {apiGroups: [tenancy.kcp.io], resources: [workspaces], verbs: [get, list, delete, undelete]}
  - {nonResourceURLs: [/], verbs: [access]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: delete-and-undelete}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: delete-and-undelete}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: user-1}
---
# user-2 may end a retention early, and set and clear legal holds.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: purge-and-legal-hold}
rules:
  - {apiGroups: [tenancy.kcp.io], resources: [workspacetypes], resourceNames: [customer], verbs: [purge]}
  - {apiGroups: [tenancy.kcp.io], resources: [workspaces], verbs: [legal-hold]}
  - {nonResourceURLs: [/], verbs: [access]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: purge-and-legal-hold}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: purge-and-legal-hold}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: user-2}
