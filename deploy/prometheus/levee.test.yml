# promtool test rules levee.test.yml
# In each case node `a` is in trouble, and the others are near it but not.
rule_files: [levee.rules.yml]
evaluation_interval: 1m
tests:
  - name: an agent that is down, beside one that restarts and another exporter
    interval: 1m
    input_series:
      - {series: 'up{job="levee", instance="a"}', values: 1 0x20}
      - {series: 'up{job="levee", instance="b"}', values: 1 1 1 1 1 0 0 1x10}
      - {series: 'up{job="node", instance="c"}', values: 0x20}
    alert_rule_test:
      - eval_time: 3m
        alertname: LeveeDown
        exp_alerts: []
      - eval_time: 6m
        alertname: LeveeDown
        exp_alerts:
          - exp_labels: {instance: a, job: levee, severity: critical}
            exp_annotations:
              summary: "The agent on a does not answer, so that node may be unguarded."
              runbook: docs/runbooks.md#leveedown

  - name: all agents vanish
    interval: 1m
    input_series:
      - {series: 'levee_ready{instance="a"}', values: 1x14 stale}
    alert_rule_test:
      - eval_time: 14m
        alertname: LeveeAbsent
        exp_alerts: []
      - eval_time: 30m
        alertname: LeveeAbsent
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No agent is being scraped."
              runbook: docs/runbooks.md#leveeabsent

  - name: an agent that is not ready, and one that is degraded
    interval: 1m
    input_series:
      - {series: 'levee_ready{instance="a"}', values: 0x30}
      - {series: 'levee_ready{instance="b"}', values: 1x30}
      - {series: 'levee_probe_up{instance="a", probe="memory"}', values: 0x30}
      - {series: 'levee_probe_up{instance="b", probe="memory"}', values: 1x30}
      - {series: 'levee_lost_total{instance="b", kind="alarm"}', values: 0 0 1x30}
    alert_rule_test:
      - eval_time: 6m
        alertname: LeveeNotReady
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "The agent on a cannot protect its node."
              runbook: docs/runbooks.md#leveenotready
      - eval_time: 10m
        alertname: LeveeDegraded
        exp_alerts: []
      - eval_time: 18m
        alertname: LeveeDegraded
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The agent on a lacks a probe, has refused a configuration or keeps dropping data."
              runbook: docs/runbooks.md#leveedegraded

  - name: an ExtremeKill and a node's OOM, beside an eviction and a job's own OOM
    interval: 1m
    input_series:
      - {series: 'levee_rule_evictions_total{instance="a", rule="extreme-kill"}', values: 0 0 1x30}
      - {series: 'levee_rule_evictions_total{instance="b", rule="reserve"}', values: 0 0 1x30}
      - {series: 'levee_node_oom_kills_total{instance="a"}', values: 0 0 1x30}
      - {series: 'levee_node_oom_kills_total{instance="b"}', values: 0x30}
      - {series: 'levee_kernel_oom_kills_total{instance="b"}', values: 0 0 1x30}
    alert_rule_test:
      - eval_time: 3m
        alertname: LeveeExtremeKill
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "An ExtremeKill on a may have ended protected work."
              runbook: docs/runbooks.md#leveeextremekill
      - eval_time: 25m
        alertname: LeveeExtremeKill
        exp_alerts: []
      - eval_time: 3m
        alertname: LeveeNodeOom
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "a ran out of memory, and the kernel's OOM killer had to act."
              runbook: docs/runbooks.md#leveenodeoom

  - name: one eviction, beside a node whose last one is long past
    interval: 1m
    input_series:
      - {series: 'levee_rule_evictions_total{instance="a", rule="reserve"}', values: 0 0 1x30}
      - {series: 'levee_rule_evictions_total{instance="b", rule="reserve"}', values: 7x32}
    alert_rule_test:
      - eval_time: 3m
        alertname: LeveeEviction
        exp_alerts:
          - exp_labels: {instance: a, rule: reserve, severity: info}
            exp_annotations:
              summary: "Levee has evicted batch work on a, by the reserve rule."
              runbook: docs/runbooks.md#leveeeviction
      - eval_time: 25m
        alertname: LeveeEviction
        exp_alerts: []

  - name: a taint that lasts, beside one that clears and a drain
    interval: 1m
    input_series:
      - {series: 'levee_taint{instance="a", taint="oom"}', values: 1x70}
      - {series: 'levee_taint{instance="b", taint="oom"}', values: 1x40 0x30}
      - {series: 'levee_taint{instance="c", taint="need-to-stop"}', values: 1x70}
    alert_rule_test:
      - eval_time: 65m
        alertname: LeveeLongTaint
        exp_alerts:
          - exp_labels: {instance: a, taint: oom, severity: warning}
            exp_annotations:
              summary: "a has had the oom taint for an hour."
              runbook: docs/runbooks.md#leveelongtaint

  - name: a hold and a victim that stay, beside ones that pass
    interval: 1m
    input_series:
      - {series: 'levee_held_processes{instance="a"}', values: 2x10}
      - {series: 'levee_held_processes{instance="b"}', values: 1 0 1 0 1 0 1 1}
      - {series: 'levee_stuck_victims{instance="a"}', values: 1x10}
      - {series: 'levee_stuck_victims{instance="b"}', values: 0 0 1 1 0}
    alert_rule_test:
      - eval_time: 7m
        alertname: LeveeStuckHold
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "Work on a has been held at every scrape for five minutes."
              runbook: docs/runbooks.md#leveestuckhold
      - eval_time: 3m
        alertname: LeveeStuckVictim
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "A victim on a has been killed, but does not exit."
              runbook: docs/runbooks.md#leveestuckvictim

  - name: no relief, of memory and then of another resource
    interval: 1m
    input_series:
      - {series: 'levee_memory_unrelieved{instance="a", pool="node"}', values: 1x5 0x40}
      - {series: 'levee_no_reliefs_total{instance="a"}', values: 0x20 1x20}
      - {series: 'levee_no_reliefs_total{instance="b"}', values: 3x40}
    alert_rule_test:
      - eval_time: 4m
        alertname: LeveeNoRelief
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "Online work on a is short of something, and evicting does not help."
              runbook: docs/runbooks.md#leveenorelief
      - eval_time: 15m
        alertname: LeveeNoRelief
        exp_alerts: []
      - eval_time: 25m
        alertname: LeveeNoRelief
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "Online work on a is short of something, and evicting does not help."
              runbook: docs/runbooks.md#leveenorelief

  - name: evictions rise from a half percent to a tenth
    interval: 1m
    input_series:
      - {series: 'levee_offline_workloads_total{instance="a"}', values: 0+200x200}
      - {series: 'levee_evictions_total{instance="a"}', values: 0+1x100 120+20x99}
      - {series: 'levee_gain_cores{instance="a"}', values: 3x100}
      - {series: 'levee_gain_cores{instance="b"}', values: 4x100}
    alert_rule_test:
      - eval_time: 90m
        alertname: LeveeEvictionRate
        exp_alerts: []
      - eval_time: 150m
        alertname: LeveeEvictionRate
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "More than 1% of the offline workloads of the last hour were evicted."
              runbook: docs/runbooks.md#leveeevictionrate
    promql_expr_test:
      - {expr: "fleet:levee_gain_cores:sum", eval_time: 10m, exp_samples: [{labels: "fleet:levee_gain_cores:sum", value: 7}]}
      - {expr: "fleet:levee_evictions:increase1h", eval_time: 90m, exp_samples: [{labels: "fleet:levee_evictions:increase1h", value: 60}]}

  - name: one tainted node of three, and then two
    interval: 1m
    input_series:
      - {series: 'levee_ready{instance="a"}', values: 1x60}
      - {series: 'levee_ready{instance="b"}', values: 1x60}
      - {series: 'levee_ready{instance="c"}', values: 1x60}
      - {series: 'levee_taint{instance="a", taint="oom"}', values: 1x60}
      - {series: 'levee_taint{instance="a", taint="high-load"}', values: 1x60}
      - {series: 'levee_taint{instance="b", taint="oom"}', values: 0x30 1x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: LeveeFleetTainted
        exp_alerts: []
      - eval_time: 50m
        alertname: LeveeFleetTainted
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "More than a tenth of the nodes take no offline work."
              runbook: docs/runbooks.md#leveefleettainted

  - name: a slow node, beside a whole model that is slower still
    interval: 1m
    input_series:
      - {series: 'levee_node_info{instance="a", cpumodel="fast"}', values: 1x70}
      - {series: 'levee_cpu_reference_seconds{instance="a"}', values: 0.2x70}
      - {series: 'levee_node_info{instance="b", cpumodel="fast"}', values: 1x70}
      - {series: 'levee_cpu_reference_seconds{instance="b"}', values: 0.1x70}
      - {series: 'levee_node_info{instance="c", cpumodel="fast"}', values: 1x70}
      - {series: 'levee_cpu_reference_seconds{instance="c"}', values: 0.11x70}
      - {series: 'levee_node_info{instance="d", cpumodel="slow"}', values: 1x70}
      - {series: 'levee_cpu_reference_seconds{instance="d"}', values: 0.3x70}
      - {series: 'levee_node_info{instance="e", cpumodel="slow"}', values: 1x70}
      - {series: 'levee_cpu_reference_seconds{instance="e"}', values: 0.3x70}
      - {series: 'levee_node_info{instance="f", cpumodel="slow"}', values: 1x70}
      - {series: 'levee_cpu_reference_seconds{instance="f"}', values: 0.35x70}
    alert_rule_test:
      - eval_time: 65m
        alertname: LeveeSlowNode
        exp_alerts:
          - exp_labels: {instance: a, cpumodel: fast, severity: warning}
            exp_annotations:
              summary: "a computes much more slowly than other nodes with fast."
              runbook: docs/runbooks.md#leveeslownode

  - name: long waits of a busy service, beside a healthy one and a daemon that seldom runs
    interval: 1m
    input_series:
      - {series: 'levee_workload_wait_behind_offline_seconds_bucket{instance="a", workload="web", le="0.004"}', values: 0+5800x30}
      - {series: 'levee_workload_wait_behind_offline_seconds_count{instance="a", workload="web"}', values: 0+6000x30}
      - {series: 'levee_workload_wait_behind_offline_seconds_bucket{instance="b", workload="web", le="0.004"}', values: 0+5990x30}
      - {series: 'levee_workload_wait_behind_offline_seconds_count{instance="b", workload="web"}', values: 0+6000x30}
      - {series: 'levee_workload_wait_behind_offline_seconds_bucket{instance="b", workload="cron", le="0.004"}', values: 0+30x30}
      - {series: 'levee_workload_wait_behind_offline_seconds_count{instance="b", workload="cron"}', values: 0+60x30}
    alert_rule_test:
      - eval_time: 25m
        alertname: LeveeLongWaits
        exp_alerts:
          - exp_labels: {instance: a, workload: web, severity: warning}
            exp_annotations:
              summary: "The p99 of the waits of web behind offline work on a is over 4 ms."
              runbook: docs/runbooks.md#leveelongwaits

  - name: an incoming flood, beside a download that loses some packets
    interval: 1m
    input_series:
      - {series: 'levee_network_offline_bytes_total{instance="a", direction="ingress"}', values: 0+180000x30}
      - {series: 'levee_network_allowance_bytes_per_second{instance="a", direction="ingress"}', values: 1000x30}
      - {series: 'levee_network_offline_bytes_total{instance="b", direction="ingress"}', values: 0+70000x30}
      - {series: 'levee_network_allowance_bytes_per_second{instance="b", direction="ingress"}', values: 1000x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: LeveeNetworkOverrun
        exp_alerts:
          - exp_labels: {instance: a, direction: ingress, severity: warning}
            exp_annotations:
              summary: "Offline work on a is far over its ingress allowance."
              runbook: docs/runbooks.md#leveenetworkoverrun
