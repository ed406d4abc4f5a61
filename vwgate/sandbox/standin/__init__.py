"""A stand-in for kcp: real etcd and kube-apiservers behind kcp's URLs, with controllers that play kcp's rules.

It shares no code with the gateway, so that a bug cannot be on both sides of a test.
"""
