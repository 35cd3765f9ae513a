"""A checkpoint in either layout, as the weights of trtkit's own decoder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from trtkit.convert.fallback import family_of
from trtkit.convert.huggingface import HuggingFaceModel
from trtkit.convert.values import cast, row_amax
from trtkit.errors import TrtkitError, Unsupported
from trtkit.model.formats import FLOAT_FORMATS, FP32, INT8, WeightFormat, to_float32
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.tree_spec import TreeSpec
from trtkit.model.weights import Weight, WeightInfo, inventory
from trtkit.storage.checkpoint import Checkpoint, DecoderWeights
from trtkit.storage.manifest import check_contents, read_manifest
from trtkit.storage.source import Source, has_weights

_LARGE_ROLES = ("embedding", "mla", "attention", "ffn", "head")


def open_for_decoder(folder: str | Path, *, verify: bool = True) -> DecoderWeights:
    """`verify` reads every file once, and refuses one that has changed."""
    is_tree = isinstance(read_manifest(Path(folder), "checkpoint").spec, TreeSpec)
    return (HfLayoutCheckpoint if is_tree else Checkpoint)(folder, verify=verify)


def unreadable_by_family(source: Source) -> Unsupported | None:
    """The module tree takes whatever files transformers does, and a family only the spellings that it lists."""
    described = family_of(source)
    if described and described.family.keeps_hf_layout and source.kind != "engine" and has_weights(source.folder):
        try:
            HuggingFaceModel(source)
        except TrtkitError as error:
            return Unsupported(str(error).rstrip("."))
    return None


def decoder_recipe(source: Source, recipe: Recipe) -> Recipe:
    """The `recipe` that a model in the Hugging Face layout has, with its parts named as the decoder's are."""
    if recipe.format is None or unreadable_by_family(source):
        return recipe
    if source.kind == "checkpoint":
        found = HfLayoutCheckpoint(source.folder, verify=False).manifest.recipe
    else:
        found = HuggingFaceModel(source).recipe if source.kind == "huggingface" else recipe
    return replace(found, kv_cache=recipe.kv_cache)


def rounds_head(recipe: Recipe) -> bool:
    """Whether an engine has the head in INT8, which the Hugging Face layout holds only as floats.

    Not where tuning has measured the model with a float head, or where another tool has chosen to keep it.
    """
    is_plain = recipe.format is not None and not (recipe.tuned or recipe.imported_format)
    return recipe.completed or (is_plain and recipe.layers == "all")


class HfLayoutCheckpoint(DecoderWeights):
    """Read through the model's family, which takes no torch. Every code is kept, and towers are left behind.

    `manifest` is the stored one in the decoder's terms: with the family's spec, and a recipe that names its parts.
    """

    def __init__(self, folder: str | Path, *, verify: bool = True) -> None:
        self.folder, self.layout = Path(folder), Layout()
        stored = read_manifest(self.folder, "checkpoint")
        if verify:
            check_contents(self.folder, stored)
        self._model = model = HuggingFaceModel(Source("checkpoint", self.folder, str(self.folder)))
        self.inventory = inventory(model.spec)
        formats = {weight: self._format_of(weight, stored.dtype) for weight in self.inventory.values()}
        if rounds_head(stored.recipe):
            formats[self.inventory["head"]] = INT8
        recipe = replace(stored.recipe, kept=(), exceptions={}).with_formats(formats)
        self.formats = {weight.name: own for weight, own in formats.items()}
        self.spec = replace(model.spec, tied_head=recipe.keeps_tied_head(model.spec))
        self.manifest = replace(stored, spec=self.spec, recipe=recipe)
        self.input_scales = {
            name: scale
            for name, own in self.formats.items()
            if own.quantizes_activations and (scale := model.block(name, range(1)).input_scale)
        }

    def block(self, name: str, rows: range | None = None, matrix: int = 0) -> Weight:
        height, planned = self.inventory[name].stack_shape[1], self.formats[name]
        rows = range(height) if rows is None else range(rows.start, min(rows.stop, height))
        read = self._model.block(name, rows, matrix)
        if read.format.quantized:
            return read.select()
        return _rounded_to_int8(read) if planned == INT8 else Weight(cast(read.values, planned.dtype), planned)

    def _format_of(self, weight: WeightInfo, dtype: str) -> WeightFormat:
        """A small weight stays float32 where the files have it so, or where the family has computed it."""
        if coded := self._model.recipe.quantized_format_of(weight):
            return coded
        is_exact = weight.role not in _LARGE_ROLES and self._model.block(weight.name, range(1)).format == FP32
        return FP32 if weight.in_float32 or is_exact else FLOAT_FORMATS[dtype]


def _rounded_to_int8(floats: Weight) -> Weight:
    amax = to_float32(row_amax(floats.values)).reshape(-1)
    scales = np.where(amax > 0, amax / np.float32(127), np.float32(1))
    return Weight(np.rint(to_float32(floats.values) / scales[:, None]).astype(np.int8), INT8, scales)
