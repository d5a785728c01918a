"""A worker's health endpoints, Prometheus metrics and log format."""
