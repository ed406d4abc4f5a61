# Prometheus rules for the CronJob, from kube-state-metrics. The chart fills in CRONJOB and MAX_AGE.
name: vwgate-backup
rules:
  - alert: VwgateBackupFailed
    expr: >-
      max(kube_cronjob_status_last_schedule_time{CRONJOB})
      > (max(kube_cronjob_status_last_successful_time{CRONJOB}) or vector(-Inf))
      and max(kube_cronjob_status_active{CRONJOB}) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: The last run could not back up every workspace, or could not prune the store.
      description: The log of the Job's containers names each workspace and the cause.
  - alert: VwgateBackupMissing
    expr: >-
      time() - (max(kube_cronjob_status_last_successful_time{CRONJOB}) or max(kube_cronjob_created{CRONJOB}) or vector(-Inf))
      > MAX_AGE
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No run has backed up every workspace for too long, or kube-state-metrics does not show the CronJob.
      description: vwgate archives check names the workspaces that have no recent backup.
