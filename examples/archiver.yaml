# Apply in workspace root. `vwgate archive root:archived` saves each deleted workspace of this type, and those below it.
apiVersion: tenancy.kcp.io/v1alpha1
kind: WorkspaceType
metadata:
  name: archived
  annotations:
    vwgate/hold-content: "true"
    vwgate/include-children: "true"
spec:
  terminator: true
  terminatorPermissions:
    - {apiGroups: ["*"], resources: ["*"], verbs: [get, list]}
  extend:
    with:
      - {path: root, name: universal}
