# Needs the Prometheus Operator. It scrapes each pod of both Services.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: laplace-serve
  labels:
    app.kubernetes.io/name: laplace-serve
spec:
  # Gives job="laplace-serve", as in docker/prometheus.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: laplace-serve
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
