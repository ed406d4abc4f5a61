# Prometheus rules. Every replica reports the same workspaces, so each rule takes one figure for all.
# docs/operate/runbook.md says what to do about each alert.
groups:
  - name: vwgate
    rules:
      # Content is lost, or someone tried to end a hold.
      - alert: WorkspaceDeletedWithoutItsHold
        # Earlier releases have only the second of these counters.
        expr: >-
          sum(increase(vwgate_content_lost_total[15m])) > 0
          or sum(increase(vwgate_hold_steps_total{step="missed"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: kcp swept a workspace before it was released, and its content is lost.
          description: The gateway's log names the workspace, at the level critical.
      - alert: WorkspaceTerminatorRestored
        expr: sum(increase(vwgate_hold_steps_total{step="restore"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Someone removed a holding terminator at kcp, and the gateway put it back.
          description: Look for the step restore in the gateway's log. A controller may be bypassing the gateway.

      # The gateway keeps data that it would otherwise have let go, and a person should look.
      - alert: WorkspaceRetentionPostponed
        expr: max(vwgate_postponed_retentions) > 0
        labels: {severity: critical}
        annotations:
          summary: A retention ended while no gateway was watching, as after an outage or a restore of etcd.
          description: >-
            The workspace stays retained for at most 24 hours more. Run vwgate status, and undelete what should live.
            If that takes longer, run vwgate pause.
      - alert: WorkspaceUnconfirmed
        expr: max(vwgate_unconfirmed_workspaces) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A Workspace names a cluster that does not name it as its owner, so the gateway leaves that cluster alone.
          description: Someone may have edited either object. The gateway's log names the Workspace.
      - alert: VwgateClockSkew
        expr: max by (instance, shard) (abs(vwgate_clock_skew_seconds)) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The clocks of gateway {{ $labels.instance }} and shard {{ $labels.shard }} are over a minute apart.
          description: Retentions and deadlines end only when both clocks say so. Correct the one that is wrong.
      - alert: VwgatePaused
        expr: max(vwgate_paused) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Deletions are paused.
          description: >-
            vwgate status says by whom, and why. End the pause with vwgate resume, or restart the replicas without --paused.

      # A deletion does not get on. One that is retained or under a legal hold waits by design, and raises nothing.
      - alert: WorkspaceDeletionStuck
        expr: max by (name) (vwgate_oldest_waiting_seconds{role="terminator"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A deleted workspace has waited for {{ $labels.name }} for over half an hour.
          description: Run vwgate status --older-than 30m, then vwgate why on each workspace.
      - alert: WorkspaceTerminatorOverdue
        expr: max by (name) (vwgate_overdue_workspaces) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Terminator {{ $labels.name }} is past its vwgate/deadline.
          description: vwgate status marks those workspaces as overdue. Check the terminator's controller.
      - alert: WorkspaceTerminatorSkipped
        expr: sum(increase(vwgate_hold_steps_total{step="skip"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The gateway skipped a terminator at its deadline, so its clean-up was not done.
          description: Look for the step skip in the gateway's log.
      - alert: WorkspaceFinalizerStuck
        expr: max(vwgate_oldest_deletion_seconds{state="finalizing"}) > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A workspace with no terminator left has not gone in half an hour, most likely for a finalizer.
          description: Run vwgate status --older-than 30m, then vwgate why on each workspace.
      - alert: WorkspaceDeletionPending
        expr: max by (state) (vwgate_oldest_deletion_seconds{state=~"pending|undeleting"}) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A workspace has been {{ $labels.state }} for minutes, which should take seconds.
          description: Run vwgate status and vwgate doctor.
      - alert: WorkspaceDeletionStalled
        # This catches what no terminator is blamed for, such as a vwgate/stage that cannot be read.
        # A parent that waits for its children is never the cause, since each child has a state of its own.
        expr: max by (state) (vwgate_oldest_deletion_seconds{state=~"held|terminating"}) > 21600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A deleted workspace has been in the state {{ $labels.state }} for over six hours.
          description: Run vwgate status --older-than 6h, then vwgate why on each workspace.

      # The gateway cannot do its work.
      - alert: VwgateShardSilent
        expr: min by (shard) (vwgate_index_age_seconds) > 30
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway has all its watches on shard {{ $labels.shard }}, so new workspaces there may get no hold.
          description: Run vwgate doctor.
      - alert: VwgateWatchStale
        # On any replica, since each answers controllers from its own watches.
        expr: max by (shard, resource) (vwgate_watch_age_seconds) > 30
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A gateway's watch of {{ $labels.resource }} on shard {{ $labels.shard }} is stale.
          description: Run vwgate doctor, and read that gateway's log.
      - alert: VwgateClusterInactive
        expr: max by (shard) (vwgate_inactive_clusters) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A cluster on shard {{ $labels.shard }} is marked inactive, so kcp stops the shard's wildcard watches.
          description: vwgate doctor names the cluster.
      - alert: VwgateObjectUnreadable
        expr: max by (shard) (vwgate_unreadable_objects) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway cannot read an object or a record on shard {{ $labels.shard }}. Any hold on it stays.
          description: vwgate doctor names the records, and the gateway's log the other objects.
      - alert: VwgateHoldsFailing
        expr: max(vwgate_failing_holds) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway keeps failing to take the next step for some workspaces.
          description: Its log names each workspace and the error. If the history cannot be stored, vwgate doctor says why.
      - alert: VwgateAuditFailing
        expr: sum(increase(vwgate_audit_failures_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A gateway cannot write its audit log, and those events are lost.
          description: Check the disk and the folder of --audit-log-path.
      - alert: VwgateAbsent
        expr: absent(vwgate_watchers)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway is running, so held deletions wait and new workspaces get no hold.
