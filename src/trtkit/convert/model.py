"""What a checkpoint is written from: a Hugging Face model, or another checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from trtkit.convert.huggingface import HuggingFaceModel
from trtkit.convert.lora import Adapter
from trtkit.convert.narrowing import narrow_dtype
from trtkit.errors import TrtkitError
from trtkit.model.families import Description, describe
from trtkit.model.formats import FLOAT_FORMATS
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, WeightInfo, inventory
from trtkit.progress import note
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.checksums import binary_checksum, json_checksum, text_checksum
from trtkit.storage.manifest import Manifest
from trtkit.storage.source import ADAPTER_CONFIG, Source
from trtkit.storage.stored_files import is_binary

Adapters = str | Path | Sequence[str | Path] | None


@dataclass(frozen=True)
class Model:
    """Algorithms that work on weights need only `weights` and `block`."""

    manifest: Manifest  # of a checkpoint that would hold the model as it is
    layout: Layout
    folders: tuple[Path, ...]  # the model's, then its adapters'
    block: Callable[[str, range, int], Weight]  # rows of one matrix of a weight
    origin: Callable[[str, int, int], str]  # what the user's files call the tensor that holds one such row
    # By the name of the model or adapter, the files that are read and that no commit pins.
    source_files: Mapping[str, Sequence[Path]] = field(default_factory=dict)
    is_float32: bool = False  # the manifest's dtype is then only the usual choice, until `for_writing`

    @cached_property
    def weights(self) -> dict[str, WeightInfo]:
        return inventory(self.manifest.spec)

    @property
    def description(self) -> Description:
        described = describe(self.manifest.source_config, self.manifest.source)
        return described._replace(spec=self.manifest.spec)

    def source_checksums(self) -> dict[str, str]:
        """It reads every byte."""
        return {
            name: json_checksum([(binary_checksum if is_binary(file) else text_checksum)(file) for file in files])
            for name, files in self.source_files.items()
        }

    def for_writing(self, dtype: str) -> Model:
        """With the parts of its manifest that take a pass over the weights, and so wait for every quicker check."""
        checksums = self.manifest.source_checksums or self.source_checksums()
        if dtype == "auto":
            dtype = narrow_dtype(self.description, self.block) if self.is_float32 else self.manifest.dtype
        manifest = replace(self.manifest, dtype=dtype, source_checksums=checksums)
        return replace(self, manifest=manifest, is_float32=False)

    def split(self, tp: int | None, pp: int | None, ep: int | None) -> Layout:
        """Its own layout if no size is given. Otherwise the sizes left out are 1, and tp is at least ep."""
        if (tp, pp, ep) == (None, None, None):
            return self.layout
        ep = 1 if ep is None else ep
        layout = replace(self.layout, tp=ep if tp is None else tp, pp=1 if pp is None else pp, ep=ep)
        layout.check(self.manifest.spec)
        family = self.description.family
        if layout.pp > 1 and not family.trtllm.pipelines:
            raise TrtkitError(
                f"TensorRT-LLM cannot run a {family.model_type} model in pipeline stages. Use tp instead."
            )
        return layout


def open_model(source: Source, lora: Adapters = None) -> Model:
    names = [] if lora is None else [lora] if isinstance(lora, str | Path) else list(lora)
    if source.kind == "engine":
        raise TrtkitError(f"{source.name} is an engine, the last stage. Give a Hugging Face model or a checkpoint.")
    if source.kind == "checkpoint":
        if names:
            raise TrtkitError(f"{source.name} is a checkpoint. An adapter merges into the Hugging Face model only.")
        checkpoint = Checkpoint(source.folder)
        return Model(checkpoint.manifest, checkpoint.layout, (source.folder,), checkpoint.block, lambda name, *_: name)

    # An adapter in the model's own folder is part of the model, as it is to transformers.
    own = [Adapter(source.folder)] if (source.folder / ADAPTER_CONFIG).is_file() else []
    added = list(
        {adapter.folder: adapter for adapter in map(Adapter, names) if adapter.folder != source.folder}.values()
    )
    model = HuggingFaceModel(source, own + added)
    if own:
        note(f"Merging the adapter in {source.name} into the weights beside it, as transformers does.")
    # As in TensorRT-LLM, whose kernels and ours are made for 16 bits.
    dtype = "float16" if model.dtype == "float32" else model.dtype
    manifest = Manifest(
        "checkpoint",
        source.name,
        source.revision,
        model.spec,
        dtype,
        Recipe(),
        adapters=[adapter.name for adapter in added],
        source_config=model.config,
    )
    folders = (source.folder, *(adapter.folder for adapter in added))
    files = {} if source.revision else {source.name: model.files + [file for adapter in own for file in adapter.files]}
    files |= {adapter.name: adapter.files for adapter in added}
    layout = model.family.trtllm.layout
    return Model(manifest, layout, folders, model.block, model.origin, files, model.dtype == "float32")


def check_dtype(dtype: str) -> None:
    if dtype != "auto" and dtype not in FLOAT_FORMATS:
        raise TrtkitError(f"Unknown dtype {dtype!r}. Choose auto, {', '.join(FLOAT_FORMATS)}.")
