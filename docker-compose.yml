# The demo with its monitoring, for one machine. See docs/deployment.md.
#
#   docker compose up                      the service, Prometheus and Grafana
#   docker compose --profile traffic up    and traffic that drifts, until the alert fires
#   docker compose --profile gpu up        and a second server, on an NVIDIA GPU

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # Rotates its files, which the default driver does not.

x-server: &server
  <<: *confined
  environment:
    LAPLACE_SERVE_BUNDLE: /models/demo/bundle
    LAPLACE_SERVE_ALLOWED_HOSTS: localhost # It has no key, so it answers to no public name.
  depends_on:
    demo:
      condition: service_completed_successfully
  restart: unless-stopped
  # The shutdown grace, the drain and the last replies take up to 28 s.
  stop_grace_period: 30s

services:
  # Trains and fits once. Later runs find the bundle in the volume.
  demo:
    <<: *confined
    build: { context: ., target: fit }
    command: [demo, --out, /models/demo, --no-serve]
    init: true
    volumes: ["models:/models"]

  laplace-serve:
    <<: *server
    build: { context: ., target: cpu }
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["models:/models:ro", "state:/state"]

  # It starts a front end for each CPU, up to 16. Docker's small /dev/shm does not matter.
  laplace-serve-gpu:
    <<: *server
    profiles: [gpu]
    build: { context: ., target: cuda }
    ports: ["127.0.0.1:8001:8000"]
    volumes: ["models:/models:ro", "gpu-state:/state"]
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: 1, capabilities: [gpu] }]

  traffic:
    <<: *confined
    profiles: [traffic]
    build: { context: ., target: cpu }
    entrypoint: [python, /send_traffic.py]
    command: [/models/demo/test.npz, --url, "http://laplace-serve:8000"]
    init: true
    healthcheck:
      disable: true
    volumes: ["models:/models:ro", "./docker/send_traffic.py:/send_traffic.py:ro"]
    depends_on:
      laplace-serve:
        condition: service_healthy

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.13.2
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./docker/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    # Otherwise its first alert would be that the server is down, while the demo trains.
    depends_on:
      laplace-serve:
        condition: service_healthy
    restart: unless-stopped

  grafana:
    <<: *confined
    image: grafana/grafana:12.4.14
    # It updates its bundled plugins in place, and on a read-only root loses them instead.
    read_only: false
    # No account exists, so there is no password. Whoever reaches the port may look.
    environment:
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/laplace-serve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./docker/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./docker/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  models:
  state:
  gpu-state:
  prometheus:
  grafana:
