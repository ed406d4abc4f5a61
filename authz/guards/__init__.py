"""Deletion guards: the decisions. Nothing on the terminator path depends on this package."""
