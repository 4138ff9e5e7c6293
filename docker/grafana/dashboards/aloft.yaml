apiVersion: 1
providers:
  - name: aloft
    options:
      path: /etc/grafana/dashboards
