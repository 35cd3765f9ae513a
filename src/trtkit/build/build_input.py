"""What an engine would be built from, as far as a config or a manifest tells."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path

from trtkit.errors import TrtkitError
from trtkit.model.families import Description, describe
from trtkit.model.families.family import Family
from trtkit.model.formats import FLOAT_FORMATS, WeightFormat
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.storage.files import read_json
from trtkit.storage.manifest import Manifest, read_manifest
from trtkit.storage.placement import stored_layout
from trtkit.storage.source import CONFIG, Source


@dataclass(frozen=True)
class BuildInput:
    description: Description
    dtype: str  # "auto" for a Hugging Face model, which becomes one of the 16-bit types
    recipe: Recipe
    layout: Layout

    @property
    def spec(self) -> ModelSpec:
        return self.description.spec

    @property
    def family(self) -> Family:
        return self.description.family

    @property
    def estimated_dtype(self) -> str:
        """Right in its size, if not in its kind."""
        return "float16" if self.dtype == "auto" else self.dtype

    @property
    def weight_formats(self) -> list[WeightFormat]:
        """Those that a backend's GEMMs must take."""
        quantized = filter(None, map(self.recipe.quantized_format_of, inventory(self.spec).values()))
        return [FLOAT_FORMATS[self.estimated_dtype], *dict.fromkeys(quantized)]

    def unlisted_format(self, allowed: Container[WeightFormat]) -> str | None:
        """The first that is not allowed, in words."""
        return next((f"{held} weights" for held in self.weight_formats if held not in allowed), None)

    @classmethod
    def of(cls, source: Source) -> BuildInput:
        if source.kind == "engine":
            raise TrtkitError(
                f"{source.name} is an engine already. Give the checkpoint or model that it was built from."
            )
        if source.kind == "huggingface":
            described = describe(read_json(source.folder / CONFIG), source.name)
            return cls(described, "auto", Recipe(), described.family.trtllm.layout)
        return cls.stored_in(source.folder, read_manifest(source.folder))

    @classmethod
    def stored_in(cls, folder: Path, manifest: Manifest) -> BuildInput:
        """Of a checkpoint, or of an engine or export for TensorRT-LLM."""
        described = describe(manifest.source_config, manifest.source)._replace(spec=manifest.spec)
        return cls(described, manifest.dtype, manifest.recipe, stored_layout(manifest.details, folder))
