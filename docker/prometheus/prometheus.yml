global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  # The rules expect a job whose name starts with laplace-serve.
  - job_name: laplace-serve
    # With API keys, mount a file that holds one of them:
    # authorization:
    #   credentials_file: /etc/prometheus/api-key
    # List each replica. Behind a load balancer their counters would be mixed up.
    static_configs:
      - targets: ["laplace-serve:8000"]
    # Found only while the gpu profile of docker-compose.yml runs, so its absence raises no alert.
    dns_sd_configs:
      - {names: [laplace-serve-gpu], type: A, port: 8000}
