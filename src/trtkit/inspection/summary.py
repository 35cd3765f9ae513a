"""What a model is and what it needs, from its config or manifest alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from trtkit.build.backend import Backend
from trtkit.build.backends import BACKENDS, TRANSFORMERS
from trtkit.build.build_input import BuildInput
from trtkit.build.fit import Fit, FitPlanner, GpuModel, find_gpu, unsupported_on_card
from trtkit.convert.decoder_weights import decoder_recipe, unreadable_by_family
from trtkit.convert.fallback import describe_source
from trtkit.errors import TrtkitError, Unsupported
from trtkit.inspection.stored import Holding, Stored
from trtkit.inspection.without_family import TreeInspection, inspect_tree
from trtkit.model.cache_spec import state_bytes
from trtkit.model.costs import Cost, attention_flops, costs, kv_bytes_per_token, model_bytes
from trtkit.model.families import FAMILIES, Description
from trtkit.model.kv_format import KvFormat
from trtkit.model.layers import AttentionSpec, Mamba2, Recurrent
from trtkit.model.parallelism import Layout
from trtkit.model.spec import ModelSpec
from trtkit.model.tree_spec import check_split
from trtkit.model.weights import inventory, layer_weights
from trtkit.storage.manifest import read_manifest
from trtkit.storage.source import Source, locate

_USUAL_SEQ_LEN = 4096


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive layers of the same shape."""

    first: int
    last: int
    parts: dict[str, Cost]  # of one of them


@dataclass(frozen=True)
class Inspection:
    model: str
    kind: str
    family: str
    attention: str  # MHA, MQA, GQA or MLA
    spec: ModelSpec
    parameters: int
    active_parameters: int
    flops_per_token: int  # without attention over the cache
    attention_flops_per_token: int  # over a cache of `seq_len` tokens
    parts: dict[str, Cost]
    layers: list[LayerGroup]
    weight_bytes: dict[str, int]  # by format
    kv_bytes_per_token: int
    tp_sizes: list[int]
    obstacles: dict[str, str | None]  # for each backend, why it cannot build the model as it is; None if it can
    stored: Stored | None
    batch_size: int
    seq_len: int
    tp: int
    gpu: GpuModel | None
    fits: dict[str, Fit]  # by format
    kv_cache: str
    gpus: int  # tp x pp
    gpu_obstacles: dict[str, dict[str, str | None]]  # for each `--quant` and backend, why it cannot run on `gpu`
    quantized_by: str | None  # the tool and format of a Hugging Face model that came quantized
    bits_per_weight: float | None  # over the matrices that its recipe names
    recurrent: str | None  # the kind of its recurrent mixers: Gated DeltaNet or Mamba-2
    state_bytes_per_request: int  # of those, at any length
    tower_parameters: int  # which its checkpoints carry over


def inspect(
    model: str | Path,
    *,
    gpu: str | None = None,
    batch_size: int = 1,
    seq_len: int | None = None,
    tp: int | None = None,
    kv_cache: str = "auto",
) -> Inspection | TreeInspection:
    """Downloads no weights. With `gpu`, plans `batch_size` requests of `seq_len` tokens on `tp` such GPUs.

    `kv_cache` "auto" is 16 bits, or the format that a checkpoint or engine was calibrated for.
    """
    kv_format = KvFormat(kv_cache)
    for name, value in (("batch_size", batch_size), ("seq_len", seq_len)):
        if value is not None and not (isinstance(value, int) and 1 <= value < 2**31):
            raise TrtkitError(f"{name} must be a whole number of at least 1, not {value!r}.")
    card = None if gpu is None else find_gpu(gpu)
    source = locate(model, weights=False)
    holding = Holding(source, kv_format)
    subject, recipe = _subject(source, holding, tp), holding.recipe
    if subject.tree and not subject.has_family and (batch_size != 1 or seq_len is not None):
        raise TrtkitError(
            f"trtkit cannot size the KV cache of a model without a family: {subject.tree.spec.no_family}. "
            "Leave out --batch-size and --seq-len."
        )
    length = seq_len or min(subject.any_spec.max_positions, _USUAL_SEQ_LEN)

    # Where nothing else has needed transformers, asking the last resort would take seconds.
    backends = [x for x in BACKENDS.values() if x.option and (subject.tree or x is not TRANSFORMERS)]
    unreadable = unreadable_by_family(source) if subject.tree and not holding.unreadable else None

    def obstacle(backend: Backend, quant: str, on: GpuModel | None) -> Unsupported | None:
        try:
            quantized = replace(subject, recipe=replace(recipe, quant=quant))
        except TrtkitError as error:  # the format's groups fit no matrix
            return Unsupported(str(error).rstrip("."))
        found = holding.unreadable or backend.unsupported(quantized)
        found = found or (unreadable if backend.needs_family else None)
        return found if found or on is None else unsupported_on_card(backend, quantized, on, batch_size, length)

    def judged(quant: str, on: GpuModel | None) -> dict[str, str | None]:
        found = {backend.name: obstacle(backend, quant, on) for backend in backends}
        return {name: str(why) if why else None for name, why in found.items()}

    if not subject.has_family:
        return inspect_tree(source, subject, holding, card, judged)
    (family, _, spec), layout = subject.description, subject.layout
    weights, own = inventory(spec).values(), decoder_recipe(source, recipe) if subject.tree else recipe
    formats, parts = holding.formats(weights, layout, own), costs(spec, weights)
    recurrent = dict.fromkeys(recurrent_kind(layer.recurrent) for layer in spec.layer_specs if layer.recurrent)
    planner = FitPlanner(subject.description, layout, card, batch_size, length) if card else None
    return Inspection(
        model=source.name,
        kind=source.kind,
        family=family.model_type,
        attention=" and ".join(dict.fromkeys(map(attention_kind, spec.attentions.values()))),
        spec=spec,
        parameters=sum(part.parameters for part in parts.values()),
        active_parameters=sum(part.active_parameters for part in parts.values()),
        flops_per_token=sum(part.flops for part in parts.values()),
        attention_flops_per_token=attention_flops(spec, length),
        parts=parts,
        layers=_layer_groups(spec),
        weight_bytes={name: model_bytes(spec, *form) for name, form in formats.items()},
        kv_bytes_per_token=kv_bytes_per_token(spec.caches, recipe.kv_cache),
        tp_sizes=layout.working_tp_sizes(spec),
        obstacles=judged(recipe.quant, None),
        stored=holding.stored,
        batch_size=batch_size,
        seq_len=length,
        tp=layout.tp,
        gpu=card,
        fits={name: planner.fit(*form) for name, form in formats.items()} if planner else {},
        kv_cache=recipe.kv_cache.dtype,
        gpus=layout.ranks,
        gpu_obstacles={quant: judged(quant, card) for quant in holding.quants} if card else {},
        quantized_by=holding.quantized_by,
        bits_per_weight=recipe.mean_bits(subject.weights.values(), subject.estimated_dtype) if recipe.format else None,
        recurrent=" and ".join(recurrent) or None,
        state_bytes_per_request=state_bytes(spec.states),
        tower_parameters=subject.tree.spec.tower_parameters if subject.tree else 0,
    )


def _subject(source: Source, holding: Holding, tp: int | None) -> BuildInput:
    """Without `tp`, it has the split that is stored."""
    if source.kind != "huggingface":
        spec = read_manifest(source.folder).spec
        if isinstance(spec, ModelSpec) and spec.family not in FAMILIES:
            raise TrtkitError(
                f"{source.name} is a {spec.family} model, which this trtkit does not know. Upgrade trtkit."
            )
    model = describe_source(source)
    sizes: dict[str, Any] = {"tp": tp} if tp is not None else (holding.stored and holding.stored.layout) or {}
    if isinstance(model, Description):
        layout = replace(model.family.trtllm.layout, **sizes)
        layout.check(model.spec)
    else:
        layout = Layout(**sizes)
        if model.by_family:
            layout.check(model.by_family.spec)
        check_split(layout, model.spec, model.weights.values())
    return BuildInput(model, holding.dtype, holding.recipe, layout, is_quantized=holding.recipe.format is not None)


def attention_kind(attention: AttentionSpec) -> str:
    if attention.mla:
        return "MLA"
    return "MHA" if attention.kv_heads == attention.heads else "MQA" if attention.kv_heads == 1 else "GQA"


def recurrent_kind(mixer: Recurrent) -> str:
    return "Mamba-2" if isinstance(mixer, Mamba2) else "Gated DeltaNet"


def _layer_groups(spec: ModelSpec) -> list[LayerGroup]:
    groups = []
    for parts, run in groupby(range(spec.layers), lambda layer: costs(spec, layer_weights(spec, layer))):
        layers = list(run)
        groups.append(LayerGroup(layers[0], layers[-1], parts))
    return groups
