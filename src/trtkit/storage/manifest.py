"""trtkit.json: what a checkpoint or engine is, and which files trtkit wrote for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, get_args

from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT_FORMATS
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.tree_spec import AnySpec, TreeSpec, needs_family, spec_from_dict
from trtkit.storage.checksums import json_checksum
from trtkit.storage.files import read_json, write_json
from trtkit.storage.format_versions import FORMAT_VERSION, arithmetic_checksum, upgraded
from trtkit.storage.stored_files import MANIFEST as MANIFEST
from trtkit.storage.stored_files import FileRecord, has_changed, is_binary, record_files
from trtkit.storage.text_files import GENERATION_CONFIG

_LIBRARIES = ("trtkit", "numpy", "torch", "nvidia-modelopt")
_SEAL = "seal"  # a checksum of all the other fields, which shows that someone has edited the manifest itself

# In the details of a Hugging Face folder or graph: the quantized formats in it, and how many weights lost their codes.
HELD_FORMATS, DEQUANTIZED = "held_formats", "dequantized"
HELD_DTYPE = "held_dtype"  # beside those two, in the details of a graph: its floats are not of the checkpoint's dtype

# An "export" is for other runtimes. To trtkit it is a Hugging Face model like any other.
Kind = Literal["checkpoint", "engine", "export"]


@dataclass(frozen=True)
class Manifest:
    kind: Kind
    source: str  # the hub id or folder of the Hugging Face model
    revision: str | None  # its commit, if it came from the hub
    spec: AnySpec
    dtype: str  # of the weights that are not quantized
    recipe: Recipe
    details: dict[str, Any] = field(default_factory=dict)  # the JSON fields that only this kind has
    adapters: list[str] = field(default_factory=list)  # the LoRA adapters that were merged in
    source_config: dict[str, Any] = field(default_factory=dict)  # the Hugging Face model's config.json
    # Of the files that the weights were read from, by the model's or adapter's name, where no commit pins them.
    source_checksums: dict[str, str] = field(default_factory=dict)
    # `write_manifest` fills in the rest.
    versions: dict[str, str] = field(default_factory=dict)
    files: dict[str, FileRecord] = field(default_factory=dict)
    checksum: str | None = None

    @property
    def family_spec(self) -> ModelSpec:
        """For what works on trtkit's own decoder."""
        if isinstance(self.spec, TreeSpec):
            raise needs_family(self.source, self.spec)
        return self.spec

    @property
    def lora(self) -> str | None:
        """The adapters, in words."""
        return " and ".join(self.adapters) or None


def held_dtype(manifest: Manifest) -> str:
    return str(manifest.details.get(HELD_DTYPE, manifest.dtype))


def weights_in_words(manifest: Manifest) -> str:
    """Its recipe, and what the files hold where the backend that they are for has no kernel for that."""
    if not (count := manifest.details.get(DEQUANTIZED)):
        return str(manifest.recipe)
    which = f"{count:,} of those weights are" if manifest.details[HELD_FORMATS] else "all its weights are"
    return f"{manifest.recipe}; {which} stored as {held_dtype(manifest)}"


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Records every file in `folder`, so it must be the last one written."""
    fields = asdict(replace(manifest, versions=installed_versions(_LIBRARIES), files=record_files(folder)))
    write_fields(folder, fields | {"checksum": arithmetic_checksum(fields)})


def write_fields(folder: Path, fields: dict[str, Any]) -> None:
    """The manifest of any output. That of a report or a Triton repository has only a `kind` and `files`."""
    fields = {"format_version": FORMAT_VERSION, **fields}
    write_json(folder / MANIFEST, fields | {_SEAL: json_checksum(fields)})


def read_fields(folder: Path, *, unedited: bool = False) -> dict[str, Any]:
    """The manifest of any output, in today's format. With `unedited`, any change to it is an error."""
    path = folder / MANIFEST
    fields = read_json(path)
    seal = fields.pop(_SEAL, None)
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise TrtkitError(
            f"{folder} is stored in format {version}, and this trtkit reads formats up to {FORMAT_VERSION}. "
            "Upgrade trtkit."
        )
    if unedited and version != 1 and seal != json_checksum(fields):
        raise changed_file(path, "output")
    try:
        fields = upgraded(fields)
        fields["files"] = {name: {**record, "size": int(record["size"])} for name, record in fields["files"].items()}
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise _damaged(path, error) from error
    return fields


def read_manifest(folder: Path, kind: str | None = None) -> Manifest:
    """Also checks that no file is missing and that no binary file of an engine has changed size."""
    path, fields = folder / MANIFEST, read_fields(folder)
    if fields.get("kind") == "report":
        raise TrtkitError(f"{folder} is a report. Give a Hugging Face model, a checkpoint or an engine.")
    if fields.get("kind") == "repository":
        engines = (folder / name for name in fields["files"] if Path(name).name == MANIFEST)
        listed = " or ".join(str(engine.parent) for engine in engines)
        raise TrtkitError(f"{folder} is a Triton repository. Give an engine in it: {listed}")
    try:
        # Of the fields as stored, which stay the same when a later release gives the spec more.
        if fields.get("checksum") not in (None, arithmetic_checksum(fields)):
            raise changed_file(path, "output")
        parts: dict[str, Any] = {"spec": spec_from_dict(fields["spec"]), "recipe": Recipe(**fields["recipe"])}
        manifest = Manifest(**fields | parts)
        _check_values(manifest)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise _damaged(path, error) from error
    if kind and manifest.kind != kind:
        raise TrtkitError(f"{folder} is a trtkit {manifest.kind}, and this needs a trtkit {kind}.")
    for name, record in manifest.files.items():
        file, size = folder / name, record["size"]
        if not file.is_file():
            raise TrtkitError(f"{file} is missing. Copy or make the {manifest.kind} again.")
        if manifest.kind == "engine" and is_binary(file) and (found := file.stat().st_size) != size:
            raise TrtkitError(f"{file} has {found:,} bytes instead of {size:,}. Copy or make the engine again.")
    return manifest


def _check_values(manifest: Manifest) -> None:
    if manifest.recipe.kv_cache.quantized and len(manifest.recipe.kv_cache.scales) != manifest.spec.layers:
        raise ValueError("the KV cache needs a scale for each layer")
    if manifest.dtype not in FLOAT_FORMATS:
        raise ValueError("its dtype is not one")
    texts = [manifest.source, manifest.revision or "", *manifest.versions.values(), *manifest.source_checksums.values()]
    if manifest.kind not in get_args(Kind) or not all(isinstance(text, str) for text in texts + manifest.adapters):
        raise ValueError("its kind or source is not one")


def changed_files(folder: Path, manifest: Manifest, skipped: Collection[str] = ()) -> Iterator[str]:
    """Those that are no longer as they were written, but for the one that people may edit. It reads every byte."""
    for name, record in manifest.files.items():
        if name != GENERATION_CONFIG and name not in skipped and has_changed(folder / name, record):
            yield name


def check_contents(folder: Path, manifest: Manifest, skipped: Collection[str] = ()) -> None:
    if name := next(changed_files(folder, manifest, skipped), None):
        raise changed_file(folder / name, manifest.kind)


def changed_file(path: Path, kind: str) -> TrtkitError:
    return TrtkitError(f"{path} has changed since trtkit wrote it. Copy or make the {kind} again, in a new folder.")


def _damaged(path: Path, error: Exception) -> TrtkitError:
    return TrtkitError(f"{path} is damaged ({error!r}). Make the folder again.")


def installed_versions(libraries: Iterable[str]) -> dict[str, str]:
    from importlib.metadata import distributions

    return {name: found.version for name in libraries for found in list(distributions(name=name))[:1]}
