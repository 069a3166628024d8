# For /etc/grafana/provisioning/datasources, unless Grafana already knows your Prometheus.
apiVersion: 1
datasources:
  - name: meshdog
    uid: meshdog
    type: prometheus
    access: proxy
    url: http://localhost:9090
    jsonData:
      timeInterval: 15s # The scrape interval, from which Grafana sizes the windows of rates.
