"""The error that a command shows as one line, with no traceback."""


def printable(text: object) -> str:
    """Text that cannot move a terminal's cursor or change its colours, whoever wrote it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


class UserError(Exception):
    """Something that the user can put right. The message says how."""

    def line(self) -> str:
        return f"error: {printable(' '.join(str(self).split()))}"
