global:
  scrape_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: banyan
    static_configs:
      - targets: ["replica-a:30000", "replica-b:30000"]
