apiVersion: 1
providers:
  - name: Volery
    type: file
    options: {path: /monitoring/grafana/dashboards}
