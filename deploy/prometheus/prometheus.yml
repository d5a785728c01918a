global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# DNS service discovery resolves each role's name to all of its replicas, so that every one is scraped.
scrape_configs:
  - job_name: pathrank
    dns_sd_configs:
      - { names: [ingest, rank, evaluate, train, api], type: A, port: 8080 }
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: role }
