"""Checksums that notice damage. They are no defence against someone who can also rewrite them."""

from __future__ import annotations

import codecs
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.progress import counted

_PIECE = 4 * 2**20
_LARGE = 2**25
_known: dict[object, str] = {}  # of large files, which several stages of one command would each read again
_QUIET_PIECES = 1024  # a file this small is checked before anyone would wonder


def json_checksum(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def text_checksum(path: Path) -> str:
    """The same after an editor or Git has added a byte-order mark or Windows line ends."""
    return hashlib.sha256(path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")).hexdigest()


def binary_checksum(path: Path) -> str:
    """SHA-256 of the sums of 64-bit words in each 4 KiB, which runs at the speed of memory."""
    stat = path.stat()
    if stat.st_size < _LARGE:
        return _read_checksum(path, stat.st_size)
    state = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    if state not in _known:
        _known[state] = _read_checksum(path, stat.st_size)
    return _known[state]


def _read_checksum(path: Path, size: int) -> str:
    def sums(start: int) -> bytes:
        piece = np.memmap(path, np.uint8, "r", start, min(_PIECE, size - start))
        whole = len(piece) // 4096 * 4096
        return bytes(piece[:whole].view("<u8").reshape(-1, 512).sum(axis=1).tobytes() + piece[whole:].tobytes())

    starts, digest = range(0, size, _PIECE), hashlib.sha256()
    with ThreadPoolExecutor(4) as pool:
        pieces = pool.map(sums, starts)
        for piece in pieces if len(starts) <= _QUIET_PIECES else counted(pieces, f"Checking {path.name}", len(starts)):
            digest.update(piece)
    return digest.hexdigest()
