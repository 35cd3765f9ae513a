"""The folder in which a run of tuning keeps its finished steps, for the same command to go on after an interruption."""

from __future__ import annotations

import glob
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trtkit.errors import TrtkitError
from trtkit.progress import note

_INFIX = ".trtkit-tuning-"
_LOCK, _MARK = "lock", "made-by-trtkit"


@contextmanager
def resumable_folder(output: Path, fingerprint: str) -> Iterator[Path]:
    """Beside `output`. It goes when the run ends or is refused, or when another run for that output starts."""
    prefix = output.name + _INFIX
    folder = output.with_name(prefix + re.sub(r"\W", "", fingerprint)[-16:])
    for other in {mark.parent for mark in output.parent.glob(f"{glob.escape(prefix)}*/{_MARK}")} - {folder}:
        with suppress(Timeout), FileLock(other / _LOCK, timeout=0):
            shutil.rmtree(other)
    is_resumed = folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        with FileLock(folder / _LOCK, timeout=0):
            (folder / _MARK).touch()
            if is_resumed:
                note(f"Going on from the interrupted run in {folder}.")
            try:
                yield folder
            except TrtkitError as error:
                if not isinstance(error.__cause__, OSError):  # a full disk can be put right
                    shutil.rmtree(folder)
                raise
            shutil.rmtree(folder)
    except Timeout:
        raise TrtkitError(f"Another process is tuning the same model into {output}.") from None


@contextmanager
def whole_file(file: Path) -> Iterator[Path]:
    """Yields the path to write to. `file` exists only once that is complete."""
    file.parent.mkdir(exist_ok=True)
    partial = file.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    yield partial
    partial.replace(file)
