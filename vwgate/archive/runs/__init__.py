"""Runs: `backup --all` and `restore --all`."""
