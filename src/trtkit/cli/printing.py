"""How a command ends: its result, and its exit status."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

MISSED_LIMIT, BAD_INPUT = 1, 2


def print_checkpoint(folder: Path, as_json: bool, **more: Any) -> None:
    from trtkit.convert.fallback import stored_family
    from trtkit.model.tree_spec import TreeSpec
    from trtkit.storage.manifest import HELD_FORMATS, held_dtype, read_manifest, weights_in_words

    manifest = read_manifest(folder)
    spec, recipe = manifest.spec, manifest.recipe
    fields: dict[str, Any] = {"folder": folder}
    if isinstance(spec, TreeSpec):
        described = stored_family(manifest)
        fields |= {"family": described.spec.family if described else None, "model_type": spec.model_type}
    else:
        fields["family"] = spec.family
    fields |= {"dtype": held_dtype(manifest), "recipe": asdict(recipe) if as_json else weights_in_words(manifest)}
    if as_json and HELD_FORMATS in manifest.details:
        fields[HELD_FORMATS] = manifest.details[HELD_FORMATS]
    if manifest.kind == "checkpoint" and (bits := manifest.details.get("bits_per_weight")):
        fields["bits_per_weight"] = bits
    fields |= {"bytes": sum(file["size"] for file in manifest.files.values()), **more}
    print_result({name: value for name, value in fields.items() if as_json or value is not None}, as_json)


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
