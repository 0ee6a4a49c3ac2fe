# Keeps the repository on a ReadWriteMany volume, and not in an object store.
# Many drivers do not apply fsGroup to such a volume: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - models-volume.yaml
patches:
  - target: { kind: Deployment, labelSelector: app.kubernetes.io/name=laplace-serve }
    path: servers-patch.yaml
