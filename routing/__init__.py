"""Turns a URL, its query and its Accept header into one frozen Route. No I/O."""
