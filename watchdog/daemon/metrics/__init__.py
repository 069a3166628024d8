"""Prometheus metrics. A scrape reads only what the main loop has already collected."""
