# What a daemon cannot report itself. Verdicts have no rule, since its webhooks send them.
# Only `critical` is meant to page. `also_by_webhook` marks a lasting state whose start a webhook can announce.
groups:
  - name: meshdog-daemons
    rules:
      - alert: MeshdogDaemonDown
        expr: up{job="meshdog"} == 0
        for: 5m
        labels:
          severity: warning # A node that is lost under a job has already paged, as node_lost.
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer, so no job there is watched."
          next_action: "Check that the node is up, then run `systemctl status meshdog` on it."

      - alert: MeshdogManyDaemonsDown
        expr: count(up{job="meshdog"} == 0) >= 3 and 4 * count(up{job="meshdog"} == 0) > count(up{job="meshdog"})
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value }} daemons, over a quarter of all, do not answer."
          next_action: "Look for a bad upgrade or configuration with `journalctl -u meshdog`, then at the network."

      - alert: MeshdogNotScraped
        expr: absent(up{job="meshdog"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Prometheus has no target in the job meshdog, so dead daemons go unnoticed."
          next_action: "Name the scrape job meshdog, and check its targets."

      - alert: MeshdogNotJudging
        expr: rate(meshdog_ticks_total[2m]) < 1 and on (job, instance) up == 1
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} answers, but its loop has all but stopped."
          next_action: "Save `journalctl -u meshdog` for a bug report, and restart the daemon, which harms no job."

      - alert: MeshdogJobNotJudged
        expr: meshdog_jobs_failing > 0
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} meets an internal error whenever it looks at one of its jobs."
          next_action: "Save `journalctl -u meshdog` for a bug report, and restart the daemon, which harms no job."

      - alert: MeshdogCollectorFailing
        expr: meshdog_collector_success == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The collector {{ $labels.collector }} at {{ $labels.instance }} fails or hangs."
          next_action: "Read its detail in `meshdog status --json` on that node."

      - alert: MeshdogReloadFailed
        expr: meshdog_config_reload_success == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} refused its new configuration, and runs on the old one."
          next_action: "Mend what `journalctl -u meshdog` names and reload, or its next start will fail."

      - alert: MeshdogIncidentsUnsaved
        expr: meshdog_incidents_unsaved > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} cannot write incidents to its disk."
          next_action: "Make room in its state_dir before you restart it, or they are lost."

      - alert: MeshdogWrongKey
        # Nodes are tried only while a job runs, so the window outlasts a short one.
        expr: sum by (job, instance) (increase(meshdog_mesh_dropped_total{reason="key"}[15m])) > 10
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The daemon at {{ $labels.instance }} keeps getting messages that are signed with another key."
          next_action: "`meshdog status` there names the sender. Give both nodes the same key file."

  - name: meshdog-delivery
    rules:
      - alert: MeshdogAlertsDelayed
        expr: max by (target) (meshdog_alert_delay_seconds) > 300
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Alerts to {{ $labels.target }} have been failing for over five minutes."
          next_action: "Run `meshdog alert-test` on a node, and read `meshdog incidents` for what you have missed."

      - alert: MeshdogAlertsLost
        expr: sum by (target) (increase(meshdog_alerts_total{outcome=~"failed|dropped"}[30m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "An alert to {{ $labels.target }} was refused or given up."
          next_action: "Run `meshdog alert-test` on a node, and read `meshdog incidents` for what you have missed."

  - name: meshdog-hardware
    rules:
      - alert: MeshdogBusyGpusUnwatched
        expr: |
          count by (job, instance) (
            avg_over_time(meshdog_gpu_utilization_ratio[10m]) > 0.5
            and max_over_time(meshdog_gpu_watched[10m]) == 0
          )
        for: 20m
        labels:
          severity: info
        annotations:
          summary: "{{ $value }} busy GPUs at {{ $labels.instance }} belong to no job that its daemon watches."
          next_action: "Find the owner with `nvidia-smi`. The job needs watchdog.beat(), and a way to the daemon's socket."

      - alert: MeshdogGpuUnhealthy
        expr: meshdog_gpu_healthy == 0
        for: 15m # A single Xid stays open for ten.
        labels:
          severity: warning
          also_by_webhook: "true"
        annotations:
          summary: "GPU {{ $labels.gpu }} at {{ $labels.instance }} has been unhealthy for 15 minutes."
          next_action: "`meshdog status` there gives the cause and the remedy. Drain the node meanwhile."

      - alert: MeshdogLinkDown
        # Unused ports are always down.
        expr: meshdog_link_up == 0 and max_over_time(meshdog_link_up[1d]) == 1
        for: 5m
        labels:
          severity: warning
          also_by_webhook: "true"
        annotations:
          summary: "The link {{ $labels.link }} at {{ $labels.instance }} was up, and is now down."
          next_action: "Check that port's cable, transceiver and switch port."

      - alert: MeshdogNodeBlamedRepeatedly
        # Every node of a job has the incident, so ids are counted. A hang may be the job's own bug, which each
        # restart repeats, so hangs count once for each job.
        expr: |
          count by (culprit_node) (
            group by (culprit_node, id) (last_over_time(meshdog_incident_culprit_info{kind=~"gpu_fault|node_lost"}[1d]))
            or
            group by (culprit_node, job_key) (last_over_time(meshdog_incident_culprit_info{kind="hang"}[1d]))
          ) >= 3
        labels:
          severity: warning
        annotations:
          summary: "The node {{ $labels.culprit_node }} was blamed {{ $value }} times within a day."
          next_action: "Drain it, and compare its verdicts in `meshdog incidents`."
