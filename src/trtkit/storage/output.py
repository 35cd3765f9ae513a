"""Output folders that appear whole or not at all, and never in the place of someone's files."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from tempfile import mkdtemp

from trtkit.errors import TrtkitError
from trtkit.progress import note
from trtkit.storage.manifest import MANIFEST, read_fields
from trtkit.storage.stored_files import FileRecord, files_in, has_changed, has_checksum
from trtkit.storage.workspace import EARLIER, workspace


@contextmanager
def atomic_folder(path: str | Path, *, source: Path | None = None, size: int = 0) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` unless an error is raised meanwhile.

    `source` is the folder being read, which must survive. `size` is the room needed, in bytes, where it is known.
    """
    target = Path(path).expanduser().resolve()
    with _write_errors(target):
        check_output(target, source=source)
        with workspace(target) as work:
            _check_room(target, work, size)
            (partial := work / "output").mkdir()
            yield partial
            check_output(target)  # files may have arrived in the meantime
            # A rename cannot replace a folder that holds files.
            with suppress(FileNotFoundError):
                target.rename(work / EARLIER)
            partial.rename(target)


@contextmanager
def incoming_folder(folder: Path, *, size: int) -> Iterator[Path]:
    """A temporary folder from which things can be moved into `folder`: beside it if possible, where no one looks."""
    is_beside = not os.path.ismount(folder) and os.access(folder.parent, os.W_OK)
    with _write_errors(folder), workspace(folder if is_beside else folder / ".incoming") as work:
        _check_room(folder, work, size)
        yield work


def _check_room(target: Path, work: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(work).free):
        raise TrtkitError(
            f"{target} needs {size / 1e6:,.0f} MB, and its disk has {free / 1e6:,.0f} MB free. "
            "Free some space or choose another disk."
        )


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
    if foreign := foreign_file(target):
        raise not_ours(target, foreign, "Choose a new or empty folder")


def not_ours(folder: Path, name: str, remedy: str) -> TrtkitError:
    return TrtkitError(
        f"The output {folder} holds {name}, which trtkit did not write or someone has edited. "
        f"{remedy}, or move that away."
    )


def set_aside_if_changed(folder: Path, shelf: Path) -> None:
    """Makes room for a cached output to be made again. Damage cannot be told from someone's edit, so both are kept."""
    if folder.is_dir() and (foreign := foreign_file(folder)):
        with _write_errors(shelf):
            shelf.mkdir(parents=True, exist_ok=True)
            kept = folder.replace(mkdtemp(prefix=f"{folder.name}-", dir=shelf))
        note(f"{foreign} in the cache is not as trtkit wrote it. Its folder is now {kept}, which you may delete.")


def foreign_file(folder: Path) -> str | None:
    """Something in the folder that someone made or changed, and that replacing the folder would lose."""
    if not (folder / MANIFEST).is_file():
        return next((entry.name for entry in folder.iterdir()), None)
    try:
        fields = read_fields(folder, unedited=True)
    except TrtkitError:
        return MANIFEST
    if fields.get("kind") == "repository":  # its models are the work of many exports
        raise TrtkitError(f"The output {folder} is a Triton repository. Choose a new or empty folder.")
    return first_unrecorded(folder, files_in(folder), fields["files"])


def first_unrecorded(folder: Path, names: Collection[str], records: Mapping[str, FileRecord]) -> str | None:
    """The first of these files that the records do not vouch for. Reading is the last resort."""
    unknown = (name for name in names if not has_checksum(records.get(name, {})) or (folder / name).is_symlink())
    changed = (name for name in names if has_changed(folder / name, records[name]))
    return next(chain(unknown, changed), None)
