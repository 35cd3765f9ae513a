"""What a model is and what it needs, from its config or manifest alone."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from trtkit.build.backend import Backend
from trtkit.build.backends import BACKENDS
from trtkit.build.build_input import BuildInput
from trtkit.build.fit import Fit, FitPlanner, GpuModel, find_gpu, unsupported_on_card
from trtkit.convert.source_tensors import fp8_block
from trtkit.errors import TrtkitError, Unsupported
from trtkit.model.costs import Cost, attention_flops, costs, kv_bytes_per_token, model_bytes
from trtkit.model.families import FAMILIES, Description, describe
from trtkit.model.formats import quantized_formats
from trtkit.model.kv_format import KvFormat
from trtkit.model.layers import AttentionSpec
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory, layer_weights
from trtkit.storage.files import read_json
from trtkit.storage.manifest import Manifest, read_manifest
from trtkit.storage.source import CONFIG, locate

JUDGED_BACKENDS = [backend for backend in BACKENDS.values() if backend.option]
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


def inspect(
    model: str | Path,
    *,
    gpu: str | None = None,
    batch_size: int = 1,
    seq_len: int | None = None,
    tp: int | None = None,
    kv_cache: str = "auto",
) -> Inspection:
    """Downloads no weights. With `gpu`, plans `batch_size` requests of `seq_len` tokens on `tp` such GPUs.

    `kv_cache` "auto" is 16 bits, or the format that a checkpoint or engine was calibrated for.
    """
    kv_format = KvFormat(kv_cache)
    for name, value in (("batch_size", batch_size), ("seq_len", seq_len)):
        if value is not None and not (isinstance(value, int) and 1 <= value < 2**31):
            raise TrtkitError(f"{name} must be a whole number of at least 1, not {value!r}.")
    card = None if gpu is None else find_gpu(gpu)
    source = locate(model, weights=False)
    formats, stored, unreadable = dict(_FORMATS), None, None
    if source.kind == "huggingface":
        described = describe(read_json(source.folder / CONFIG), source.name)
        try:
            fp8_block(described.config)
        except TrtkitError:
            unreadable = Unsupported("the weights are already quantized, in a format that trtkit cannot read")
    else:
        manifest = read_manifest(source.folder)
        described, stored = _described(manifest), _stored(manifest)
        formats = {"as stored": (manifest.dtype, manifest.recipe)} | (formats if stored.recipe.format is None else {})
        kv_format = kv_format if kv_format.quantized else manifest.recipe.kv_cache
    formats = {name: (dtype, replace(recipe, kv_cache=kv_format)) for name, (dtype, recipe) in formats.items()}

    family, _, spec = described
    layout = _layout(described, stored, tp)
    recipe = replace(stored.recipe if stored else Recipe(), kv_cache=kv_format)
    subject = BuildInput(described, stored.dtype if stored else "auto", recipe, layout)
    seq_len = seq_len or min(spec.max_positions, _USUAL_SEQ_LEN)
    planner = FitPlanner(spec, layout, card, batch_size, seq_len) if card else None
    parts = costs(spec, inventory(spec).values())

    def obstacle(backend: Backend, quant: str, on: GpuModel | None) -> Unsupported | None:
        quantized = replace(subject, recipe=replace(recipe, quant=quant))
        found = unreadable or backend.unsupported(quantized)
        return found if found or on is None else unsupported_on_card(backend, quantized, on, batch_size, seq_len)

    def judged(quant: str, on: GpuModel | None) -> dict[str, str | None]:
        found = {backend.name: obstacle(backend, quant, on) for backend in JUDGED_BACKENDS}
        return {name: str(why) if why else None for name, why in found.items()}

    quants = [recipe.quant] if recipe.format else [recipe.quant, *quantized_formats()]
    return Inspection(
        model=source.name,
        kind=source.kind,
        family=family.model_type,
        attention=" and ".join(dict.fromkeys(attention_kind(layer.mixer) for layer in spec.layer_specs)),
        spec=spec,
        parameters=sum(part.parameters for part in parts.values()),
        active_parameters=sum(part.active_parameters for part in parts.values()),
        flops_per_token=sum(part.flops for part in parts.values()),
        attention_flops_per_token=attention_flops(spec, seq_len),
        parts=parts,
        layers=_layer_groups(spec),
        weight_bytes={name: model_bytes(spec, *form) for name, form in formats.items()},
        kv_bytes_per_token=kv_bytes_per_token(spec.caches, kv_format),
        tp_sizes=layout.working_tp_sizes(spec),
        obstacles=judged(recipe.quant, None),
        stored=stored,
        batch_size=batch_size,
        seq_len=seq_len,
        tp=layout.tp,
        gpu=card,
        fits={name: planner.fit(*form) for name, form in formats.items()} if planner else {},
        kv_cache=kv_format.dtype,
        gpus=layout.ranks,
        gpu_obstacles={quant: judged(quant, card) for quant in quants} if card else {},
    )


def _described(manifest: Manifest) -> Description:
    if manifest.spec.family not in FAMILIES:
        raise TrtkitError(
            f"{manifest.source} is a {manifest.spec.family} model, which this trtkit does not know. Upgrade trtkit."
        )
    return describe(manifest.source_config, manifest.source)._replace(spec=manifest.spec)


def _layout(described: Description, stored: Stored | None, tp: int | None) -> Layout:
    """Without `tp`, the split that is stored."""
    sizes: dict[str, Any] = {"tp": tp} if tp is not None else (stored and stored.layout) or {}
    layout = replace(described.family.trtllm.layout, **sizes)
    layout.check(described.spec)
    return layout


def attention_kind(attention: AttentionSpec) -> str:
    if attention.mla:
        return "MLA"
    return "MHA" if attention.kv_heads == attention.heads else "MQA" if attention.kv_heads == 1 else "GQA"


def _layer_groups(spec: ModelSpec) -> list[LayerGroup]:
    groups = []
    for parts, run in groupby(range(spec.layers), lambda layer: costs(spec, layer_weights(spec, layer))):
        layers = list(run)
        groups.append(LayerGroup(layers[0], layers[-1], parts))
    return groups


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
