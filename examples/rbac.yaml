# Apply in workspace root. It lets user-1 act as root:archive, and user-2 as root:billing.
# `vwgate kubeconfig TERMINATOR --rbac USER` prints the same for your own names.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: terminate-archive}
rules:
  - {apiGroups: [tenancy.kcp.io], resources: [workspacetypes], resourceNames: [archive], verbs: [terminate]}
  - {nonResourceURLs: [/], verbs: [access]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: terminate-archive-user-1}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: terminate-archive}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: user-1}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: terminate-billing}
rules:
  - {apiGroups: [tenancy.kcp.io], resources: [workspacetypes], resourceNames: [billing], verbs: [terminate]}
  - {nonResourceURLs: [/], verbs: [access]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: terminate-billing-user-2}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: terminate-billing}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: user-2}
