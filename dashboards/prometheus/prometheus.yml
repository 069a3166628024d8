# Use this as your whole Prometheus configuration, or copy rule_files and the scrape job into your own.
global:
  scrape_interval: 15s
  evaluation_interval: 1m

rule_files:
  - meshdog.rules.yml

scrape_configs:
  - job_name: meshdog # Keep this name: the rules and dashboards use it to find dead daemons.
    static_configs:
      # By default a daemon listens only on loopback. Set http = "0.0.0.0:9847" in its config.
      - targets: ["gpu-01:9847", "gpu-02:9847"]
