"""Restoring a workspace from its verified archive, and comparing the two."""
