# kubectl apply -k docker/kubernetes. See docs/deployment.md for what must exist first.
# fit-job.yaml is not listed: it is created once for each release of a model.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - live.yaml
  - scaling.yaml
  - jobs.yaml
  - ingress.yaml
components:
  # - service-monitor # For the Prometheus Operator.
  # - shared-volume # For a repository on a volume, in place of the bucket.
images:
  - name: laplace-serve
    newName: registry.example.com/laplace-serve
    newTag: 0.2.0-cpu
# Settings of both Deployments. A change here restarts their pods.
configMapGenerator:
  - name: laplace-serve
    literals:
      - LAPLACE_SERVE_BUNDLE=s3://YOUR-BUCKET/models
      # For Prometheus. The Ingress does not route /metrics.
      - LAPLACE_SERVE_OPEN_METRICS=true
      # Decoding may take half of the memory limit. A full queue and the models need the rest.
      - LAPLACE_SERVE_MAX_QUEUE_BYTES=256MiB
      - LAPLACE_SERVE_MAX_PIXELS=50000000
      # With 3 s for the last replies, within terminationGracePeriodSeconds.
      - LAPLACE_SERVE_SHUTDOWN_GRACE=10
      - LAPLACE_SERVE_DRAIN_TIMEOUT=30
