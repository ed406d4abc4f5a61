"""The checks of `vwgate doctor`."""
