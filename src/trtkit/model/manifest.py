"""trtkit.json: what a checkpoint or engine is, and which files trtkit wrote for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from trtkit.errors import TrtkitError
from trtkit.model.checksums import binary_checksum, json_checksum, text_checksum
from trtkit.model.files import read_json, write_json
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.text_files import GENERATION_CONFIG

MANIFEST = "trtkit.json"
FORMAT_VERSION = 1
_LIBRARIES = ("trtkit", "numpy", "torch", "nvidia-modelopt")
_ARITHMETIC = ("spec", "dtype", "recipe", "source_config")  # the fields that decide what the model computes

Kind = Literal["checkpoint", "engine", "repository"]


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    source: str  # the hub id or folder of the Hugging Face model
    revision: str | None  # its commit, if it came from the hub
    spec: ModelSpec
    dtype: str  # of the weights that are not quantized
    recipe: Recipe
    details: dict[str, Any] = field(default_factory=dict)  # the JSON fields that only this kind has
    lora: str | None = None  # the adapter that was merged in
    source_config: dict[str, Any] = field(default_factory=dict)  # the Hugging Face model's config.json
    # `write_manifest` fills in the rest.
    versions: dict[str, str] = field(default_factory=dict)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    checksum: str | None = None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Records every file in `folder`, so it must be the last one written."""
    files = {name: describe_file(folder / name) for name in files_in(folder)}
    fields = asdict(replace(manifest, versions=installed_versions(_LIBRARIES), files=files))
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **fields, "checksum": _checksum(fields)})


def read_manifest(folder: Path, kind: str | None = None) -> Manifest:
    """Also checks that no file is missing and that no binary file of an engine has changed size."""
    path = folder / MANIFEST
    fields = read_json(path)
    version = fields.pop("format_version", None)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TrtkitError(
            f"{folder} is stored in format {version}, and this trtkit reads formats up to {FORMAT_VERSION}. "
            "Upgrade trtkit."
        )
    if fields.get("kind") == "report":
        raise TrtkitError(f"{folder} is a report. Give a Hugging Face model, a checkpoint or an engine.")
    try:
        # Of the fields as stored, which stay the same when a later release gives the spec more.
        if fields.get("checksum") not in (None, _checksum(fields)):
            raise TrtkitError(f"{path} has changed since trtkit wrote it. Copy or make the folder again.")
        parts: dict[str, Any] = {"spec": ModelSpec.from_dict(fields["spec"]), "recipe": Recipe(**fields["recipe"])}
        manifest = Manifest(**fields | parts)
        if manifest.recipe.kv_cache.quantized and len(manifest.recipe.kv_cache.scales) != manifest.spec.layers:
            raise ValueError("the KV cache needs a scale for each layer")
        texts = (manifest.source, manifest.revision or "", manifest.lora or "", *manifest.versions.values())
        if manifest.kind not in get_args(Kind) or not all(isinstance(text, str) for text in texts):
            raise ValueError("its kind or source is not one")
        sizes = {name: int(entry["size"]) for name, entry in manifest.files.items()}
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise TrtkitError(f"{path} is damaged ({error!r}). Make the folder again.") from error
    if kind and manifest.kind != kind:
        raise TrtkitError(f"{folder} is a trtkit {manifest.kind}, and this needs a trtkit {kind}.")
    for name, size in sizes.items():
        file = folder / name
        if not file.is_file():
            raise TrtkitError(f"{file} is missing. Copy or make the {manifest.kind} again.")
        if manifest.kind != "checkpoint" and _is_binary(file) and (found := file.stat().st_size) != size:
            raise TrtkitError(
                f"{file} has {found:,} bytes instead of {size:,}. Copy or make the {manifest.kind} again."
            )
    return manifest


def changed_files(folder: Path, manifest: Manifest) -> Iterator[str]:
    """Those that are no longer as they were written, but for the one that people may edit. It reads every byte."""
    for name, entry in manifest.files.items():
        if "checksum" in entry and binary_checksum(folder / name) != entry["checksum"]:
            yield name
        if "sha256" in entry and name != GENERATION_CONFIG and text_checksum(folder / name) != entry["sha256"]:
            yield name


def check_contents(folder: Path, manifest: Manifest) -> None:
    if name := next(changed_files(folder, manifest), None):
        raise TrtkitError(f"{folder / name} has changed since trtkit wrote it. Copy or make the {manifest.kind} again.")


def _checksum(fields: dict[str, Any]) -> str:
    layout = [value for name, value in fields["details"].items() if name == "layout"]
    return json_checksum([fields[name] for name in _ARITHMETIC] + layout)


def files_in(folder: Path) -> list[str]:
    """Everything below `folder` but plain folders, the manifest and Python's bytecode, by relative name."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(
        {path.relative_to(folder).as_posix() for path in paths if not path.match("__pycache__/*.pyc")} - {MANIFEST}
    )


def describe_file(path: Path) -> dict[str, Any]:
    digest = {"checksum": binary_checksum(path)} if _is_binary(path) else {"sha256": text_checksum(path)}
    return {"size": path.stat().st_size, **digest}


def _is_binary(path: Path) -> bool:
    return path.name != "Dockerfile" and path.suffix not in (
        ".json",
        ".jinja",
        ".txt",
        ".md",
        ".html",
        ".pbtxt",
        ".py",
        ".log",
    )


def installed_versions(libraries: Iterable[str]) -> dict[str, str]:
    from importlib.metadata import distributions

    return {name: found.version for name in libraries for found in list(distributions(name=name))[:1]}
