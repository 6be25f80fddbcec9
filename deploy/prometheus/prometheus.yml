global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # A `volery metrics`, which serves every run in its folder. Compose writes its address into this file.
  - job_name: volery
    file_sd_configs:
      - files: [/etc/volery/targets.yml]
