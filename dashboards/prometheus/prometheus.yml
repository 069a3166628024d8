# A whole configuration; or copy rule_files and the scrape job into your own.
global:
  scrape_interval: 15s
  evaluation_interval: 1m

rule_files:
  - meshdog.rules.yml

scrape_configs:
  - job_name: meshdog # The rules and dashboards find dead daemons by this name.
    static_configs:
      # A daemon answers only on loopback until it is given, say, http = "0.0.0.0:9847".
      - targets: ["gpu-01:9847", "gpu-02:9847"]
