"""What an engine would be built from, as far as a config or a manifest tells."""

from __future__ import annotations

from dataclasses import dataclass, replace

from trtkit.errors import TrtkitError
from trtkit.model.families import Description, describe
from trtkit.model.families.family import Family
from trtkit.model.files import read_json
from trtkit.model.layout import Layout
from trtkit.model.manifest import read_manifest
from trtkit.model.recipe import Recipe
from trtkit.model.source import CONFIG, Source
from trtkit.model.spec import ModelSpec


@dataclass(frozen=True)
class Subject:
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
    def of(cls, source: Source, recipe: Recipe | None = None) -> Subject:
        """With `recipe`, as the model will be once it is quantized."""
        if source.kind == "engine":
            raise TrtkitError(
                f"{source.name} is an engine already. Give the checkpoint or model that it was built from."
            )
        if source.kind == "huggingface":
            described = describe(read_json(source.folder / CONFIG), source.name)
            subject = cls(described, "auto", Recipe(), described.family.trtllm.layout)
        else:
            manifest = read_manifest(source.folder)
            described = describe(manifest.source_config, manifest.source)._replace(spec=manifest.spec)
            subject = cls(described, manifest.dtype, manifest.recipe, Layout.stored_in(manifest.details, source.folder))
        return replace(subject, recipe=recipe or subject.recipe)
