# For `kubectl patch --local`, since Kustomize takes no Job with a generated name.
spec:
  template:
    spec:
      containers:
        - name: fit
          env:
            - { name: REPOSITORY, value: /models }
          volumeMounts:
            - { name: models, mountPath: /models }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: laplace-serve-models }
