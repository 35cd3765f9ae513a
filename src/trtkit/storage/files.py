"""Reading the small JSON files of a model folder, with errors that name the file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError

MAX_JSON_BYTES = 256 * 2**20  # the largest tokenizers have about 35 MB


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise TrtkitError(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB, which no such file should be.")
        fields = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise TrtkitError(f"{path} is not valid UTF-8 JSON: {error}. Correct it or download it again.") from error
    if not isinstance(fields, dict):
        raise TrtkitError(f"{path} must hold a JSON object. Correct it or download it again.")
    return fields


def write_json(path: Path, fields: dict[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def unreadable(path: Path, error: OSError) -> TrtkitError:
    if isinstance(error, FileNotFoundError):
        return TrtkitError(f"{path} is missing. Download or copy the folder again.")
    return TrtkitError(f"Cannot read {path}: {error.strerror}.")


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise unreadable(path, error) from error
    if start.startswith(b"version https://git-lfs"):
        raise TrtkitError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
