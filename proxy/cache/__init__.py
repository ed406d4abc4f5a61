"""The gateway's copy of every shard's LogicalClusters, Workspaces and WorkspaceTypes, and look-ups in it."""
