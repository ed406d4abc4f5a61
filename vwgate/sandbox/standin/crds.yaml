# Each entry becomes a CustomResourceDefinition with a status subresource. Without a schema it accepts any fields.
- group: tenancy.kcp.io
  kind: Workspace
  shortNames: [ws]
  schema:
    type: object
    x-kubernetes-preserve-unknown-fields: true
    properties:
      spec: {type: object, x-kubernetes-preserve-unknown-fields: true}
      status:
        type: object
        default: {}
        x-kubernetes-preserve-unknown-fields: true
        properties:
          phase: {type: string, default: Scheduling}
- {group: tenancy.kcp.io, kind: WorkspaceType}
- {group: core.kcp.io, kind: Shard}
- group: core.kcp.io
  kind: LogicalCluster
  schema:
    type: object
    description: The state of one workspace. It is always named cluster.
    properties:
      spec:
        type: object
        default: {}
        description: What the workspace was created with.
        properties:
          directlyDeletable: {type: boolean}
          createdBy: {type: object, x-kubernetes-preserve-unknown-fields: true, description: The owner.}
          owner: {type: object, x-kubernetes-preserve-unknown-fields: true, description: The Workspace.}
          initializers: &entries
            type: array
            description: The controllers that the workspace waits for.
            items: {type: string, pattern: "^[a-z0-9][-a-z0-9:]*:[a-z0-9]{2}[-a-z0-9]*$"}
          terminators: *entries
      status:
        type: object
        default: {}
        description: Where the workspace is in its life.
        properties:
          URL: {type: string}
          phase:
            type: string
            default: Scheduling
            enum: [Scheduling, Initializing, Ready, Unavailable, Inactive, Terminating, Deleting]
          initializers: *entries
          terminators: *entries
          conditions:
            type: array
            items:
              type: object
              required: [type, status, lastTransitionTime]
              properties:
                type: {type: string}
                status: {type: string}
                reason: {type: string}
                message: {type: string}
                severity: {type: string}
                lastTransitionTime: {type: string, format: date-time}
