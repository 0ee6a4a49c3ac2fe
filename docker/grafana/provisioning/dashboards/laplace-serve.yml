apiVersion: 1
providers:
  - name: laplace-serve
    type: file
    options:
      path: /etc/grafana/dashboards
