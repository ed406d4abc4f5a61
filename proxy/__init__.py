"""The server: filter chain, backend client, cluster index, list, watch, status write and relay."""
