"""Enforces deletion guards, in the relay and as a webhook. The code that serves terminators does not import this."""
