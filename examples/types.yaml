# Apply in workspace root. A deleted workspace of the type tenant waits for both root:archive and root:billing.
apiVersion: tenancy.kcp.io/v1alpha1
kind: WorkspaceType
metadata:
  name: archive
  annotations:
    vwgate/hold-content: "true" # keep the content until root:archive has released the workspace
spec:
  terminator: true
  terminatorPermissions:
    - apiGroups: [""]
      resources: [configmaps, secrets]
      verbs: [get, list]
---
apiVersion: tenancy.kcp.io/v1alpha1
kind: WorkspaceType
metadata:
  name: billing
spec:
  terminator: true
---
apiVersion: tenancy.kcp.io/v1alpha1
kind: WorkspaceType
metadata:
  name: tenant
spec:
  extend:
    with:
      - {path: root, name: universal}
      - {path: root, name: archive}
      - {path: root, name: billing}
