"""Holds: the policy that decides each step of a deletion, and the controller that takes those steps."""
