"""Archiving a whole workspace, and restoring it. docs/reference/archive-format.md describes what is stored."""
