"""A manifest's record of the files that trtkit wrote, by which damage and people's own changes are noticed."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtkit.storage.checksums import PIECE_DIGESTS, binary_checksum, text_checksum

MANIFEST = "trtkit.json"
_TEXT_SUFFIXES = (".json", ".jinja", ".txt", ".md", ".html", ".pbtxt", ".py", ".log")

FileRecord = dict[str, Any]  # its "size", and a checksum under the name of its algorithm


def files_in(folder: Path) -> list[str]:
    """Everything below `folder` but plain folders, the manifest and Python's bytecode, by relative name."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(
        {path.relative_to(folder).as_posix() for path in paths if not path.match("__pycache__/*.pyc")} - {MANIFEST}
    )


def record_files(folder: Path) -> dict[str, FileRecord]:
    return {name: record_file(folder / name) for name in files_in(folder)}


def record_file(path: Path) -> FileRecord:
    checksum = {"xxh3": binary_checksum(path)} if is_binary(path) else {"sha256": text_checksum(path)}
    return {"size": path.stat().st_size, **checksum}


def binary_algorithm(record: Mapping[str, Any]) -> str | None:
    return next((algorithm for algorithm in PIECE_DIGESTS if algorithm in record), None)


def has_checksum(record: Mapping[str, Any]) -> bool:
    return "sha256" in record or binary_algorithm(record) is not None


def has_changed(path: Path, record: Mapping[str, Any]) -> bool:
    """It reads every byte."""
    if algorithm := binary_algorithm(record):
        return bool(path.stat().st_size != record["size"] or binary_checksum(path, algorithm) != record[algorithm])
    return "sha256" in record and text_checksum(path) != record["sha256"]


def is_binary(path: Path) -> bool:
    return path.name != "Dockerfile" and path.suffix not in _TEXT_SUFFIXES
