apiVersion: 1
providers:
  - name: banyan
    type: file
    options: { path: /etc/grafana/dashboards }
