"""Lists and cleans what trtkit keeps under TRTKIT_HOME. All of it can be made again."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.progress import note
from trtkit.storage.manifest import read_manifest
from trtkit.storage.output import check_output

# TRTKIT_HOME may be a folder with other things in it, so only names of trtkit's own making count.
_ENGINE = re.compile(r"(?P<name>[\w.-]+-[0-9a-f]{12}-[0-9a-f]{16})(?P<unfinished>\.(checkpoint|trtkit-partial-).*)?")
_OTHERS = {
    "kernels": ("CPU kernels", r"[0-9a-f]{16,}"),
    "triton": ("Triton server", r"[0-9a-f]{12}"),
    "checked": ("GPU check", r"[0-9a-f]{16,32}"),
    "checks": ("check of a transformers model", r"[0-9a-f]{32}\.json"),
    "checked-configs": ("check of a config", r"[0-9a-f]{32}"),
    "recipes": ("formats of a quantized model", r"[0-9a-f]{16}-.+\.json"),
    "rtx": ("TensorRT-RTX kernels", r"[0-9a-f]{16}(\.\d+)?"),
    "tokenizers": ("tokenizer of a format 1 folder", r"[0-9a-f]{32}"),
    "logs": ("build log", r".+-\d{8}-\d{6}\.log"),
}


@dataclass(frozen=True)
class Cached:
    path: Path
    kind: str
    bytes: int
    model: str | None = None  # the hub id or folder of the Hugging Face model
    recipe: str | None = None


def list_cache() -> list[Cached]:
    """The largest first."""
    found = list(_engines())
    for folder, (kind, pattern) in _OTHERS.items():
        paths = (path for path in (home() / folder).glob("*") if re.fullmatch(pattern, path.name))
        found += [Cached(path, kind, _size(path)) for path in paths]
    return sorted(found, key=lambda entry: (-entry.bytes, entry.path))


def clean_cache(models: Sequence[str] = ()) -> list[Cached]:
    """Removes the engines of `models`, or without any, everything. Returns what it removed."""
    entries = list_cache()
    for model in models:
        if not any(_is_of(entry, model) for entry in entries):
            raise TrtkitError(f"The cache has no engine of {model}. `trtkit cache list` shows what it has.")
    chosen = [entry for entry in entries if not models or any(_is_of(entry, model) for model in models)]
    return [entry for entry in chosen if _remove(entry.path)]


def _engines() -> Iterator[Cached]:
    for path in (home() / "engines").glob("*"):
        if match := _ENGINE.fullmatch(path.name):
            entry = Cached(path, "unfinished engine" if match["unfinished"] else "damaged engine", _size(path))
            with suppress(TrtkitError, KeyError):
                manifest = read_manifest(path, "engine")
                kind = f"{manifest.details['backend']} engine"
                entry = Cached(path, kind, entry.bytes, manifest.source, str(manifest.recipe))
            yield entry


def _is_of(entry: Cached, model: str) -> bool:
    folder = Path(model).expanduser().resolve()
    return model in (entry.model, entry.path.name) or folder == entry.path or str(folder) == entry.model


def _size(path: Path) -> int:
    size = 0
    for file in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):  # a command may be at work in it
            size += 0 if file.is_dir() else file.lstat().st_size
    return size


def _remove(path: Path) -> bool:
    from filelock import FileLock, Timeout

    if path.is_symlink():
        note(f"Kept {path}: it is a link that trtkit did not make.")
        return False
    engine = _ENGINE.fullmatch(path.name)
    try:
        with FileLock(home() / "locks" / (engine["name"] if engine else path.name), timeout=0):
            if engine and not engine["unfinished"]:
                check_output(path)
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    except Timeout:
        note(f"Kept {path}: another command is building or using it.")
    except TrtkitError:
        note(f"Kept {path}: it holds a file that trtkit did not write, or that has been edited.")
    return not path.exists()
