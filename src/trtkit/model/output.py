"""Output folders that appear whole or not at all, and never in the place of someone's files."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trtkit.errors import TrtkitError
from trtkit.model.checksums import text_checksum
from trtkit.model.files import read_json
from trtkit.model.manifest import MANIFEST, files_in
from trtkit.model.workspace import EARLIER, workspace


@contextmanager
def staged_folder(path: str | Path, *, source: Path | None = None, size: int = 0) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` if the block ends without an error.

    `source` is the folder being read, which must survive. `size` is the room needed, in bytes, where it is known.
    """
    target = Path(path).expanduser().resolve()
    with _write_errors(target):
        check_output(target, source=source)
        with workspace(target) as work:
            if size > (free := shutil.disk_usage(work).free):
                raise TrtkitError(
                    f"{target} needs {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free. "
                    "Free some space or choose another disk."
                )
            (staging := work / "output").mkdir()
            yield staging
            check_output(target)  # files may have arrived in the meantime
            # A rename cannot replace a folder that holds files.
            with suppress(FileNotFoundError):
                target.rename(work / EARLIER)
            staging.rename(target)


@contextmanager
def scratch_beside(output: str | Path) -> Iterator[Path]:
    """A temporary folder for an earlier stage."""
    target = Path(output).expanduser().resolve()
    with _write_errors(target), workspace(target) as work:
        (scratch := work / "scratch").mkdir()
        yield scratch


@contextmanager
def _write_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise TrtkitError(
                f"The disk filled up while writing {target}. Free some space or choose another disk."
            ) from error
        if error.errno in (errno.EACCES, errno.EROFS):
            raise TrtkitError(f"Could not write {target}: {error.strerror}. Choose another folder.") from error
        raise TrtkitError(f"Could not write {target}: {error}") from error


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
        if name not in digests or file.is_symlink() or (digests[name] and text_checksum(file) != digests[name]):
            return name
    return None
