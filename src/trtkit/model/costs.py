"""What a model costs in parameters, arithmetic and bytes, counted from its spec."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory

KV_BYTES = 2
_PARTS = {
    "attention": "attention",
    "mla": "attention",
    "norm": "norms",
    "embedding": "embeddings",
    "head": "embeddings",
}
_NORM_FLOPS = 4  # for each value: square, sum, divide, multiply


@dataclass
class Cost:
    parameters: int = 0
    active_parameters: int = 0  # less the experts that a token does not choose
    flops: int = 0  # for one token, without its attention over the cache


def costs(spec: ModelSpec, weights: Iterable[WeightInfo]) -> dict[str, Cost]:
    """By part: attention, ffn, norms, embeddings. The head counts among the embeddings, and routers under ffn."""
    parts: dict[str, Cost] = {}
    by_name = {weight.name: weight for weight in weights}
    for weight in by_name.values():
        size = active = math.prod(weight.shape)
        if spec.experts and weight.routed:
            active = size // spec.experts.count * spec.experts.top_k
        cost = parts.setdefault(_PARTS.get(by_name[weight.name.removesuffix(".bias")].role, "ffn"), Cost())
        cost.flops += active * _flops_per_parameter(spec, weight)
        if not (weight.name == "head" and spec.tied_head):
            cost.parameters += size
            cost.active_parameters += active
    return {part: parts[part] for part in ("attention", "ffn", "norms", "embeddings") if part in parts}


def _flops_per_parameter(spec: ModelSpec, weight: WeightInfo) -> int:
    if weight.role == "norm":
        heads = {"query_norm": spec.heads, "key_norm": spec.kv_heads} if spec.qk_norm else {}
        return _NORM_FLOPS * heads.get(weight.name.rpartition(".")[2], 1)
    return {"embedding": 0, "bias": 1}.get(weight.role, 2)


def cached_tokens_seen(spec: ModelSpec, length: int) -> int:
    """How many cached tokens the last of `length` attends to, summed over the layers."""
    return sum(min(length, spec.window(layer) or length) for layer in range(spec.layers))


def attention_flops(spec: ModelSpec, length: int) -> int:
    """Of scores and weighted values, for the last of `length` tokens."""
    width = spec.kv_values_per_token + spec.mla.kv_lora_rank if spec.mla else 2 * spec.head_size
    return 2 * spec.heads * width * cached_tokens_seen(spec, length)


def kv_bytes_per_layer(spec: ModelSpec, tp: int = 1) -> int:
    """For one token, on one of `tp` GPUs. A latent cache is whole on each."""
    values = spec.kv_values_per_token if spec.mla else 2 * -(-spec.kv_heads // tp) * spec.head_size
    return values * KV_BYTES


def stored_bytes(weight: WeightInfo, dtype: str, recipe: Recipe) -> int:
    """In memory, where every quantized row has its own float32 scale."""
    return recipe.format_of(weight, dtype).nbytes(weight.shape)


def share_read(spec: ModelSpec, weight: WeightInfo, batch_size: int) -> float:
    """How much of a weight one decode step reads, if tokens choose their experts at random."""
    if (experts := spec.experts) and weight.routed:
        return 1 - (1 - experts.top_k / experts.count) ** batch_size
    return 0 if weight.role == "embedding" else 1


def model_bytes(spec: ModelSpec, dtype: str, recipe: Recipe) -> int:
    weights = inventory(spec)
    if recipe.keeps_tied_head(spec):
        del weights["head"]
    return sum(stored_bytes(weight, dtype, recipe) for weight in weights.values())
