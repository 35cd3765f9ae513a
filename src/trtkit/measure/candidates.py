"""From the models that a user names to the engines to measure, and the one source that they are held against."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtkit.build import native
from trtkit.cache import engine_for
from trtkit.convert.model import Model, open_model
from trtkit.errors import TrtkitError
from trtkit.model.checkpoint import Checkpoint
from trtkit.model.engine import EngineFolder, choose_limits
from trtkit.model.manifest import changed_files, read_manifest
from trtkit.model.recipe import Recipe
from trtkit.model.source import Source, chosen_recipe, locate
from trtkit.model.weights import inventory


@dataclass(frozen=True)
class Entrant:
    name: str
    source: Source
    recipe: Recipe
    changed: tuple[str, ...] = ()  # the files of a checkpoint that are no longer as they were written

    def engine(self, reference: Model, scratch: Path) -> EngineFolder:
        if self.source.kind == "engine":
            engine = EngineFolder(self.source.folder)
        elif self.changed:
            # Other commands refuse it, so its engine stays out of their cache.
            checkpoint = Checkpoint(self.source.folder, verify=False)
            native.write_engine(checkpoint, scratch, choose_limits(checkpoint.spec), [], self.source.folder)
            engine = EngineFolder(scratch)
        else:
            layers = None if self.recipe.quant == "none" else self.recipe.layers
            folder = engine_for(self.source.pinned, quant=self.recipe.quant, layers=layers, backend="native")
            engine = EngineFolder(folder)
        expected, found = inventory(reference.manifest.spec), inventory(engine.spec)
        if odd := next((name for name in expected | found if expected.get(name) != found.get(name)), None):
            raise TrtkitError(
                f"{self.source.name} was not made from {reference.manifest.source}: they differ in the shape of {odd}. "
                "Give its own source as --reference."
            )
        return engine


def entrants(sources: Sequence[Source], quants: Sequence[str], layers: str | None) -> list[Entrant]:
    """A Hugging Face model enters once in each of `quants`, and a checkpoint or engine as it is."""
    found = []
    for source in sources:
        label = Path(source.name).name
        if sum(Path(other.name).name == label for other in sources) > 1:
            label = source.name
        if source.kind != "huggingface":
            changed = changed_files(source.folder, read_manifest(source.folder)) if source.kind == "checkpoint" else ()
            found.append(Entrant(label, source, chosen_recipe(source, None, None), tuple(changed)))
            continue
        for quant in dict.fromkeys(quants):
            recipe = chosen_recipe(source, quant, None if quant == "none" else layers)
            what = "unquantized" if quant == "none" else quant
            found.append(Entrant(what if len(sources) == 1 else f"{label} {what}", source, recipe))
    return found


def open_reference(sources: Sequence[Source], named: Source | None) -> Model:
    """The model that `sources` were made from, with the adapter that was merged into them."""
    origins = {_origin(source) for source in sources}
    if len({lora for _, lora in origins} if named else origins) > 1 and not (named and named.kind == "checkpoint"):
        listed = " and ".join(sorted(f"{model} with {lora}" if lora else model for model, lora in origins))
        raise TrtkitError(f"These come from different sources: {listed}. Report on each alone, or give --reference.")
    model, lora = origins.pop()
    try:
        source = named or locate(model)
        opened = open_model(source, lora if source.kind == "huggingface" else None)
    except TrtkitError as error:
        if named or sources[0].kind == "huggingface":
            raise
        raise TrtkitError(
            f"Cannot open the source of {sources[0].name}. {error} If it has moved, name it with --reference."
        ) from error
    if opened.manifest.recipe.quant != "none":
        raise TrtkitError(f"The reference {source.name} is quantized. Give a Hugging Face model or a float checkpoint.")
    return opened


def _origin(source: Source) -> tuple[str, str | None]:
    if source.kind == "huggingface":
        return source.pinned, None
    manifest = read_manifest(source.folder)
    return replace(source, name=manifest.source, revision=manifest.revision).pinned, manifest.lora
