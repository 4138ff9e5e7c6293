global:
  scrape_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: aloft
    authorization:
      credentials_file: /run/secrets/metrics-key
    static_configs:
      - targets: ["gateway:8080"]
