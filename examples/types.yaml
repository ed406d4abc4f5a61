# Apply in workspace root. A tenant waits for the terminators of both types that it extends.
apiVersion: tenancy.kcp.io/v1alpha1
kind: WorkspaceType
metadata:
  name: archive
  annotations:
    vwgate/hold-content: "true" # root:archive runs first, on intact content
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
