groups:
  - name: blockmark
    rules:
      - record: blockmark:verdicts:rate5m
        expr: sum by (key, verdict) (rate(blockmark_verdicts_total[5m]))
      - record: blockmark:flagged:ratio_rate5m
        expr: sum(blockmark:verdicts:rate5m{verdict="watermarked"}) / sum(blockmark:verdicts:rate5m)
      - record: blockmark:too_short:ratio_rate5m
        expr: sum(blockmark:verdicts:rate5m{verdict="too_short"}) / sum(blockmark:verdicts:rate5m)
      - record: blockmark:distinct_marked_texts:increase5m
        expr: sum(increase(blockmark_distinct_marked_texts_total[5m]))
      - record: blockmark:marked_match_ratio:mean15m
        expr: |
          sum(rate(blockmark_match_ratio_sum{verdict="watermarked"}[15m]))
          / sum(rate(blockmark_match_ratio_count{verdict="watermarked"}[15m]))
      - record: blockmark:decoy_trials:increase1h
        expr: sum(increase(blockmark_decoy_trials_total[1h]))
      - record: blockmark:decoy_hits:increase1h
        expr: sum by (level) (increase(blockmark_decoy_hits_total[1h]))
      - record: blockmark:processes:count
        expr: count by (job) (up{job=~"blockmark-(processor|worker)"})
      # Old and new processes overlap during a restart, so only a number that lasts counts as usual.
      - record: blockmark:processes:min5m
        expr: min_over_time(blockmark:processes:count[5m])

      # Copies of one false alarm are all flagged, so this counts distinct texts. The first term is a floor,
      # and the second keeps the false alarms that alpha 1e-6 allows from reaching it at any volume.
      - alert: BlockmarkMarkedSurge
        expr: |
          blockmark:distinct_marked_texts:increase5m
          > 20 + 1e-5 * (sum(increase(blockmark_verdicts_total[5m])) or vector(0))
            + 3 * (avg_over_time(blockmark:distinct_marked_texts:increase5m[6h] offset 15m) or vector(0))
        labels: {severity: warning}
        annotations:
          summary: Far more distinct marked texts are arriving than usual
          runbook: dashboards/RUNBOOK.md#blockmarkmarkedsurge

      - alert: BlockmarkMatchRatioFalling
        expr: |
          blockmark:marked_match_ratio:mean15m
          < 0.8 * sum(rate(blockmark_match_ratio_sum{verdict="watermarked"}[1d] offset 15m))
                / sum(rate(blockmark_match_ratio_count{verdict="watermarked"}[1d] offset 15m))
          and sum(increase(blockmark_match_ratio_count{verdict="watermarked"}[15m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Flagged texts match fewer of their blocks than they did
          runbook: dashboards/RUNBOOK.md#blockmarkmatchratiofalling

      # The margin is four standard deviations of a count at the bound, and five more for small counts.
      - alert: BlockmarkDecoyAboveBound
        expr: |
          sum(blockmark:decoy_hits:increase1h{level="0.01"})
          > 0.01 * blockmark:decoy_trials:increase1h + 4 * sqrt(0.01 * blockmark:decoy_trials:increase1h) + 5
          or
          sum(blockmark:decoy_hits:increase1h{level="0.0001"})
          > 0.0001 * blockmark:decoy_trials:increase1h + 4 * sqrt(0.0001 * blockmark:decoy_trials:increase1h) + 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Traffic scores too well under a key that marks nothing, so p-values cannot be trusted
          runbook: dashboards/RUNBOOK.md#blockmarkdecoyabovebound

      - alert: BlockmarkLagHigh
        expr: sum by (topic) (blockmark_lag_records) > 10000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Processors are falling behind
          runbook: dashboards/RUNBOOK.md#blockmarklaghigh

      - alert: BlockmarkStalled
        expr: |
          sum by (instance) (blockmark_ready) == 0
          or (sum by (instance) (blockmark_lag_records) > 0 and sum by (instance) (rate(blockmark_events_total[2m])) == 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A process is up but does no work
          runbook: dashboards/RUNBOOK.md#blockmarkstalled

      - alert: BlockmarkRejectsHigh
        expr: |
          sum by (job) (increase(blockmark_rejections_total[10m]))
          > 10 + 0.01 * sum by (job) (increase(blockmark_events_total[10m]) or increase(blockmark_self_checks_total[10m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than 1% of records are rejected
          runbook: dashboards/RUNBOOK.md#blockmarkrejectshigh

      - alert: BlockmarkEvicting
        expr: sum by (kind) (increase(blockmark_evictions_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Streams, authors or alerts are being given up early for lack of room
          runbook: dashboards/RUNBOOK.md#blockmarkevicting

      - alert: BlockmarkLedgerDown
        expr: min by (job, instance) (blockmark_ledger_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The ledger does not answer, so receipts are pending and prompts wait
          runbook: dashboards/RUNBOOK.md#blockmarkledgerdown

      - alert: BlockmarkReceiptsPending
        expr: sum(blockmark_receipts_pending) > 1000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Many flagged posts wait for their receipt
          runbook: dashboards/RUNBOOK.md#blockmarkreceiptspending

      - alert: BlockmarkDiskFull
        expr: sum by (instance) (blockmark_disk_full) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The stored state cannot grow, so events are refused or old results are dropped
          runbook: dashboards/RUNBOOK.md#blockmarkdiskfull

      # A process that is found by DNS vanishes instead of going down. So these two also fire on fewer than usual.
      - alert: BlockmarkProcessorDown
        expr: |
          up{job="blockmark-processor"} == 0
          or max(max_over_time(blockmark:processes:min5m{job="blockmark-processor"}[1d]))
             > (count(up{job="blockmark-processor"}) or vector(0))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A processor does not answer
          runbook: dashboards/RUNBOOK.md#blockmarkprocessordown

      - alert: BlockmarkWorkerDown
        expr: |
          up{job="blockmark-worker"} == 0
          or max(max_over_time(blockmark:processes:min5m{job="blockmark-worker"}[1d]))
             > (count(up{job="blockmark-worker"}) or vector(0))
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A generator worker does not answer
          runbook: dashboards/RUNBOOK.md#blockmarkworkerdown

      - alert: BlockmarkWeakMark
        expr: |
          sum(increase(blockmark_self_checks_total{outcome=~"weak|wrong_payload"}[30m]))
          > 5 + 0.3 * sum(increase(blockmark_self_checks_total{outcome!="too_short"}[30m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The worker cannot find the mark in much of its own output
          runbook: dashboards/RUNBOOK.md#blockmarkweakmark

      - alert: BlockmarkRequestsRefused
        expr: |
          sum(increase(blockmark_vllm_requests_total{outcome="refused"}[10m]))
          > 10 + 0.1 * sum(increase(blockmark_vllm_requests_total[10m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: vLLM refuses over 10% of requests, because it cannot mark them
          runbook: dashboards/RUNBOOK.md#blockmarkrequestsrefused

      - alert: BlockmarkKeyMismatch
        expr: |
          count by (key) (blockmark_key_info{job="blockmark-worker"})
          unless count by (key) (blockmark_key_info{job="blockmark-processor"})
                 == scalar(count(blockmark_ready{job="blockmark-processor"}))
          and on () count(blockmark_ready{job="blockmark-processor"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The worker marks with a key that a processor lacks
          runbook: dashboards/RUNBOOK.md#blockmarkkeymismatch

      - alert: BlockmarkKeyringBroken
        expr: sum by (instance) (blockmark_keyring_broken) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A keyring, a key or an issued list cannot be used
          runbook: dashboards/RUNBOOK.md#blockmarkkeyringbroken
