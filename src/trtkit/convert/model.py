"""What a checkpoint is written from: a Hugging Face model, or another checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from trtkit.convert.fallback import falling_back, find_family, is_read_as_tree, stored_family
from trtkit.convert.huggingface import HuggingFaceModel
from trtkit.convert.lora import Adapter
from trtkit.convert.narrowing import narrow_dtype
from trtkit.errors import TrtkitError
from trtkit.model.families import Description, describe
from trtkit.model.families.config import NoFamilyError
from trtkit.model.formats import FLOAT_FORMATS
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.tree_spec import AnySpec, TreeSpec, check_split
from trtkit.model.weights import Weight, WeightInfo, inventory
from trtkit.progress import note
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.checksums import binary_checksum, json_checksum, text_checksum
from trtkit.storage.files import read_json
from trtkit.storage.manifest import Manifest, check_contents, read_manifest
from trtkit.storage.placement import stored_layout
from trtkit.storage.source import ADAPTER_CONFIG, CONFIG, Source
from trtkit.storage.stored_files import is_binary

if TYPE_CHECKING:
    from trtkit.convert.module_tree.model import TreeModel, TreeWeights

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
    tree: TreeModel | None = None  # where it was opened through transformers' module tree, and not by a family

    @cached_property
    def weights(self) -> dict[str, WeightInfo]:
        return dict(self.tree.infos) if self.tree else inventory(self.manifest.family_spec)

    def tree_weights(self) -> TreeWeights:
        """What `block` gives, dequantized, as the parameters of transformers' model."""
        assert self.tree
        return self.tree.reading(self.block)

    @property
    def description(self) -> Description:
        spec = self.manifest.family_spec
        return describe(self.manifest.source_config, self.manifest.source)._replace(spec=spec)

    def dequantized(self) -> Model:
        """With the values that its codes stand for, as if it had come in floating point."""

        def block(name: str, rows: range, matrix: int) -> Weight:
            read = self.block(name, rows, matrix)
            return Weight.floats(read.dequantized()) if read.format.quantized else read

        return replace(self, manifest=replace(self.manifest, recipe=Recipe()), block=block)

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
            is_open = self.is_float32 and not self.tree
            dtype = narrow_dtype(self.description, self.block) if is_open else self.manifest.dtype
        manifest = replace(self.manifest, dtype=dtype, source_checksums=checksums)
        return replace(self, manifest=manifest, is_float32=False)

    def split(self, tp: int | None, pp: int | None, ep: int | None) -> Layout:
        """Its own layout if no size is given. Otherwise the sizes left out are 1, and tp is at least ep."""
        if (tp, pp, ep) == (None, None, None):
            return self.layout
        ep = 1 if ep is None else ep
        layout = replace(self.layout, tp=ep if tp is None else tp, pp=1 if pp is None else pp, ep=ep)
        if isinstance(self.manifest.spec, TreeSpec):
            if described := stored_family(self.manifest):
                layout.check(described.spec)
            check_split(layout, self.manifest.spec, self.weights.values())
            return layout
        layout.check(self.manifest.spec)
        family = self.description.family
        if layout.pp > 1 and not family.trtllm.pipelines:
            raise TrtkitError(
                f"TensorRT-LLM cannot run a {family.model_type} model in pipeline stages. Use tp instead."
            )
        return layout


def open_model(source: Source, lora: Adapters = None, *, verify: bool = True) -> Model:
    """By its family where that has a checkpoint layout, and otherwise through its module tree.

    Without `verify`, a checkpoint opens although its files have changed.
    """
    if source.kind == "engine":
        raise TrtkitError(f"{source.name} is an engine, the last stage. Give a Hugging Face model or a checkpoint.")
    if source.kind == "checkpoint":
        if lora:
            raise TrtkitError(f"{source.name} is a checkpoint. An adapter merges into the Hugging Face model only.")
        if isinstance(read_manifest(source.folder).spec, TreeSpec):
            return open_tree(source, verify=verify)
        checkpoint = Checkpoint(source.folder, verify=verify)
        return Model(checkpoint.manifest, checkpoint.layout, (source.folder,), checkpoint.block, _own_name)
    if is_read_as_tree(find_family(read_json(source.folder / CONFIG), source.name)):
        return open_tree(source, lora)
    adapters = _SourceAdapters(source, lora)
    model = HuggingFaceModel(source, adapters.all)
    # As in TensorRT-LLM, whose kernels and ours are made for 16 bits.
    dtype = "float16" if model.dtype == "float32" else model.dtype
    manifest = adapters.manifest(model.spec, dtype, model.recipe, model.config)
    layout, files = model.family.trtllm.layout, adapters.source_files(model.files)
    return Model(manifest, layout, adapters.folders, model.block, model.origin, files, model.dtype == "float32")


def open_tree(source: Source, lora: Adapters = None, *, verify: bool = True) -> Model:
    """Opens any folder in the Hugging Face layout through its module tree, whether or not it has a family."""
    from trtkit.convert.module_tree.model import TreeModel

    if source.kind != "huggingface":
        manifest = read_manifest(source.folder)
        if verify:
            check_contents(source.folder, manifest)
        tree = TreeModel(source.folder, source.name, manifest=manifest)
        layout = stored_layout(manifest.details, source.folder) if "layout" in manifest.details else Layout()
        return Model(manifest, layout, (source.folder,), tree.block, _own_name, tree=tree)

    adapters = _SourceAdapters(source, lora)
    found = find_family(read_json(source.folder / CONFIG), source.name)
    refusal = found if isinstance(found, NoFamilyError) else None
    with falling_back(refusal):
        tree = TreeModel(source.folder, source.name, adapters=adapters.all)
    if refusal and refusal.setting:
        note(f"{source.name} is taken as a model without a family, since {refusal.cause}.")
    recipe = Recipe.imported({weight: tree.formats[name] for name, weight in tree.infos.items()})
    spec = tree.spec(refusal.cause if refusal else "")
    # Nothing shows whether float16 would hold its activations, and bfloat16 has the range of float32.
    is_float32 = tree.dtype == "float32"
    manifest = adapters.manifest(spec, "bfloat16" if is_float32 else tree.dtype, recipe, tree.config)
    files = adapters.source_files(tree.files)
    return Model(manifest, Layout(), adapters.folders, tree.block, _own_name, files, is_float32, tree)


class _SourceAdapters:
    """A Hugging Face model, with the adapters to merge into it."""

    def __init__(self, source: Source, lora: Adapters) -> None:
        names = [] if lora is None else [lora] if isinstance(lora, str | Path) else list(lora)
        self._source = source
        # An adapter in the model's own folder is part of the model, as it is to transformers.
        self._own = [Adapter(source.folder)] if (source.folder / ADAPTER_CONFIG).is_file() else []
        self._added = list({x.folder: x for x in map(Adapter, names) if x.folder != source.folder}.values())
        self.all = self._own + self._added
        self.folders = (source.folder, *(adapter.folder for adapter in self._added))
        if self._own:
            note(f"Merging the adapter in {source.name} into the weights beside it, as transformers does.")

    def manifest(self, spec: AnySpec, dtype: str, recipe: Recipe, config: Mapping[str, object]) -> Manifest:
        source, names = self._source, [adapter.name for adapter in self._added]
        return Manifest(
            "checkpoint", source.name, source.revision, spec, dtype, recipe, adapters=names, source_config=dict(config)
        )

    def source_files(self, weight_files: list[Path]) -> dict[str, list[Path]]:
        own = weight_files + [file for adapter in self._own for file in adapter.files]
        files = {} if self._source.revision else {self._source.name: own}
        return files | {adapter.name: adapter.files for adapter in self._added}


def _own_name(name: str, row: int, matrix: int) -> str:
    return name


def check_dtype(dtype: str) -> None:
    if dtype != "auto" and dtype not in FLOAT_FORMATS:
        raise TrtkitError(f"Unknown dtype {dtype!r}. Choose auto, {', '.join(FLOAT_FORMATS)}.")
