# Prometheus rules. Every replica reports the same workspaces, so each rule takes one figure for all.
groups:
  - name: vwgate
    rules:
      - alert: WorkspaceDeletionStuck
        expr: max by (name) (vwgate_oldest_waiting_seconds{role="terminator"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A deleted workspace has waited for {{ $labels.name }} for over half an hour.
          description: Run vwgate status --older-than 30m, then vwgate why on each workspace.
      - alert: WorkspaceDeletedWithoutItsHold
        expr: sum(increase(vwgate_hold_steps_total{step="missed"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A workspace was deleted before the gateway could protect it, and its content is lost.
      - alert: VwgateShardSilent
        expr: min by (shard) (vwgate_index_age_seconds) > 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway has heard from shard {{ $labels.shard }}, so its new workspaces get no hold.
      - alert: VwgateAbsent
        expr: absent(vwgate_watchers)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway is running, so held deletions wait and new workspaces get no hold.
