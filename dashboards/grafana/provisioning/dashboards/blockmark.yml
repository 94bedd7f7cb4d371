apiVersion: 1
providers:
  - name: blockmark
    type: file
    options:
      path: /etc/grafana/dashboards
