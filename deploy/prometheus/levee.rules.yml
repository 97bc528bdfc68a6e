# The scrape job's name must contain "levee", and `instance` must tell the agents apart.
groups:
  - name: levee
    rules:
      - record: fleet:levee_nodes:count
        expr: count(levee_ready)
      - record: fleet:levee_tainted_nodes:count
        expr: sum(max by (instance) (levee_taint))
      - record: fleet:levee_gain_cores:sum
        expr: sum(levee_gain_cores)
      - record: fleet:levee_gain_bytes:sum
        expr: sum(levee_gain_bytes)
      - record: fleet:levee_evictions:increase1h
        expr: sum(increase(levee_evictions_total[1h]))
      - record: fleet:levee_eviction_ratio:1h
        expr: |
          fleet:levee_evictions:increase1h / clamp_min(sum(increase(levee_offline_workloads_total[1h])), 1)
      - record: instance:levee_cpu_reference_seconds:min1h
        expr: |
          min by (instance) (min_over_time(levee_cpu_reference_seconds[1h]))
            * on (instance) group_left (cpumodel) max by (instance, cpumodel) (levee_node_info)

      - alert: LeveeDown
        expr: up{job=~".*levee.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} does not answer, so that node may be unguarded."
          runbook: docs/runbooks.md#leveedown

      - alert: LeveeAbsent
        expr: absent(levee_ready)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "No agent is being scraped."
          runbook: docs/runbooks.md#leveeabsent

      - alert: LeveeNotReady
        expr: levee_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The agent on {{ $labels.instance }} cannot protect its node."
          runbook: docs/runbooks.md#leveenotready

      - alert: LeveeDegraded
        expr: |
          count by (instance) (levee_probe_up{probe!="network"} == 0 or levee_config_ok == 0 or increase(levee_lost_total[10m]) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.instance }} lacks a probe, has refused a configuration or keeps dropping data."
          runbook: docs/runbooks.md#leveedegraded

      - alert: LeveeEviction
        expr: sum by (instance, rule) (increase(levee_rule_evictions_total[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: "Levee has evicted batch work on {{ $labels.instance }}, by the {{ $labels.rule }} rule."
          runbook: docs/runbooks.md#leveeeviction

      - alert: LeveeExtremeKill
        expr: |
          sum by (instance) (increase(levee_rule_evictions_total{rule=~"extreme-kill|last-resort"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "An ExtremeKill on {{ $labels.instance }} may have ended protected work."
          runbook: docs/runbooks.md#leveeextremekill

      - alert: LeveeNodeOom
        expr: sum by (instance) (increase(levee_node_oom_kills_total[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} ran out of memory, and the kernel's OOM killer had to act."
          runbook: docs/runbooks.md#leveenodeoom

      - alert: LeveeLongTaint
        expr: levee_taint{taint!="need-to-stop"} == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had the {{ $labels.taint }} taint for an hour."
          runbook: docs/runbooks.md#leveelongtaint

      - alert: LeveeStuckHold
        expr: levee_held_processes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Work on {{ $labels.instance }} has been held at every scrape for five minutes."
          runbook: docs/runbooks.md#leveestuckhold

      - alert: LeveeStuckVictim
        expr: levee_stuck_victims > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A victim on {{ $labels.instance }} has been killed, but does not exit."
          runbook: docs/runbooks.md#leveestuckvictim

      - alert: LeveeNoRelief
        expr: |
          count by (instance) (levee_memory_unrelieved == 1 or increase(levee_no_reliefs_total[15m]) > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Online work on {{ $labels.instance }} is short of something, and evicting does not help."
          runbook: docs/runbooks.md#leveenorelief

      - alert: LeveeLongWaits
        expr: |
          sum by (instance, workload) (rate(levee_workload_wait_behind_offline_seconds_bucket{le="0.004"}[5m]))
            < 0.99 * sum by (instance, workload) (rate(levee_workload_wait_behind_offline_seconds_count[5m]) > 20)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of the waits of {{ $labels.workload }} behind offline work on {{ $labels.instance }} is over 4 ms."
          runbook: docs/runbooks.md#leveelongwaits

      - alert: LeveeNetworkOverrun
        expr: |
          rate(levee_network_offline_bytes_total[5m]) > 1.5 * avg_over_time(levee_network_allowance_bytes_per_second[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Offline work on {{ $labels.instance }} is far over its {{ $labels.direction }} allowance."
          runbook: docs/runbooks.md#leveenetworkoverrun

      - alert: LeveeEvictionRate
        expr: fleet:levee_eviction_ratio:1h > 0.01 and fleet:levee_evictions:increase1h >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "More than 1% of the offline workloads of the last hour were evicted."
          runbook: docs/runbooks.md#leveeevictionrate

      - alert: LeveeFleetTainted
        expr: |
          fleet:levee_tainted_nodes:count / fleet:levee_nodes:count > 0.1 and fleet:levee_tainted_nodes:count >= 2
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "More than a tenth of the nodes take no offline work."
          runbook: docs/runbooks.md#leveefleettainted

      - alert: LeveeSlowNode
        expr: |
          instance:levee_cpu_reference_seconds:min1h
            > on (cpumodel) group_left ()
          (1.5 * quantile by (cpumodel) (0.5, instance:levee_cpu_reference_seconds:min1h))
          and on (cpumodel) count by (cpumodel) (instance:levee_cpu_reference_seconds:min1h) >= 3
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} computes much more slowly than other nodes with {{ $labels.cpumodel }}."
          runbook: docs/runbooks.md#leveeslownode
