"""Who is calling, and what they may do. The network is reached only through protocols that are handed in."""
