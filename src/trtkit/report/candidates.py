"""From the models that a user names to those to measure, and the one source that they are held against."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trtkit.build import native
from trtkit.build.choice import runs_natively
from trtkit.build.recipes import chosen_recipe, stored_recipe
from trtkit.cache import engine_for
from trtkit.convert.decoder_weights import open_for_decoder
from trtkit.convert.fallback import stored_family
from trtkit.convert.model import Model, open_model, open_tree
from trtkit.errors import TrtkitError
from trtkit.model.families import describe
from trtkit.model.kv_format import KvFormat
from trtkit.model.recipe import REPORT_QUANTS, Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.quantize import quantize
from trtkit.report.findings import BY_LAYER
from trtkit.report.settings import differences
from trtkit.storage.engine_folder import EngineFolder, choose_limits
from trtkit.storage.manifest import changed_files, read_manifest
from trtkit.storage.source import Source, locate


@dataclass(frozen=True)
class CandidateModel:
    """A model to measure, in one format."""

    name: str
    source: Source
    recipe: Recipe
    changed: tuple[str, ...] = ()  # the files of a checkpoint that are no longer as they were written
    is_to_be_made: bool = False  # `source` does not have `recipe` yet

    def prepared(self, source: Model, scratch: Path, max_seq_len: int | None, kv_cache: str) -> EngineFolder | Model:
        """Its engine or, where trtkit's kernels cannot run it, the model in the files that a user would get."""
        made: EngineFolder | Model
        if self.source.kind != "engine":
            is_native = runs_natively(self.source, self.recipe)
            made = self._engine(scratch, max_seq_len) if is_native else self._model(scratch, kv_cache)
        elif (made := EngineFolder(self.source.folder)).backend == BY_LAYER:
            made = self._with_kv_cache(open_tree(self.source), kv_cache)
        if odd := _odd_shape(source, made):
            raise TrtkitError(
                f"{self.source.name} was not made from {source.manifest.source}: they differ in {odd}. "
                "Give its own source as --reference."
            )
        return made

    def _engine(self, scratch: Path, max_seq_len: int | None) -> EngineFolder:
        if self.changed:
            # Other commands refuse it, so its engine stays out of their cache.
            checkpoint = open_for_decoder(self.source.folder, verify=False)
            limits = choose_limits(checkpoint.spec, max_seq_len=max_seq_len)
            native.write_engine(checkpoint, scratch, limits, [], self.source.folder)
            return EngineFolder(scratch)
        quant, layers = (self.recipe.quant, self.recipe.layers if self.recipe.format else None)
        formats = {"quant": quant, "layers": layers} if self.is_to_be_made else {}
        return EngineFolder(engine_for(self.source.pinned, backend="native", max_seq_len=max_seq_len, **formats))

    def _model(self, scratch: Path, kv_cache: str) -> Model:
        source, recipe = self.source, self.recipe
        if self.is_to_be_made and recipe.format:
            source = locate(quantize(source, scratch, quant=recipe.quant, layers=recipe.layers))
        model = open_model(source, verify=False)
        return self._with_kv_cache(model if recipe.format else model.dequantized(), kv_cache)

    def _with_kv_cache(self, model: Model, kv_cache: str) -> Model:
        recipe = model.manifest.recipe
        if kv_cache in ("auto", recipe.kv_cache.dtype):
            return model
        if kv_cache != "fp8":
            raise TrtkitError(
                f"trtkit's kernels cannot run {self.name}, and no other backend has an uncalibrated {kv_cache} KV "
                "cache. Use --kv-cache fp8."
            )
        recipe = replace(recipe, kv_cache=KvFormat(kv_cache))
        return replace(model, manifest=replace(model.manifest, recipe=recipe))


def _odd_shape(source: Model, made: EngineFolder | Model) -> str | None:
    """In words. Tensors of one model may also be stacked or named otherwise, so only those of one name must agree."""
    spec = made.manifest.spec
    found = made.weights if isinstance(made, Model) else inventory(spec) if isinstance(spec, ModelSpec) else {}
    expected = source.weights
    shared = expected.keys() & found.keys()
    if isinstance(spec, ModelSpec) and (described := stored_family(source.manifest)):
        expected = inventory(described.spec)
        shared = expected.keys() | found.keys()
    elif len({x.manifest.source_config.get("model_type") for x in (source, made)}) > 1:
        return "their model_type"
    for name in {**expected, **found}:
        if name in shared and len({own[name].shape if name in own else None for own in (expected, found)}) > 1:
            return f"the shape of {name}"
    sizes = ("vocab_size", "hidden_size", "layers")
    return next((size for size in sizes if getattr(spec, size) != getattr(source.manifest.spec, size)), None)


def _can_be_source(source: Source) -> bool:
    """A Hugging Face model that trtkit may quantize, as against a checkpoint, an engine or another tool's work."""
    return source.kind == "huggingface" and (stored_recipe(source) or Recipe()).may_be_rounded


def candidate_models(
    sources: Sequence[Source], quants: Sequence[str], layers: str | None, has_reference: bool
) -> list[CandidateModel]:
    """A Hugging Face model is measured in each of `quants`, and whatever has a format already as it is."""
    if (quants or layers) and not any(map(_can_be_source, sources)):
        raise TrtkitError(
            "Checkpoints, engines and quantized models keep the format that they have. Leave out --quant and --layers."
        )
    takes_each_as_it_is = has_reference and not (quants or layers)
    found = []
    for source in sources:
        label = Path(source.name).name
        if sum(Path(other.name).name == label for other in sources) > 1:
            label = source.name
        if not _can_be_source(source) or (takes_each_as_it_is and stored_recipe(source)):
            changed = changed_files(source.folder, read_manifest(source.folder)) if source.kind == "checkpoint" else ()
            found.append(CandidateModel(label, source, chosen_recipe(source, None, None), tuple(changed)))
            continue
        for quant in dict.fromkeys(["none"] if takes_each_as_it_is else quants or REPORT_QUANTS):
            recipe = chosen_recipe(source, quant, None if quant == "none" else layers)
            what = quant if recipe.format else "unquantized"
            name = what if len(sources) == 1 else f"{label} {what}"
            found.append(CandidateModel(name, source, recipe, is_to_be_made=True))
    return found


def open_reference(sources: Sequence[Source], named: Source | None) -> Model:
    """The model that `sources` were made from, with the adapters that were merged into them."""
    theirs = next((x for x in sources if x.kind == "huggingface" and not _can_be_source(x)), None)
    if theirs and not named:
        raise TrtkitError(f"{theirs.name} is quantized already. Name the model that it was made from with --reference.")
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
    if opened.manifest.recipe.format and not _can_be_source(source):
        raise TrtkitError(
            f"The reference {source.name} is quantized. Give --reference an unquantized model or a float checkpoint."
        )
    for made in sources:
        if made.kind != "huggingface" and not named and (changed := _changed_origin(made, opened)):
            raise TrtkitError(
                f"The source of {made.name} has changed since that was made: {changed}. Make it again, or give "
                "--reference a copy of the source as it was. To compare with the source as it is now, add "
                f"--reference {shlex.quote(source.name)}"
            )
    return opened.dequantized() if opened.manifest.recipe.format else opened


def _changed_origin(made: Source, source: Model) -> str | None:
    """What is no longer as it was. A report on it would blame the checkpoint for the difference."""
    then = manifest = read_manifest(made.folder)
    if isinstance(then.spec, ModelSpec):  # whose own spec may have an untied head, or be of an earlier release
        then = replace(then, spec=describe(then.source_config, then.source).spec)
    if changed := next(differences(then, source.manifest), None):
        return f"the config of {manifest.source} gives another {changed.setting}"
    checksums = source.source_checksums() if manifest.source_checksums else {}
    name = next((name for name, known in manifest.source_checksums.items() if checksums.get(name) != known), None)
    return name and f"the weights of {name} are not the same"


def _origin(source: Source) -> tuple[str, tuple[str, ...]]:
    if source.kind == "huggingface":
        return source.pinned, ()
    manifest = read_manifest(source.folder)
    return replace(source, name=manifest.source, revision=manifest.revision).pinned, tuple(manifest.adapters)
