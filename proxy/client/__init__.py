"""A client for kcp's API: requests, paging, list-and-watch and the work queue. The commands use it too."""
