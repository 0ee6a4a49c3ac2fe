# Predictions and feedback. Any replica can answer either; scaling.yaml sets their number.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: laplace-serve
  labels:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: live
spec:
  strategy:
    # An old pod must be free to go first: in a full cluster, the new one needs its GPU.
    rollingUpdate: { maxSurge: 1, maxUnavailable: 1 }
  selector:
    matchLabels:
      app.kubernetes.io/name: laplace-serve
      app.kubernetes.io/component: live
  template:
    metadata:
      labels:
        app.kubernetes.io/name: laplace-serve
        app.kubernetes.io/component: live
    spec:
      # No preStop hook is needed: after SIGTERM the server turns unready, serves on, then drains.
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: laplace-serve
              app.kubernetes.io/component: live
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: laplace-serve
          args: [serve]
          envFrom:
            - configMapRef: { name: laplace-serve }
            # The AWS_* variables, unless the pod gets its credentials another way.
            - secretRef: { name: laplace-serve-store, optional: true }
          env:
            - name: LAPLACE_SERVE_API_KEYS
              valueFrom:
                secretKeyRef: { name: laplace-serve, key: api-keys }
            # A job would be known to one replica only. jobs.yaml takes them.
            - name: LAPLACE_SERVE_MAX_JOBS
              value: "0"
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # The server sizes its processes and threads by these limits, and needs no /dev/shm.
          # For a GPU, add nvidia.com/gpu: 1, a CPU for each 350 photos a second, and 0.5Gi a CPU.
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { cpu: "2", memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: state, mountPath: /state }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: state
          emptyDir: { sizeLimit: 256Mi }
        # Holds a copy of each loaded bundle.
        - name: tmp
          emptyDir: { sizeLimit: 10Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: laplace-serve
  labels:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: live
spec:
  selector:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: live
  ports:
    - { name: http, port: 8000, targetPort: http }
