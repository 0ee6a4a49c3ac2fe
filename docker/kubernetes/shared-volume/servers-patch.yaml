apiVersion: apps/v1
kind: Deployment
metadata:
  name: both-deployments
spec:
  template:
    spec:
      containers:
        - name: server
          env:
            - { name: LAPLACE_SERVE_BUNDLE, value: /models }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: laplace-serve-models, readOnly: true }
