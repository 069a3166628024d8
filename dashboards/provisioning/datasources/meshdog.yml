# Copy this file to /etc/grafana/provisioning/datasources, unless Grafana already has your Prometheus as a data source.
apiVersion: 1
datasources:
  - name: meshdog
    uid: meshdog
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      timeInterval: 15s # Must equal the scrape interval. Grafana derives the windows of rate() from it.
