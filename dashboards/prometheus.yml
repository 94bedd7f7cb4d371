# For docker/compose.yml. Elsewhere, change the targets and keep the job names, which the rules use.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: blockmark-processor
    authorization:
      credentials_file: /run/secrets/token
    dns_sd_configs:
      - names: [processor, web]
        type: A
        port: 8470

  - job_name: blockmark-worker
    authorization:
      credentials_file: /run/secrets/token
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 8470
