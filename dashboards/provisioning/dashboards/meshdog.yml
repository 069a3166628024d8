# For /etc/grafana/provisioning/dashboards.
apiVersion: 1
providers:
  - name: meshdog
    folder: meshdog
    type: file
    options:
      path: /var/lib/grafana/dashboards/meshdog # Where the three JSON files are.
