"""Keeps a TLS connection from costing the quarter of a megabyte that uvloop sets aside for it."""

import ctypes
import platform
import ssl
from typing import Any

_UVLOOP_BUFFER = 256 * 1024
_TLS_RECORD = 16 * 1024
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def map_large_blocks() -> None:
    """Has glibc map each connection's buffer by itself, so that it costs only the pages in use, and only while open.

    Left alone, glibc soon cuts the buffers from its heap, where they cover pages that were used before and pin them.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _UVLOOP_BUFFER)
        mallopt(_M_TRIM_THRESHOLD, 2 * _UVLOOP_BUFFER)  # glibc's own ratio, which it stops keeping once either is set


class RecordReader(ssl.SSLObject):
    """A read returns one record at most, but allocates all that is asked for, and uvloop asks for a whole buffer."""

    def read(self, len: int = 1024, buffer: Any = None) -> bytes:  # noqa: A002
        return super().read(min(len, _TLS_RECORD), buffer)
