"""The library for controller authors. Import its names from `vwgate`."""
