# The model repository. The fit Job writes to it, and every server follows it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: laplace-serve-models
  labels:
    app.kubernetes.io/name: laplace-serve
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
