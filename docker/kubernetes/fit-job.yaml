# Set the image, the arguments, the repository and the data volume, then: kubectl create -f fit-job.yaml
# Each run writes a new version of the model, and the servers move to it by themselves.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: laplace-serve-fit-
  labels:
    app.kubernetes.io/name: laplace-serve
    app.kubernetes.io/component: fit
spec:
  backoffLimit: 1
  activeDeadlineSeconds: 21600
  ttlSecondsAfterFinished: 604800
  template:
    metadata:
      labels:
        app.kubernetes.io/name: laplace-serve
        app.kubernetes.io/component: fit
    spec:
      restartPolicy: Never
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
        - name: fit
          image: registry.example.com/laplace-serve:0.2.0-fit
          args:
            - fit
            - --model=/data/model.onnx
            - --data=/data/train
            - --val=/data/val
            - --mean=0.485,0.456,0.406
            - --std=0.229,0.224,0.225
            - --name=photos
            - --out=$(REPOSITORY)/photos/$(POD_NAME)
          envFrom:
            # The AWS_* variables, unless the pod gets its credentials another way.
            - secretRef: { name: laplace-serve-store, optional: true }
          env:
            # The same as LAPLACE_SERVE_BUNDLE in kustomization.yaml.
            - name: REPOSITORY
              value: s3://YOUR-BUCKET/models
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { cpu: "4", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: data
          persistentVolumeClaim: { claimName: training-data, readOnly: true }
        # Holds the feature cache and any downloaded weights.
        - name: tmp
          emptyDir: { sizeLimit: 20Gi }
