"""Deletion guards: reading plans and enforcing verdicts. Nothing on the terminator path depends on this package."""
