# Run with: promtool test rules dashboards/rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a steady flow and copies of one text are silent, and a wave of distinct texts fires
    interval: 1m
    input_series:
      - series: 'blockmark_distinct_marked_texts_total{key="a"}'
        values: 0+3x120 460+100x10
      - series: 'blockmark_alerts_total{key="a"}'
        values: 0+3x60 5000+5000x70
      - series: 'blockmark_verdicts_total{key="none",verdict="too_short"}'
        values: 0+1000x131
    alert_rule_test:
      - {alertname: BlockmarkMarkedSurge, eval_time: 5m, exp_alerts: []}
      - {alertname: BlockmarkMarkedSurge, eval_time: 100m, exp_alerts: []}
      - alertname: BlockmarkMarkedSurge
        eval_time: 124m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Far more distinct marked texts are arriving than usual
              runbook: dashboards/RUNBOOK.md#blockmarkmarkedsurge

  - name: a mean of 0.95 is silent, and a fall to 0.5 fires
    interval: 1m
    input_series:
      - series: 'blockmark_match_ratio_count{verdict="watermarked"}'
        values: 0+10x230
      - series: 'blockmark_match_ratio_sum{verdict="watermarked"}'
        values: 0+9.5x200 1905+5x29
    alert_rule_test:
      - {alertname: BlockmarkMatchRatioFalling, eval_time: 200m, exp_alerts: []}
      - alertname: BlockmarkMatchRatioFalling
        eval_time: 228m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Flagged texts match fewer of their blocks than they did
              runbook: dashboards/RUNBOOK.md#blockmarkmatchratiofalling

  - name: hits at the bound are silent, and five times as many fire
    interval: 1m
    input_series:
      - series: 'blockmark_decoy_trials_total'
        values: 0+1000x150
      - series: 'blockmark_decoy_hits_total{level="0.01"}'
        values: 0+10x100 1050+50x49
      - series: 'blockmark_decoy_hits_total{level="0.0001"}'
        values: 0+0.1x150
    alert_rule_test:
      - {alertname: BlockmarkDecoyAboveBound, eval_time: 100m, exp_alerts: []}
      - alertname: BlockmarkDecoyAboveBound
        eval_time: 140m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Traffic scores too well under a key that marks nothing, so p-values cannot be trusted
              runbook: dashboards/RUNBOOK.md#blockmarkdecoyabovebound

  - name: hits in the far tail fire by themselves
    interval: 1m
    input_series:
      - series: 'blockmark_decoy_trials_total'
        values: 0+1000x150
      - series: 'blockmark_decoy_hits_total{level="0.01"}'
        values: 0+2x150
      - series: 'blockmark_decoy_hits_total{level="0.0001"}'
        values: 0x100 2+2x49
    alert_rule_test:
      - {alertname: BlockmarkDecoyAboveBound, eval_time: 100m, exp_alerts: []}
      - alertname: BlockmarkDecoyAboveBound
        eval_time: 140m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Traffic scores too well under a key that marks nothing, so p-values cannot be trusted
              runbook: dashboards/RUNBOOK.md#blockmarkdecoyabovebound

  - name: a short spike is silent, and lasting lag fires
    interval: 1m
    input_series:
      - series: 'blockmark_lag_records{topic="events",partition="0"}'
        values: 0 50000 50000 0x7 20000x10
    alert_rule_test:
      - {alertname: BlockmarkLagHigh, eval_time: 2m, exp_alerts: []}
      - {alertname: BlockmarkLagHigh, eval_time: 8m, exp_alerts: []}
      - alertname: BlockmarkLagHigh
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, topic: events}
            exp_annotations:
              summary: Processors are falling behind
              runbook: dashboards/RUNBOOK.md#blockmarklaghigh

  - name: idleness with no lag is silent, and lag with no progress fires
    interval: 1m
    input_series:
      - series: 'blockmark_ready{instance="a"}'
        values: 1x30
      - series: 'blockmark_events_total{instance="a"}'
        values: 5x30
      - series: 'blockmark_lag_records{instance="a",partition="0"}'
        values: 0x15 7x14
    alert_rule_test:
      - {alertname: BlockmarkStalled, eval_time: 14m, exp_alerts: []}
      - alertname: BlockmarkStalled
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: A process is up but does no work
              runbook: dashboards/RUNBOOK.md#blockmarkstalled

  - name: a rebalance is silent, and staying unready fires
    interval: 1m
    input_series:
      - series: 'blockmark_ready{instance="a"}'
        values: 1 0 1x8 0x10
    alert_rule_test:
      - {alertname: BlockmarkStalled, eval_time: 1m, exp_alerts: []}
      - {alertname: BlockmarkStalled, eval_time: 8m, exp_alerts: []}
      - alertname: BlockmarkStalled
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: A process is up but does no work
              runbook: dashboards/RUNBOOK.md#blockmarkstalled

  - name: a few bad records are silent, and a tenth fires
    interval: 1m
    input_series:
      - series: 'blockmark_events_total{job="blockmark-processor"}'
        values: 0+1000x50
      - series: 'blockmark_rejections_total{job="blockmark-processor",code="bad_json"}'
        values: 0+2x30 160+100x19
    alert_rule_test:
      - {alertname: BlockmarkRejectsHigh, eval_time: 30m, exp_alerts: []}
      - alertname: BlockmarkRejectsHigh
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning, job: blockmark-processor}
            exp_annotations:
              summary: More than 1% of records are rejected
              runbook: dashboards/RUNBOOK.md#blockmarkrejectshigh

  - name: a quick restart is silent, and staying down fires
    interval: 1m
    input_series:
      - series: 'up{job="blockmark-processor",instance="a"}'
        values: 1 0 1x8 0x10
    alert_rule_test:
      - {alertname: BlockmarkProcessorDown, eval_time: 2m, exp_alerts: []}
      - {alertname: BlockmarkProcessorDown, eval_time: 8m, exp_alerts: []}
      - alertname: BlockmarkProcessorDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: blockmark-processor, instance: a}
            exp_annotations:
              summary: A processor does not answer
              runbook: dashboards/RUNBOOK.md#blockmarkprocessordown

  - name: a quick restart is silent, and staying down fires
    interval: 1m
    input_series:
      - series: 'up{job="blockmark-worker",instance="w"}'
        values: 1 0 1x8 0x10
    alert_rule_test:
      - {alertname: BlockmarkWorkerDown, eval_time: 2m, exp_alerts: []}
      - {alertname: BlockmarkWorkerDown, eval_time: 8m, exp_alerts: []}
      - alertname: BlockmarkWorkerDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, job: blockmark-worker, instance: w}
            exp_annotations:
              summary: A generator worker does not answer
              runbook: dashboards/RUNBOOK.md#blockmarkworkerdown

  - name: never having had a worker is silent, and one that vanishes fires
    interval: 1m
    input_series:
      - series: 'up{job="blockmark-worker",instance="w"}'
        values: _x10 1x5 stale
    alert_rule_test:
      - {alertname: BlockmarkWorkerDown, eval_time: 8m, exp_alerts: []}
      - {alertname: BlockmarkWorkerDown, eval_time: 14m, exp_alerts: []}
      - alertname: BlockmarkWorkerDown
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A generator worker does not answer
              runbook: dashboards/RUNBOOK.md#blockmarkworkerdown

  - name: short texts are silent, and weak ones fire
    interval: 1m
    input_series:
      - series: 'blockmark_self_checks_total{outcome="verified"}'
        values: 0+5x80
      - series: 'blockmark_self_checks_total{outcome="too_short"}'
        values: 0+50x80
      - series: 'blockmark_self_checks_total{outcome="weak"}'
        values: 0+0.5x40 30+10x39
    alert_rule_test:
      - {alertname: BlockmarkWeakMark, eval_time: 40m, exp_alerts: []}
      - alertname: BlockmarkWeakMark
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The worker cannot find the mark in much of its own output
              runbook: dashboards/RUNBOOK.md#blockmarkweakmark

  - name: a few refused requests are silent, and many fire
    interval: 1m
    input_series:
      - series: 'blockmark_vllm_requests_total{outcome="marked"}'
        values: 0+100x40
      - series: 'blockmark_vllm_requests_total{outcome="refused"}'
        values: 0+5x20 150+50x19
    alert_rule_test:
      - {alertname: BlockmarkRequestsRefused, eval_time: 20m, exp_alerts: []}
      - alertname: BlockmarkRequestsRefused
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: vLLM refuses over 10% of requests, because it cannot mark them
              runbook: dashboards/RUNBOOK.md#blockmarkrequestsrefused

  - name: a key that every processor has is silent, and one that a processor lacks fires
    interval: 1m
    input_series:
      - series: 'blockmark_ready{job="blockmark-processor",instance="a"}'
        values: 1x20
      - series: 'blockmark_ready{job="blockmark-processor",instance="b"}'
        values: 1x20
      - series: 'blockmark_key_info{job="blockmark-worker",key="k"}'
        values: 1x20
      - series: 'blockmark_key_info{job="blockmark-processor",instance="a",key="k"}'
        values: 1x20
      - series: 'blockmark_key_info{job="blockmark-processor",instance="b",key="k"}'
        values: 1x10 stale
    alert_rule_test:
      - {alertname: BlockmarkKeyMismatch, eval_time: 9m, exp_alerts: []}
      - alertname: BlockmarkKeyMismatch
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, key: k}
            exp_annotations:
              summary: The worker marks with a key that a processor lacks
              runbook: dashboards/RUNBOOK.md#blockmarkkeymismatch

  - name: an edit in progress is silent, and a file left broken fires
    interval: 1m
    input_series:
      - series: 'blockmark_keyring_broken{instance="a"}'
        values: 0 1 0x8 1x10
    alert_rule_test:
      - {alertname: BlockmarkKeyringBroken, eval_time: 1m, exp_alerts: []}
      - {alertname: BlockmarkKeyringBroken, eval_time: 8m, exp_alerts: []}
      - alertname: BlockmarkKeyringBroken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A keyring, a key or an issued list cannot be used
              runbook: dashboards/RUNBOOK.md#blockmarkkeyringbroken

  - name: no evictions are silent, and one fires
    interval: 1m
    input_series:
      - series: 'blockmark_evictions_total{kind="stream"}'
        values: 0x10 1x10
    alert_rule_test:
      - {alertname: BlockmarkEvicting, eval_time: 9m, exp_alerts: []}
      - alertname: BlockmarkEvicting
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning, kind: stream}
            exp_annotations:
              summary: Streams, authors or alerts are being given up early for lack of room
              runbook: dashboards/RUNBOOK.md#blockmarkevicting

  - name: a rolling restart onto new addresses is silent, and two of three processors that vanish fire
    interval: 1m
    input_series:
      - series: 'up{job="blockmark-processor",instance="a"}'
        values: 1x50
      - series: 'up{job="blockmark-processor",instance="b"}'
        values: 1x30 stale
      - series: 'up{job="blockmark-processor",instance="c"}'
        values: 1x12 stale
      - series: 'up{job="blockmark-processor",instance="c again"}'
        values: _x10 1x20 stale
    alert_rule_test:
      - {alertname: BlockmarkProcessorDown, eval_time: 17m, exp_alerts: []}
      - {alertname: BlockmarkProcessorDown, eval_time: 29m, exp_alerts: []}
      - alertname: BlockmarkProcessorDown
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A processor does not answer
              runbook: dashboards/RUNBOOK.md#blockmarkprocessordown

  - name: a disk with room is silent, and a full one fires
    interval: 1m
    input_series:
      - series: 'blockmark_disk_full{instance="a"}'
        values: 0x10 1x10
    alert_rule_test:
      - {alertname: BlockmarkDiskFull, eval_time: 9m, exp_alerts: []}
      - alertname: BlockmarkDiskFull
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The stored state cannot grow, so events are refused or old results are dropped
              runbook: dashboards/RUNBOOK.md#blockmarkdiskfull

  - name: a ledger that stays down, and receipts that stay pending
    interval: 1m
    input_series:
      - series: blockmark_ledger_up{job="blockmark-worker", instance="a"}
        values: 1 1 0 1x6 0x20
      - series: blockmark_receipts_pending{instance="b"}
        values: 5000x5 40x4 5000x20
    alert_rule_test:
      - {alertname: BlockmarkLedgerDown, eval_time: 3m, exp_alerts: []}
      - alertname: BlockmarkLedgerDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: blockmark-worker, instance: a}
            exp_annotations:
              summary: The ledger does not answer, so receipts are pending and prompts wait
              runbook: dashboards/RUNBOOK.md#blockmarkledgerdown
      - {alertname: BlockmarkReceiptsPending, eval_time: 15m, exp_alerts: []}
      - alertname: BlockmarkReceiptsPending
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Many flagged posts wait for their receipt
              runbook: dashboards/RUNBOOK.md#blockmarkreceiptspending
