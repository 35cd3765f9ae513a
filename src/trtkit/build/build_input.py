"""What an engine would be built from, as far as a config or a manifest tells."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from trtkit.errors import TrtkitError
from trtkit.model.families import Description, describe
from trtkit.model.families.family import Family
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.storage.files import read_json
from trtkit.storage.manifest import Manifest, read_manifest
from trtkit.storage.placement import stored_layout
from trtkit.storage.source import CONFIG, Source


@dataclass(frozen=True)
class BuildInput:
    description: Description
    dtype: str
    recipe: Recipe
    layout: Layout

    @property
    def spec(self) -> ModelSpec:
        return self.description.spec

    @property
    def family(self) -> Family:
        return self.description.family

    @classmethod
    def of(cls, source: Source, recipe: Recipe | None = None) -> BuildInput:
        """With `recipe`, as the model will be once it is quantized."""
        if source.kind == "engine":
            raise TrtkitError(
                f"{source.name} is an engine already. Give the checkpoint or model that it was built from."
            )
        if source.kind == "huggingface":
            described = describe(read_json(source.folder / CONFIG), source.name)
            subject = cls(described, "auto", Recipe(), described.family.trtllm.layout)
        else:
            subject = cls.stored_in(source.folder, read_manifest(source.folder))
        return replace(subject, recipe=recipe or subject.recipe)

    @classmethod
    def stored_in(cls, folder: Path, manifest: Manifest) -> BuildInput:
        """Of a checkpoint, or of an engine or export for TensorRT-LLM."""
        described = describe(manifest.source_config, manifest.source)._replace(spec=manifest.spec)
        return cls(described, manifest.dtype, manifest.recipe, stored_layout(manifest.details, folder))
