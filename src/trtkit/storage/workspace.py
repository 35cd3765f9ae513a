"""Temporary folders beside an output. Those that a killed process left behind go when the next one starts."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

INFIX = ".trtkit-partial-"
EARLIER = "earlier"  # where the output that is being replaced steps aside
_LOCK, _CLAIMED = "lock", "claimed"


@contextmanager
def workspace(target: Path) -> Iterator[Path]:
    """On the disk of `target`, since the system's own temporary folder is often small, or in memory."""
    from filelock import FileLock

    target.parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(target)
    folder = Path(mkdtemp(prefix=target.name[:50] + INFIX, dir=target.parent))
    try:
        with FileLock(folder / _LOCK):
            # Only now, so that nobody takes it for abandoned before it is locked.
            (folder / _CLAIMED).write_bytes(os.fsencode(target.name))
            yield folder
    finally:
        _clear(folder, target)


def clear_abandoned(target: Path) -> None:
    from filelock import FileLock

    for claim in target.parent.glob(f"{glob.escape(target.name[:50])}{INFIX}*/{_CLAIMED}"):
        with suppress(OSError):  # among them the lock's timeout, if its process is alive
            if claim.read_bytes() == os.fsencode(target.name):
                with FileLock(claim.with_name(_LOCK), timeout=0):
                    _clear(claim.parent, target)


def _clear(folder: Path, target: Path) -> None:
    if (folder / EARLIER).exists() and not target.exists():
        (folder / EARLIER).rename(target)
    shutil.rmtree(folder, ignore_errors=True)
