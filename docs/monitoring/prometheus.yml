# Paths are relative to this file. `metroctl monitoring export metropolis` writes that directory.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Each target brings its own path, and the labels cluster, instance and job.
  - job_name: metropolis
    scheme: https
    tls_config:
      ca_file: metropolis/authority.pem
      cert_file: metropolis/certificate.pem
      key_file: metropolis/key.pem
      # Every node's certificate has this name, and none has an address.
      server_name: node.metropolis.local
    file_sd_configs:
      - files: [metropolis/targets.json]
