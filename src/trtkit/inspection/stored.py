"""What an inspection says about a checkpoint or an engine, and the formats that it sizes any model in."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from trtkit.build.recipes import stored_recipe
from trtkit.convert.importers import read_quantization
from trtkit.errors import TrtkitError, Unsupported
from trtkit.model.formats import NVFP4, quantized_formats
from trtkit.model.kv_format import KvFormat
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo
from trtkit.storage.files import read_json
from trtkit.storage.manifest import Manifest, read_manifest
from trtkit.storage.source import CONFIG, Source, has_weights

# INT8 and FP8 take the same room.
_PLANNED = {
    "16-bit": Recipe(),
    **{f"8-bit {layers}": Recipe("int8", layers) for layers in ("ffn", "all")},
    **{f"{quant} {layers}": Recipe(quant, layers) for quant in ("int4", NVFP4.name) for layers in ("ffn", "all")},
}


@dataclass(frozen=True)
class Stored:
    """What only a checkpoint or an engine has."""

    source: str
    revision: str | None
    lora: str | None
    dtype: str
    recipe: Recipe
    file_bytes: int
    layout: dict[str, int] | None  # a checkpoint's tp, pp and ep
    backend: str | None
    target: dict[str, object] | None  # the GPU and libraries that an engine is tied to
    limits: dict[str, int] | None
    fusions: list[str] | None

    @classmethod
    def of(cls, manifest: Manifest) -> Stored:
        details = manifest.details
        layout = details.get("layout")
        return cls(
            source=manifest.source,
            revision=manifest.revision,
            lora=manifest.lora,
            dtype=manifest.dtype,
            recipe=manifest.recipe,
            file_bytes=sum(file["size"] for file in manifest.files.values()),
            layout={size: layout[size] for size in ("tp", "pp", "ep")} if layout else None,
            backend=details.get("backend"),
            target=details.get("target") or None,
            limits=details.get("limits"),
            fusions=details.get("fusions"),
        )


class Holding:
    """How a model's files hold its weights, as far as they are here to tell."""

    def __init__(self, source: Source, kv_format: KvFormat) -> None:
        self.stored: Stored | None = None
        self.quantized_by: str | None = None  # another tool, with its name for the format
        self.unreadable: Unsupported | None = None
        self.dtype, recipe = "auto", None
        if source.kind != "huggingface":
            self.stored = Stored.of(read_manifest(source.folder))
            self.dtype, recipe = self.stored.dtype, self.stored.recipe
        else:
            try:
                quantization = read_quantization(read_json(source.folder / CONFIG), source.folder, source.name)
            except TrtkitError as error:
                self.unreadable = Unsupported(f"trtkit cannot read its quantized weights: {str(error).rstrip('.')}")
            else:
                recipe = stored_recipe(source) if quantization and has_weights(source.folder) else None
                if quantization and (recipe or not quantization.may_be_stale):
                    self.quantized_by = str(quantization)
        self._is_known = recipe is not None
        recipe = recipe or Recipe()
        self.recipe = replace(recipe, kv_cache=kv_format) if kv_format.quantized else recipe

    def formats(self, weights: Collection[WeightInfo], layout: Layout, own: Recipe) -> dict[str, tuple[str, Recipe]]:
        """By its label, the dtype and recipe of each form that the model has or could be given.

        `own` is `self.recipe`, by the names of `weights`.
        """
        formats = {"as stored": (self.dtype.replace("auto", "float16"), own)} if self._is_known else {}
        for label, recipe in () if self.recipe.format else _PLANNED.items():
            try:
                formats[label] = "float16", replace(recipe, kv_cache=self.recipe.kv_cache).fitted(weights, layout)
            except TrtkitError:  # no matrix consists of whole groups
                continue
        return formats

    @property
    def quants(self) -> list[str]:
        """The values of --quant that are worth judging."""
        return [self.recipe.quant, *(() if self.recipe.format or self.quantized_by else quantized_formats())]
