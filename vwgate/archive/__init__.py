"""Archiving a whole workspace, and restoring it. docs/archive-format.md describes what is stored."""
