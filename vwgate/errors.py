"""The error that a command shows as one line, with no traceback."""


class UserError(Exception):
    """Something that the user can put right. The message says how."""
