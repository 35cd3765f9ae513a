"""Where a candidate's divergence comes from, and whether rounding can explain it."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import replace

from trtkit.convert.model import Model
from trtkit.measure.ablation import Ablation, LayerwiseAblation, native_logits
from trtkit.measure.divergence import Logits, compare
from trtkit.measure.network_weights import Block, text_block, text_weights
from trtkit.measure.reference import KV_CACHE, Reference
from trtkit.model.kv_format import KvFormat
from trtkit.model.weights import WeightInfo, inventory
from trtkit.progress import counted, progress
from trtkit.report.findings import Candidate, LayerBlame, WeightError
from trtkit.report.weight_errors import engine_block, weight_errors, weight_faults
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.manifest import Manifest

_TINY = 1e-30
# The names of the weights that differ, by a layer's index, or under "embedding" or "head"; then the KL of each.
_Groups = dict[int | str, list[str]]
_Costs = dict[int | str, float]


def blame_engine(
    candidate: Candidate,
    engine: EngineFolder,
    kv_format: KvFormat,
    unquantized: EngineFolder,
    ablation: Ablation,
) -> Candidate:
    def costs(groups: _Groups) -> _Costs:
        each = counted(groups.items(), "Trying each layer alone", len(groups))
        found: _Costs = {key: float(ablation.kl(engine, names).mean()) for key, names in each}
        return found | ({KV_CACHE: float(ablation.kl(engine, [], kv_format).mean())} if kv_format.quantized else {})

    weights = inventory(unquantized.manifest.family_spec)
    blocks = engine_block(unquantized, weights), engine_block(engine, weights)
    return _blamed(candidate, engine.manifest, weights, *blocks, costs)


def blame_model(candidate: Candidate, model: Model, source: Model, ablation: LayerwiseAblation) -> Candidate:
    def costs(groups: _Groups) -> _Costs:
        layers = {key: names for key, names in groups.items() if isinstance(key, int)}
        found: _Costs = {key: float(kl.mean()) for key, kl in ablation.kl_by_layer(model, layers).items()}
        found |= {key: float(ablation.kl(model, names).mean()) for key, names in groups.items() if key not in layers}
        kv_format = model.manifest.recipe.kv_cache
        return found | ({KV_CACHE: float(ablation.kl(model, [], kv_format).mean())} if kv_format.quantized else {})

    weights = text_weights(source)
    if weights.keys() != text_weights(model).keys():
        return replace(candidate, caveat="Its tensors are laid out otherwise than the source's, so there is no blame.")
    return _blamed(candidate, model.manifest, weights, text_block(source), text_block(model), costs)


def _blamed(
    candidate: Candidate,
    manifest: Manifest,
    weights: Mapping[str, WeightInfo],
    source: Block,
    found: Block,
    costs: Callable[[_Groups], _Costs],
) -> Candidate:
    """Ranks every layer, and the embedding, the head and the KV cache where they differ."""
    if manifest.recipe.rotated:
        return replace(candidate, caveat="Tuning rotated its weights, so no layer can be tried in the source alone.")
    errors = weight_errors(weights, source, found, manifest.recipe)
    groups = _groups(weights[error.name] for error in errors)
    if manifest.recipe.imported_format:
        # Other tools may change unquantized weights too, in ways that only others undo.
        changed = [weights[x.name] for x in errors if x.faulty_rows and not manifest.recipe.covers(weights[x.name])]
        if any(weight.role == "embedding" for weight in changed):
            caveat = "Its embedding is not the source's: it is rotated, or of another model. So there is no blame."
            return replace(candidate, caveat=caveat)
        if 2 * len({weight.layer for weight in changed}) > manifest.spec.layers:  # and so on purpose
            errors = _misplaced(errors)
            caveat = "Its norms are not the source's, as after AWQ or SmoothQuant, so only whole layers are compared."
            candidate = replace(candidate, caveat=caveat)
    ranked = _ranked(dict.fromkeys(range(manifest.spec.layers), 0.0) | costs(groups))
    return replace(
        candidate,
        layers=[layer for layer in ranked if layer.index is not None],
        outside_layers=[layer for layer in ranked if layer.index is None],
        weights=errors,
        faults=[*weight_faults(errors), *candidate.faults],
    )


def _misplaced(errors: list[WeightError]) -> list[WeightError]:
    return [error for error in errors if error.resembles]


def _groups(differing: Iterable[WeightInfo]) -> _Groups:
    groups: _Groups = {}
    for weight in differing:
        outside = "embedding" if weight.role == "embedding" else "head"  # which takes in the final norm
        groups.setdefault(outside if weight.layer is None else weight.layer, []).append(weight.name)
    return groups


def _ranked(costs: _Costs) -> list[LayerBlame]:
    total, blamed = max(sum(costs.values()), _TINY), []
    for key, kl in sorted(costs.items(), key=lambda item: -item[1]):
        name, index = (f"layer {key}", key) if isinstance(key, int) else (key, None)
        blamed.append(LayerBlame(name, index, kl, kl / total))
    return blamed


def run_kl(reference: Reference, logits: Iterable[Logits], window: list[int]) -> float:
    """The mean over the reference's first window."""
    with closing(reference.logits()) as windows:
        return float(compare(next(windows), logits, window)["kl"].mean())


def first_wrong_layer(model: Model, unquantized: EngineFolder, window: list[int], max_kl: float) -> int | None:
    """Where trtkit's own run parts from transformers: both are cut off after some layer, and compared."""
    reference, spec = Reference(model), unquantized.manifest.family_spec
    if spec.layer_embedding_size:  # one table serves all the layers, so the model cannot be cut off
        return None

    def is_wrong(layer: int) -> bool:
        reference.run_first(layer + 1, window)
        with closing(native_logits(replace(spec, layers=layer + 1), unquantized.mapped_weights, [window])) as found:
            return run_kl(reference, next(found), window) > max_kl

    with progress("Finding where the runs part"):
        return bisect_left(range(spec.layers - 1), True, key=is_wrong)
