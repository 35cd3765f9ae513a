"""How a command ends: its result, and its exit status."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

MISSED_LIMIT, BAD_INPUT = 1, 2


def print_checkpoint(folder: Path, as_json: bool) -> None:
    from trtkit.model.tree_spec import TreeSpec
    from trtkit.storage.manifest import read_manifest

    manifest = read_manifest(folder)
    size = sum(file["size"] for file in manifest.files.values())
    family = None if isinstance(manifest.spec, TreeSpec) else manifest.spec.family
    recipe = asdict(manifest.recipe) if as_json else manifest.recipe
    fields = {"folder": folder, "family": family, "dtype": manifest.dtype}
    print_result(fields | {"recipe": recipe, "bytes": size}, as_json)


def print_result(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields, default=str))
        return
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        if isinstance(value, dict):
            value = [f"{key}: {item}" for key, item in value.items()]
        lines = value if isinstance(value, list | tuple) else [f"{value:,}" if type(value) is int else value]
        print(name.replace("_", " ").ljust(width) + f"\n{' ' * width}".join(map(str, lines)))
