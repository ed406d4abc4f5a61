"""A Kubernetes API gateway for kcp."""
