# Batch jobs. One server owns their state folder, so there is one replica, and never two at once.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: laplace-serve-jobs
  labels:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: jobs
spec:
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels:
      app.kubernetes.io/name: laplace-serve
      app.kubernetes.io/component: jobs
  template:
    metadata:
      labels:
        app.kubernetes.io/name: laplace-serve
        app.kubernetes.io/component: jobs
    spec:
      terminationGracePeriodSeconds: 45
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
            - name: LAPLACE_SERVE_STATE_DIR
              value: /state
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
          # The server sizes its threads by the CPU limit.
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
          persistentVolumeClaim: { claimName: laplace-serve-jobs }
        # Holds a copy of each loaded bundle.
        - name: tmp
          emptyDir: { sizeLimit: 10Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: laplace-serve-jobs
  labels:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: jobs
spec:
  selector:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: jobs
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: laplace-serve-jobs
  labels:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: jobs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 50Gi
