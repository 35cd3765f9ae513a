"""What a model is and what it needs, from its config or manifest alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from trtkit.convert.source_tensors import fp8_block
from trtkit.errors import TrtkitError
from trtkit.inspection.costs import Cost, attention_flops, costs, kv_bytes_per_layer, model_bytes
from trtkit.inspection.fit import Fit, Gpu, Planner, find_gpu, kv_bits
from trtkit.model.families import FAMILIES, describe
from trtkit.model.files import read_json
from trtkit.model.graph_support import graph_obstacle
from trtkit.model.manifest import Manifest, read_manifest
from trtkit.model.recipe import Recipe
from trtkit.model.source import CONFIG, locate
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory, layer_weights

_USUAL_SEQ_LEN = 4096
# INT8 and FP8 take the same room.
_FORMATS = {
    "16-bit": ("float16", Recipe()),
    "8-bit ffn": ("float16", Recipe("int8", "ffn")),
    "8-bit all": ("float16", Recipe("int8", "all")),
}


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive layers of the same shape."""

    first: int
    last: int
    parts: dict[str, Cost]  # of one of them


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
    obstacles: dict[str, str | None]  # for each backend, why it cannot build the model; None if it can
    stored: Stored | None
    batch_size: int
    seq_len: int
    tp: int
    gpu: Gpu | None
    fits: dict[str, Fit]  # by format


def inspect(
    model: str | Path, *, gpu: str | None = None, batch_size: int = 1, seq_len: int | None = None, tp: int | None = None
) -> Inspection:
    """Downloads no weights. With `gpu`, plans `batch_size` requests of `seq_len` tokens on `tp` such GPUs."""
    for name, value in (("batch_size", batch_size), ("seq_len", seq_len)):
        if value is not None and not (isinstance(value, int) and 1 <= value < 2**31):
            raise TrtkitError(f"{name} must be a whole number of at least 1, not {value!r}.")
    card = None if gpu is None else find_gpu(gpu)
    source = locate(model, weights=False)
    formats, stored, unreadable = dict(_FORMATS), None, None
    if source.kind == "huggingface":
        _, config, spec = describe(read_json(source.folder / CONFIG), source.name)
        try:
            fp8_block(config)
        except TrtkitError:
            unreadable = "the weights are already quantized, in a format that trtkit cannot read"
    else:
        manifest = read_manifest(source.folder)
        spec, stored = manifest.spec, _stored(manifest)
        formats = {"as stored": (manifest.dtype, manifest.recipe)} | (formats if stored.recipe.quant == "none" else {})
    if (family := FAMILIES.get(spec.family)) is None:
        raise TrtkitError(f"{source.name} is a {spec.family} model, which this trtkit does not know. Upgrade trtkit.")

    if tp is None:
        tp = stored.layout["tp"] if stored and stored.layout else 1
    layout = replace(family.trtllm.layout, tp=tp)
    layout.check(spec)
    seq_len = seq_len or min(spec.max_positions, _USUAL_SEQ_LEN)
    planner = Planner(spec, layout, card, batch_size, seq_len) if card else None
    parts = costs(spec, inventory(spec).values())
    return Inspection(
        model=source.name,
        kind=source.kind,
        family=family.model_type,
        attention=_attention_kind(spec),
        spec=spec,
        parameters=sum(part.parameters for part in parts.values()),
        active_parameters=sum(part.active_parameters for part in parts.values()),
        flops_per_token=sum(part.flops for part in parts.values()),
        attention_flops_per_token=attention_flops(spec, seq_len),
        parts=parts,
        layers=_layer_groups(spec),
        weight_bytes={name: model_bytes(spec, *form) for name, form in formats.items()},
        kv_bytes_per_token=kv_bytes_per_layer(spec) * spec.layers * kv_bits(stored.recipe if stored else None) // 16,
        tp_sizes=layout.working_tp_sizes(spec),
        obstacles={
            "native": unreadable,
            "trtllm": unreadable or family.trtllm.obstacle(spec),
            "tensorrt": unreadable or graph_obstacle(spec, stored.recipe if stored else None),
        },
        stored=stored,
        batch_size=batch_size,
        seq_len=seq_len,
        tp=tp,
        gpu=card,
        fits={name: planner.fit(*form) for name, form in formats.items()} if planner else {},
    )


def _attention_kind(spec: ModelSpec) -> str:
    if spec.latent:
        return "MLA"
    return "MHA" if spec.kv_heads == spec.heads else "MQA" if spec.kv_heads == 1 else "GQA"


def _layer_groups(spec: ModelSpec) -> list[LayerGroup]:
    runs = (list(run) for _, run in groupby(range(spec.layers), spec.experts_of))
    return [LayerGroup(run[0], run[-1], costs(spec, layer_weights(spec, run[0]))) for run in runs]


def _stored(manifest: Manifest) -> Stored:
    details = manifest.details
    layout = details.get("layout")
    return Stored(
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
