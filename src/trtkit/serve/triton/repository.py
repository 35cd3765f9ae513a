"""A model repository on disk. An export changes its own model there, and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os.path import lexists
from pathlib import Path

from filelock import FileLock

from trtkit.build.backends import backend_of
from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.progress import note
from trtkit.serve.triton.contract import BACKEND_MODEL, ENGINE, VERSION
from trtkit.storage.checksums import json_checksum
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.manifest import MANIFEST, read_fields, write_fields
from trtkit.storage.output import atomic_folder, check_output, first_unrecorded, incoming_folder, not_ours
from trtkit.storage.stored_files import FileRecord, files_in, record_files

CONFIG = "config.pbtxt"
DOCKERFILE = "Dockerfile"


def is_repository(folder: Path) -> bool:
    """One of trtkit's, or of the user's own making."""
    if (folder / MANIFEST).is_file():
        return read_fields(folder).get("kind") == "repository"
    return any(folder.glob(f"*/{CONFIG}"))


def engines_in(folder: Path) -> dict[str, EngineFolder]:
    """By the name of the model that runs each. One that does not open is for the server to complain of."""
    engines = {}
    for manifest in sorted(folder.glob(f"*/{VERSION}/{ENGINE}/{MANIFEST}")):
        with suppress(TrtkitError):
            backend_of(engine := EngineFolder(manifest.parent))
            engines[manifest.parents[2].name] = engine
    return engines


def folders_of(folder: Path, name: str) -> list[str]:
    """The model's own and, if it is only the front of a TensorRT-LLM engine, that engine's."""
    version = folder / name / VERSION
    is_front = (version / "model.py").exists() and not (version / ENGINE).exists()
    return [name, BACKEND_MODEL] if is_front and (folder / BACKEND_MODEL).exists() else [name]


def check_replaceable(folder: Path, models: list[str]) -> None:
    """Refuses where writing these models would lose something that a user made or changed."""
    if not is_repository(folder):
        check_output(folder)
        return
    records = _records(folder)
    for model in models:
        path = folder / model
        inside = [*files_in(path), *(file.name for file in path.glob(MANIFEST))]
        names = [model] if path.is_symlink() or path.is_file() else [f"{model}/{name}" for name in inside]
        if foreign := first_unrecorded(folder, names, records):
            raise not_ours(folder, foreign, "Choose another --name")


@contextmanager
def turn_to_write(folder: Path) -> Iterator[None]:
    """Exports to one repository take turns, as each rewrites its manifest."""
    with FileLock(home() / "locks" / f"repository-{json_checksum(str(folder))[:16]}"):
        yield


@contextmanager
def staged_models(folder: Path, name: str, *, source: Path, size: int) -> Iterator[Path]:
    """Yields an empty folder, whose contents join the repository in the place of the model `name`."""
    if not is_repository(folder):
        with atomic_folder(folder, source=source, size=size) as staging:
            yield staging
            write_fields(staging, {"kind": "repository", "files": record_files(staging)})
        return
    with incoming_folder(folder, size=size) as work:
        (staging := work / "models").mkdir()
        yield staging
        _move_in(staging, folder, name, work)


def _move_in(staging: Path, folder: Path, name: str, work: Path) -> None:
    models = sorted({*folders_of(folder, name), *(path.name for path in staging.iterdir() if path.is_dir())})
    check_replaceable(folder, models)  # files may have arrived in the meantime
    records, written = _records(folder), record_files(staging)
    if DOCKERFILE in written and lexists(folder / DOCKERFILE) and first_unrecorded(folder, [DOCKERFILE], records):
        note(f"Kept your own {folder / DOCKERFILE}. trtkit's would be:\n{(staging / DOCKERFILE).read_text()}")
        (staging / DOCKERFILE).unlink()
        del written[DOCKERFILE]
    kept = {file: record for file, record in records.items() if file.partition("/")[0] not in models}
    write_fields(staging, {"kind": "repository", "files": kept | written})

    (earlier := work / "replaced").mkdir()
    moves = []
    for entry in (*models, *(file for file in (DOCKERFILE, MANIFEST) if (staging / file).exists())):
        moves += [(folder / entry, earlier / entry), (staging / entry, folder / entry)]
    _move_all([(origin, target) for origin, target in moves if origin.exists()])


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """All of them or, after an error or Ctrl-C, none."""
    done = []
    try:
        for origin, target in moves:
            done.append((origin, target))
            origin.rename(target)
    except BaseException:
        for origin, target in reversed(done):
            if not origin.exists():
                target.rename(origin)
        raise


def _records(folder: Path) -> dict[str, FileRecord]:
    return dict(read_fields(folder)["files"]) if (folder / MANIFEST).is_file() else {}
