# A namespace that cannot be deleted while it is in use, and a ConfigMap in it whose deletion takes two people.
apiVersion: v1
kind: Namespace
metadata:
  name: books
  labels: {vwgate/guard: if-used}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ledger
  namespace: books
  labels: {vwgate/guard: approval}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: approve-deletions}
rules:
  # By name, since other ConfigMaps in root have the history of deletions.
  - {apiGroups: [""], resources: [configmaps], resourceNames: [ledger], verbs: [get, patch, approve-deletion]}
  - {nonResourceURLs: [/], verbs: [access]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: approve-deletions}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: approve-deletions}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: User, name: user-2}
