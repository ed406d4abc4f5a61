"""Benchmarks. All load goes to loopback, is bounded, and stops by itself."""
