"""The error that a command shows as one line, with no traceback."""

import re

_PRIVATE_KEY = re.compile(r"AGE-(SECRET-KEY|PLUGIN)-[A-Z0-9-]{12,}|(?i:age-secret-key-1[a-z0-9]{12,})")


def without_keys(text: str) -> str:
    """A user may give a private key in place of its file, and an error would then quote it."""
    return _PRIVATE_KEY.sub("<a private key>", text)


def printable(text: object) -> str:
    """Text that cannot move a terminal's cursor or change its colours, whoever wrote it."""
    whole = str(text)
    return whole if whole.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in whole)


class UserError(Exception):
    """Something that the user can put right. The message says how."""

    def line(self) -> str:
        return f"error: {printable(without_keys(' '.join(str(self).split())))}"
