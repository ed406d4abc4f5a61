"""Decides who is calling and what they may do. It does no I/O of its own: callers pass in the objects that do."""
