# Scrapes every run that is going on. Paths are relative to ~/.ray, where `make prometheus` puts this file.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: orchestrator
    authorization:
      credentials_file: auth_token
    file_sd_configs:
      - files: [orchestrator/*.json]
        refresh_interval: 5s
