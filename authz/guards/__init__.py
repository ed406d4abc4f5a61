"""The decisions of the deletion guards, without I/O. The code that serves terminators does not import this package."""
