"""Finds out what a MODEL argument names, and fetches it if it is on the hub."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trtkit.errors import TrtkitError
from trtkit.progress import note
from trtkit.storage.files import read_json, unreadable
from trtkit.storage.hub import Repository
from trtkit.storage.manifest import MANIFEST, read_manifest
from trtkit.storage.text_files import GENERATION_CONFIG, TOKENIZER_FILES, VOCABULARY_FILES, find_files

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# What a multimodal model's processor needs beside the tokenizer.
PROCESSOR_FILES = ("*processor_config.json", "audio_tokenizer_config.json")
_QUANT_CONFIGS = ("hf_quant_config.json", "quantize_config.json")
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")


@dataclass(frozen=True)
class Source:
    kind: Literal["huggingface", "checkpoint", "engine"]
    folder: Path
    name: str  # the hub id, or the folder's full path
    revision: str | None = None  # the hub's commit

    @property
    def pinned(self) -> str:
        """A name by which `locate` finds this very model again."""
        return f"{self.name}@{self.revision}" if self.revision else self.name

    @property
    def fingerprint(self) -> str:
        """Changes when the model does, and costs no more than listing its folder."""
        state: list[object] = [self.name, self.revision]
        if self.revision:
            # A commit's files never change, but the cache may have had only some of them when an engine was made.
            state += find_files(self.folder, (*TOKENIZER_FILES, GENERATION_CONFIG, ADAPTER_CONFIG))
        else:
            files = ((name, path.stat()) for name, path in find_files(self.folder, ("*", *TOKENIZER_FILES)).items())
            state += [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files]
        return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def locate(model: str | Path | Source, *, weights: bool = True) -> Source:
    """A folder, or a hub id with an optional `@revision`. Without `weights`, only a hub model's config is fetched."""
    if isinstance(model, Source):
        return model
    if folder := local_folder(model):
        if (folder / MANIFEST).exists():
            kind = read_manifest(folder).kind
            return Source("huggingface" if kind == "export" else kind, folder, str(folder))
        _refuse_other_kinds(str(folder), [path.name for path in folder.glob("*")])
        return Source("huggingface", folder, str(folder))

    repository = Repository(str(model), CONFIG)
    _refuse_other_kinds(str(model), repository.files)
    folder = repository.open()
    repository.fetch(_QUANT_CONFIGS)
    if weights:
        _fetch_model(repository, folder)
    return Source("huggingface", folder, repository.id, folder.name)


def may_be_quantized(folder: Path) -> bool:
    """Whether a Hugging Face model has a config of quantization at all. The importers say what it means."""
    config = read_json(folder / CONFIG)
    holders = (holder for holder in (config, config.get("text_config")) if isinstance(holder, dict))
    in_config = any(holder.get(key) for holder in holders for key in ("quantization_config", "compression_config"))
    return in_config or any((folder / name).is_file() for name in _QUANT_CONFIGS)


def _fetch_model(repository: Repository, folder: Path) -> None:
    repository.fetch((*TOKENIZER_FILES, GENERATION_CONFIG, *PROCESSOR_FILES))
    entry = next((name for name in WEIGHT_FILES if name in repository.files), None)
    if entry is None or not (folder / entry).exists():
        # Nobody should download gigabytes to learn that the architecture is not supported.
        _check_architecture(read_json(folder / CONFIG), repository.id)
    if entry is None:
        raise repository.lacks("weights")
    repository.fetch([entry])
    repository.fetch([path.name for path in weight_files(folder)])
    if ADAPTER_CONFIG in repository.files:  # transformers applies an adapter that lies beside the weights
        repository.fetch([ADAPTER_CONFIG, *[name for name in ADAPTER_FILES if name in repository.files][:1]])
    if not (repository.answered or find_files(folder, VOCABULARY_FILES)):
        note(f"The hub cannot be reached, and no tokenizer of {repository.id} is cached. It takes only token ids.")


def _check_architecture(config: dict[str, Any], owner: str) -> None:
    from trtkit.model.families import describe
    from trtkit.model.families.config import NoFamilyError

    try:
        describe(config, owner)
    except NoFamilyError:
        from trtkit.model.families.transformers_classes import decoder_class_name

        decoder_class_name(config, owner)


def local_folder(name: str | Path) -> Path | None:
    """The folder of this name, or None for what can only be a hub id."""
    path = Path(name).expanduser()
    try:
        if path.is_dir() and str(name):
            return path.resolve()
        is_file = path.exists() and str(name)
    except OSError as error:
        raise unreadable(path, error) from error
    if is_file:
        if path.suffix == ".gguf":
            raise _gguf(str(name))
        raise TrtkitError(f"{name} is a file. Give the folder that holds the model: {path.resolve().parent}")
    if isinstance(name, Path) or not _HUB_ID.fullmatch(name):
        raise TrtkitError(f"There is no folder {str(name)!r}. Give a model's folder, or a hub id such as owner/name.")
    return None


def weight_files(folder: Path) -> list[Path]:
    """The files that hold a Hugging Face model's weights; none if it has no weights. Others are never read."""
    entry = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if entry is None or entry.suffix != ".json":
        return [entry] if entry else []
    index = read_json(entry).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(x, str) and Path(x).name == x for x in index.values()):
        raise TrtkitError(f"{entry} must have a weight_map that names files in its own folder. Download it again.")
    return [folder / name for name in sorted(set(index.values()))]


def has_weights(folder: Path) -> bool:
    """A hub model's folder may have only some of its files so far."""
    files = weight_files(folder)
    return bool(files) and all(file.is_file() for file in files)


def _refuse_other_kinds(name: str, files: Collection[str]) -> None:
    is_whole = any(file in files for file in WEIGHT_FILES)
    if ADAPTER_CONFIG in files and not is_whole:
        raise TrtkitError(
            f"{name} is a PEFT adapter, not a whole model. Merge it into its base model: "
            f"trtkit convert BASE_MODEL --lora {name} -o DIR"
        )
    if any(file.endswith(".gguf") for file in files) and not is_whole:
        raise _gguf(name)
    if any(file.startswith("rank0.") for file in files) and not is_whole:
        raise TrtkitError(
            f"{name} holds TensorRT-LLM rank files, but is not a local folder with a {MANIFEST}. "
            "Start from the Hugging Face model."
        )
    gathered = "and copy the config and tokenizer there."
    if any(file == "zero_to_fp32.py" or file.startswith("global_step") for file in files) and not is_whole:
        raise TrtkitError(
            f"{name} is a DeepSpeed training state. Gather its weights first: python zero_to_fp32.py {name} DIR, "
            + gathered
        )
    if any(file.endswith(".distcp") or file.startswith("pytorch_model_fsdp") for file in files) and not is_whole:
        raise TrtkitError(
            f"{name} is an FSDP training state. Gather its weights first: accelerate merge-weights SHARDS_DIR DIR, "
            + gathered
        )
    if CONFIG not in files:
        raise TrtkitError(f"{name} has no {CONFIG}. Give a Hugging Face model, or a trtkit checkpoint or engine.")


def _gguf(name: str) -> TrtkitError:
    return TrtkitError(f"{name} is in GGUF, llama.cpp's format. Give the Hugging Face model that it was made from.")
