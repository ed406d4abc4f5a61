"""Installed as `vwgate_examples`, so that `vwgate demo` can run these files from anywhere."""
