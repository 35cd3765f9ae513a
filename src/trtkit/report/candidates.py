"""From the models that a user names to the engines to measure, and the one source that they are held against."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtkit.build import native
from trtkit.cache import engine_for
from trtkit.convert.model import Model, open_model
from trtkit.errors import TrtkitError
from trtkit.model.families import describe
from trtkit.model.recipe import Recipe
from trtkit.model.weights import inventory
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import EngineFolder, choose_limits
from trtkit.storage.manifest import changed_files, read_manifest
from trtkit.storage.source import Source, chosen_recipe, locate


@dataclass(frozen=True)
class CandidateModel:
    """A model to measure, in one format."""

    name: str
    source: Source
    recipe: Recipe
    changed: tuple[str, ...] = ()  # the files of a checkpoint that are no longer as they were written

    def engine(self, reference: Model, scratch: Path, max_seq_len: int | None) -> EngineFolder:
        if self.source.kind == "engine":
            engine = EngineFolder(self.source.folder)
        elif self.changed:
            # Other commands refuse it, so its engine stays out of their cache.
            checkpoint = Checkpoint(self.source.folder, verify=False)
            limits = choose_limits(checkpoint.spec, max_seq_len=max_seq_len)
            native.write_engine(checkpoint, scratch, limits, [], self.source.folder)
            engine = EngineFolder(scratch)
        else:
            layers = self.recipe.layers if self.recipe.format else None
            folder = engine_for(
                self.source.pinned, quant=self.recipe.quant, layers=layers, backend="native", max_seq_len=max_seq_len
            )
            engine = EngineFolder(folder)
        expected, found = reference.weights, inventory(engine.spec)
        if odd := next((name for name in expected | found if expected.get(name) != found.get(name)), None):
            raise TrtkitError(
                f"{self.source.name} was not made from {reference.manifest.source}: they differ in the shape of {odd}. "
                "Give its own source as --reference."
            )
        return engine


def candidate_models(sources: Sequence[Source], quants: Sequence[str], layers: str | None) -> list[CandidateModel]:
    """A Hugging Face model is measured in each of `quants`, and a checkpoint or engine as it is."""
    found = []
    for source in sources:
        label = Path(source.name).name
        if sum(Path(other.name).name == label for other in sources) > 1:
            label = source.name
        if source.kind != "huggingface":
            changed = changed_files(source.folder, read_manifest(source.folder)) if source.kind == "checkpoint" else ()
            found.append(CandidateModel(label, source, chosen_recipe(source, None, None), tuple(changed)))
            continue
        for quant in dict.fromkeys(quants):
            recipe = chosen_recipe(source, quant, None if quant == "none" else layers)
            what = quant if recipe.format else "unquantized"
            found.append(CandidateModel(what if len(sources) == 1 else f"{label} {what}", source, recipe))
    return found


def open_reference(sources: Sequence[Source], named: Source | None) -> Model:
    """The model that `sources` were made from, with the adapters that were merged into them."""
    origins = {_origin(source) for source in sources}
    if len({lora for _, lora in origins} if named else origins) > 1 and not (named and named.kind == "checkpoint"):
        listed = " and ".join(sorted(" with ".join([model, *adapters]) for model, adapters in origins))
        raise TrtkitError(f"These come from different sources: {listed}. Report on each alone, or give --reference.")
    model, adapters = origins.pop()
    try:
        source = named or locate(model)
        opened = open_model(source, adapters if source.kind == "huggingface" else None)
    except TrtkitError as error:
        if named or sources[0].kind == "huggingface":
            raise
        raise TrtkitError(
            f"Cannot open the source of {sources[0].name}. {error} If it has moved, name it with --reference."
        ) from error
    if opened.manifest.recipe.format:
        raise TrtkitError(f"The reference {source.name} is quantized. Give a Hugging Face model or a float checkpoint.")
    for made in sources:
        if made.kind != "huggingface" and not named and (changed := _changed_origin(made, opened)):
            raise TrtkitError(
                f"The source of {made.name} has changed since that was made: {changed}. Make it again, or give "
                "--reference a copy of the source as it was. To compare with the source as it is now, add "
                f"--reference {shlex.quote(source.name)}"
            )
    return opened


def _changed_origin(made: Source, source: Model) -> str | None:
    """What is no longer as it was. A report on it would blame the checkpoint for the difference."""
    manifest = read_manifest(made.folder)
    then, now = (describe(x.source_config, x.source).spec for x in (manifest, source.manifest))
    if setting := next((name for name, value in vars(now).items() if vars(then)[name] != value), None):
        return f"the config of {manifest.source} gives another {setting}"
    checksums = source.source_checksums() if manifest.source_checksums else {}
    name = next((name for name, known in manifest.source_checksums.items() if checksums.get(name) != known), None)
    return name and f"the weights of {name} are not the same"


def _origin(source: Source) -> tuple[str, tuple[str, ...]]:
    if source.kind == "huggingface":
        return source.pinned, ()
    manifest = read_manifest(source.folder)
    return replace(source, name=manifest.source, revision=manifest.revision).pinned, tuple(manifest.adapters)
