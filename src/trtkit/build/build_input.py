"""What an engine would be built from, as far as a config or a manifest tells."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

from trtkit.convert.fallback import TreeDescription, describe_source, describe_stored
from trtkit.errors import TrtkitError
from trtkit.model.families import Description
from trtkit.model.families.family import Family
from trtkit.model.formats import FLOAT_FORMATS, WeightFormat
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.tree_spec import AnySpec, needs_family
from trtkit.model.weights import WeightInfo, inventory
from trtkit.storage.manifest import Manifest, read_manifest
from trtkit.storage.placement import stored_layout
from trtkit.storage.source import Source


@dataclass(frozen=True)
class BuildInput:
    """`description`, `spec` and `family` are for a model with a family, and `tree` for one in the Hugging Face layout.

    A model may have both. `weights` and `recipe` then go by the tree's names.
    """

    model: Description | TreeDescription
    dtype: str  # "auto" for a Hugging Face model, which becomes one of the 16-bit types
    recipe: Recipe
    layout: Layout
    is_quantized: bool = False  # already, so that its recipe has been fitted to it

    def __post_init__(self) -> None:
        if not self.is_quantized and any(own.group_size for own in self.recipe.formats):
            object.__setattr__(self, "recipe", self.recipe.fitted(self.weights.values(), self.layout))

    @property
    def tree(self) -> TreeDescription | None:
        return self.model if isinstance(self.model, TreeDescription) else None

    @property
    def description(self) -> Description:
        if not isinstance(self.model, TreeDescription):
            return self.model
        if self.model.by_family is None:
            raise needs_family("this one", self.model.spec)
        return self.model.by_family

    @property
    def has_family(self) -> bool:
        return self.tree is None or self.tree.by_family is not None

    @property
    def any_spec(self) -> AnySpec:
        return self.model.spec

    @property
    def spec(self) -> ModelSpec:
        return self.description.spec

    @property
    def family(self) -> Family:
        return self.description.family

    @property
    def weights(self) -> Mapping[str, WeightInfo]:
        return self.tree.weights if self.tree else inventory(self.spec)

    @property
    def estimated_dtype(self) -> str:
        """Right in its size, if not in its kind."""
        return "float16" if self.dtype == "auto" else self.dtype

    @property
    def weight_formats(self) -> list[WeightFormat]:
        """Those that a backend's GEMMs must take."""
        floats = FLOAT_FORMATS[self.estimated_dtype]
        if self.tree:  # whose weights take seconds to list
            return [floats, *self.recipe.formats]
        return [floats, *dict.fromkeys(filter(None, map(self.recipe.quantized_format_of, self.weights.values())))]

    def unlisted_format(self, allowed: Container[WeightFormat]) -> str | None:
        """The first that is not allowed, in words."""
        return next((f"{held} weights" for held in self.weight_formats if held not in allowed), None)

    @classmethod
    def of(cls, source: Source) -> BuildInput:
        if source.kind == "engine":
            raise TrtkitError(
                f"{source.name} is an engine already. Give the checkpoint or model that it was built from."
            )
        if source.kind != "huggingface":
            return cls.stored_in(source.folder, read_manifest(source.folder))
        model = describe_source(source)
        return cls(model, "auto", Recipe(), model.family.trtllm.layout if isinstance(model, Description) else Layout())

    @classmethod
    def stored_in(cls, folder: Path, manifest: Manifest) -> BuildInput:
        """Of a checkpoint, or of an engine or export for TensorRT-LLM."""
        layout = stored_layout(manifest.details, folder)
        is_quantized = manifest.recipe.format is not None
        return cls(describe_stored(folder, manifest), manifest.dtype, manifest.recipe, layout, is_quantized)
