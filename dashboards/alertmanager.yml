# Point both receivers at your own webhooks.
route:
  receiver: operators
  group_by: [alertname]
  group_wait: 10s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    # A surge is news about the platform. Everything else is about Blockmark itself.
    - matchers: ['alertname="BlockmarkMarkedSurge"']
      receiver: moderators
    - matchers: ['severity="critical"']
      receiver: operators
      repeat_interval: 1h

inhibit_rules:
  - source_matchers: ['alertname=~"BlockmarkStalled|BlockmarkProcessorDown"']
    target_matchers: ['alertname="BlockmarkLagHigh"']

receivers:
  - name: moderators
    webhook_configs:
      - url: http://127.0.0.1:5001/moderators
  - name: operators
    webhook_configs:
      - url: http://127.0.0.1:5001/operators
