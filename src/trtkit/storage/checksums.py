"""Checksums that notice damage. They are no defence against someone who can also rewrite them."""

from __future__ import annotations

import codecs
import hashlib
import json
import mmap
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trtkit.progress import counted

_PIECE = 4 * 2**20  # part of the stored format: pieces are hashed apart, so that threads can share a file
_SPAN = 16 * _PIECE  # what a thread copies at a time, without needing the GIL
_THREADS = 4
_QUIET_BYTES = 2**32  # a file this small is read before anyone would wonder
_LARGE = 2**25
_known: dict[object, str] = {}  # of large files, which several stages of one command would each read again


def json_checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def text_checksum(path: Path) -> str:
    """The same after an editor or Git has added a byte-order mark or Windows line ends."""
    return hashlib.sha256(path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")).hexdigest()


def _word_sums(piece: memoryview) -> bytes:
    """Format 1's digest, which is only ever checked: it is blind to a change of order within 4 KiB."""
    whole = len(piece) // 4096 * 4096
    return bytes(np.frombuffer(piece[:whole], "<u8").reshape(-1, 512).sum(axis=1).tobytes() + piece[whole:])


# By its name in a manifest, the digest of one piece. A file's checksum is the SHA-256 of its pieces' digests.
PIECE_DIGESTS: dict[str, Callable[[memoryview], bytes]] = {"xxh3": xxhash.xxh3_128_digest, "word_sums": _word_sums}


def binary_checksum(path: Path, algorithm: str = "xxh3") -> str:
    stat = path.stat()
    state = (algorithm, stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if state in _known:
        return _known[state]

    def mapped(start: int, stop: int) -> memoryview:
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), stop - start, access=mmap.ACCESS_READ, offset=start))

    # One piece at a time, since mapped pages count as this process's memory.
    checksum = _Checksum(mapped, range(0, stat.st_size, _PIECE), algorithm, f"Checking {path.name}").result()
    if stat.st_size >= _LARGE:
        _known[state] = checksum
    return checksum


def start_reading(path: Path, target: memoryview, algorithm: str) -> Callable[[], str]:
    """Begins to fill `target` from the file. Calling the result finishes that, and gives the copy's checksum."""

    def copied(start: int, stop: int) -> memoryview:
        with path.open("rb") as file:
            file.seek(start)
            return target[start : start + file.readinto(target[start:stop])]

    return _Checksum(copied, range(0, len(target), _SPAN), algorithm, f"Loading {path.name}").result


class _Checksum:
    """Of the spans that `read` gives. Threads begin on the first few at once, and on the rest when asked for it."""

    def __init__(self, read: Callable[[int, int], memoryview], starts: range, algorithm: str, description: str) -> None:
        self._read, self._starts, self._digest = read, starts, PIECE_DIGESTS[algorithm]
        self._description, self._pool = description, ThreadPoolExecutor(_THREADS)
        self._first = self._pool.map(self._digests, starts[:_THREADS])

    def result(self) -> str:
        try:
            digests: Iterable[bytes] = chain(self._first, self._pool.map(self._digests, self._starts[_THREADS:]))
            if self._starts.stop > _QUIET_BYTES:
                digests = counted(digests, self._description, len(self._starts))
            return hashlib.sha256(b"".join(digests)).hexdigest()
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _digests(self, start: int) -> bytes:
        span = self._read(start, min(start + self._starts.step, self._starts.stop))
        return b"".join(self._digest(span[at : at + _PIECE]) for at in range(0, len(span), _PIECE))
