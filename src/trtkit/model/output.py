"""Output folders that appear whole or not at all, and never in the place of someone's files."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from trtkit.errors import TrtkitError
from trtkit.model.files import read_json
from trtkit.model.manifest import MANIFEST, describe_file, files_in


@contextmanager
def staged_folder(path: str | Path, *, source: Path | None = None, size: int = 0) -> Iterator[Path]:
    """Yields an empty sibling of `path`, which takes its place if the block ends without an error.

    `source` is the folder being read, which must survive. `size` is the room needed, in bytes, where it is known.
    """
    target = Path(path).expanduser().resolve()
    staging = _sibling(target, "partial")
    try:
        check_output(target, source=source)
        target.parent.mkdir(parents=True, exist_ok=True)
        if size > (free := shutil.disk_usage(target.parent).free):
            raise TrtkitError(
                f"{target} needs {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free. "
                "Free some space or choose another disk."
            )
        staging.mkdir()
        yield staging
        check_output(target)  # files may have arrived in the meantime
        _swap(staging, target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise TrtkitError(
                f"The disk filled up while writing {target}. Free some space or choose another disk."
            ) from error
        raise TrtkitError(f"Could not write {target}: {error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def scratch_beside(output: str | Path) -> Iterator[Path]:
    """A temporary folder for an earlier stage. The system's own is often small, or in memory."""
    target = Path(output).expanduser().resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=f"{target.name}.partial-", dir=target.parent)
    except OSError as error:
        raise TrtkitError(f"Could not write {target}: {error}") from error
    with scratch:
        yield Path(scratch.name)


def check_output(path: str | Path, *, source: Path | None = None) -> None:
    """Refuses all but a new folder, an empty one, or an earlier output that nobody has added to or edited."""
    target = Path(path).expanduser().resolve()
    if not target.exists():
        return
    if not target.is_dir():
        raise TrtkitError(f"The output {target} is a file. Choose a new or empty folder.")
    if source and source.resolve().is_relative_to(target):
        raise TrtkitError(f"The output {target} holds the model being read. Choose another folder.")
    if target == Path.cwd() or os.path.ismount(target):
        raise TrtkitError(
            f"The output {target} is the current folder or a mount point, which cannot be replaced in one step. "
            f"Choose a folder inside it, such as {target / 'model'}."
        )
    if foreign := _foreign_file(target):
        raise TrtkitError(
            f"The output {target} holds {foreign}, which trtkit did not write or someone has edited. "
            "Choose a new or empty folder, or move that away."
        )


def _foreign_file(folder: Path) -> str | None:
    if not (folder / MANIFEST).is_file():
        return next((entry.name for entry in folder.iterdir()), None)
    try:
        digests = {name: entry.get("sha256") for name, entry in read_json(folder / MANIFEST)["files"].items()}
    except (TrtkitError, KeyError, AttributeError):
        return MANIFEST
    for name in files_in(folder):
        file = folder / name
        if name not in digests or file.is_symlink() or describe_file(file).get("sha256") != digests[name]:
            return name
    return None


def _swap(staging: Path, target: Path) -> None:
    # A rename cannot replace a folder that holds files, so the earlier output steps aside first.
    earlier = _sibling(target, "replaced")
    try:
        if target.exists():
            target.rename(earlier)
        staging.rename(target)
    finally:
        if earlier.exists() and not target.exists():
            earlier.rename(target)
        shutil.rmtree(earlier, ignore_errors=True)


def _sibling(target: Path, purpose: str) -> Path:
    return target.parent / f"{target.name}.{purpose}-{secrets.token_hex(4)}"
