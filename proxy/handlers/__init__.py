"""One module for each kind of request that has passed the filter chain."""
