"""Temporary files for what does not fit in memory.

They have no name, and are encrypted with a key that only this process has. So no Secret reaches the disk in the clear,
and what is read back is what was written.
"""

import hashlib
import io
import sys
import tempfile
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from vwgate.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

__all__ = ["Slot", "Spool", "TemporaryStream", "zstd"]

_CHUNK_BYTES = 2**20
_BLOCK_BYTES = 2**16


class Slot(NamedTuple):
    offset: int
    length: int


class Spool:
    """Pieces that are read back in any order. Only one thread may use it at a time."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="vwgate-", buffering=0)  # noqa: SIM115  close() closes it
        self._cipher = AESGCM(AESGCM.generate_key(256))
        self._end = 0
        self._bounds = array("Q", [0])  # of the small pieces, as if they were written one after another
        self._blocks: list[Slot] = []
        self._block_starts = [0]  # the last is that of the tail
        self._tail = bytearray()
        self._last_read = -1, b""

    def add(self, data: bytes) -> int:
        """For many small pieces, which are compressed and written together. Returns the number for `piece`."""
        self._tail += data
        self._bounds.append(self._bounds[-1] + len(data))
        if len(self._tail) >= _BLOCK_BYTES:
            self._blocks.append(self.put(zstd.compress(self._tail, 1)))
            self._block_starts.append(self._bounds[-1])
            self._tail.clear()
        return len(self._bounds) - 2

    def piece(self, number: int) -> bytes:
        start, end = self._bounds[number : number + 2]
        block = bisect_right(self._block_starts, start) - 1
        inside = slice(start - self._block_starts[block], end - self._block_starts[block])
        if block == len(self._blocks):
            return bytes(self._tail[inside])
        if self._last_read[0] != block:
            self._last_read = block, zstd.decompress(self.get(self._blocks[block]))
        return self._last_read[1][inside]

    def put(self, data: bytes) -> Slot:
        rest = memoryview(self._cipher.encrypt(self._end.to_bytes(12), data, None))
        slot = Slot(self._end, len(rest))
        self._end += slot.length
        try:
            self._file.seek(slot.offset)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise UserError(
                f"cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}; make room, or set TMPDIR"
            ) from None
        return slot

    def get(self, slot: Slot) -> bytes:
        self._file.seek(slot.offset)
        return self._cipher.decrypt(slot.offset.to_bytes(12), self._file.read(slot.length), None)

    def close(self) -> None:
        self._file.close()


class TemporaryStream:
    """A stream that is written once, and then read from its start."""

    def __init__(self) -> None:
        self.size = 0
        self.digest = hashlib.sha256()
        self._spool = Spool()
        self._slots: list[Slot] = []
        self._tail = bytearray()

    def write(self, data: bytes) -> int:
        """If this raises, the data is kept all the same. A caller that hides the error cannot cut the stream short."""
        self.size += len(data)
        self.digest.update(data)
        self._tail += data
        if len(self._tail) >= _CHUNK_BYTES:
            while self._tail:
                self._slots.append(self._spool.put(bytes(self._tail[:_CHUNK_BYTES])))
                del self._tail[:_CHUNK_BYTES]
        return len(data)

    def flush(self) -> None:
        """Writers expect this of a file. The tail is read back from memory, so it need not go anywhere."""

    def chunks(self) -> Iterator[bytes]:
        yield from map(self._spool.get, self._slots)
        if self._tail:
            yield bytes(self._tail)

    def reader(self) -> io.BufferedReader:
        return io.BufferedReader(_StreamReader(self.chunks()))

    def close(self) -> None:
        self._spool.close()


class _StreamReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        view = memoryview(buffer)
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(view), len(self._rest))
        view[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
