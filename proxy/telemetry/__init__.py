"""The audit log and the Prometheus metrics."""
