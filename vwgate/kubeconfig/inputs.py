"""The bytes that a kubeconfig is made of: its own, those of the files that it names, and those that it embeds."""

import base64
import stat
from pathlib import Path

from vwgate.errors import UserError

_drained: dict[tuple[int, int], bytes] = {}  # by device and inode


def read_input(path: str | Path) -> bytes:
    """A pipe, such as /dev/stdin or a shell's <(...), gives its bytes only once. So they are kept."""
    found = Path(path).stat()
    if stat.S_ISREG(found.st_mode):
        return Path(path).read_bytes()
    if (key := (found.st_dev, found.st_ino)) not in _drained:
        _drained[key] = Path(path).read_bytes()
    return _drained[key]


def named_file(field: str, path: str) -> bytes:
    try:
        return read_input(path)
    except OSError as error:
        remedy = "write it in full, since ~ and $ are not expanded" if "/~" in path or "$" in path else "correct it"
        raise UserError(f"cannot read {field} {path}: {error.strerror}; check the path, and {remedy}") from None


def file_or_data(field: str, path: str, data: str) -> bytes:
    """The value of a pair such as client-key and client-key-data."""
    if path:
        return named_file(field, path)
    try:
        return base64.b64decode("".join(data.split()), validate=True)
    except ValueError:
        raise UserError(
            f"{field}-data is not base64; set it to all the output of `base64 < FILE`, or name the PEM file in {field}"
        ) from None
