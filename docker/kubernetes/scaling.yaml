apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: laplace-serve
  labels:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: live
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: laplace-serve }
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: laplace-serve
  labels:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: live
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: laplace-serve
      app.kubernetes.io/component: live
