"""A stand-in for kcp: real etcd and kube-apiservers, a front that gives them kcp's URLs, and its lifecycle."""
