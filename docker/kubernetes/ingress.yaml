# One address for clients. The longest prefix wins, so jobs reach the server that keeps them.
# Set the class and the host, and raise your controller's limits on body size and upload time.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: laplace-serve
  labels:
    app.kubernetes.io/name: laplace-serve
spec:
  # One that `kubectl get ingressclass` lists.
  ingressClassName: nginx
  tls:
    - hosts: [laplace-serve.example.com]
      secretName: laplace-serve-tls
  rules:
    - host: laplace-serve.example.com
      http:
        paths:
          - path: /v1/jobs
            pathType: Prefix
            backend:
              service: { name: laplace-serve-jobs, port: { name: http } }
          - path: /v1
            pathType: Prefix
            backend:
              service: { name: laplace-serve, port: { name: http } }
          - path: /v2
            pathType: Prefix
            backend:
              service: { name: laplace-serve, port: { name: http } }
