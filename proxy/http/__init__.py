"""Serving HTTP: connections, TLS, limits, and the deadlines of open requests."""
