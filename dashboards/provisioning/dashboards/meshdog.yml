# Copy this file to /etc/grafana/provisioning/dashboards.
apiVersion: 1
providers:
  - name: meshdog
    folder: meshdog
    type: file
    options:
      path: /var/lib/grafana/dashboards/meshdog # Put the three dashboard JSON files here.
