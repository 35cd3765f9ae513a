"""What a model costs in parameters, arithmetic and bytes, counted from its spec."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trtkit.model.cache_spec import CacheSpec
from trtkit.model.kv_format import KvFormat
from trtkit.model.layers import Experts, GatedDeltaNet
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory

_PARTS = {
    "attention": "attention",
    "mla": "attention",
    "conv": "attention",
    "recurrent": "attention",
    "norm": "norms",
    "embedding": "embeddings",
    "head": "embeddings",
}
# Of the weights whose role is "other", those that are no part of an FFN.
_OF_EMBEDDINGS = ("project_in", "project_out", "layer_embedding_in", "embedding_gate", "embedding_out")
_PARTS_BY_KIND = {"sinks": "attention", "scalar": "norms", **dict.fromkeys(_OF_EMBEDDINGS, "embeddings")}
# For each value of a state: its decay, and a multiply-add each to update and to read it. The delta rule reads twice.
_MAMBA_FLOPS, _DELTA_FLOPS = 5, 7
_NORM_FLOPS = 4  # for each value: square, sum, divide, multiply


@dataclass
class Cost:
    parameters: int = 0
    active_parameters: int = 0  # less the experts that a token does not choose
    flops: int = 0  # for one token, without its attention over the cache


def costs(spec: ModelSpec, weights: Iterable[WeightInfo]) -> dict[str, Cost]:
    """By part: attention, ffn, norms, embeddings. The head counts among the embeddings, and routers under ffn.

    A recurrent mixer counts as attention.
    """
    parts: dict[str, Cost] = {}
    for weight in weights:
        size = active = math.prod(weight.shape)
        if experts := _routed_experts(spec, weight):
            active = size // experts.count * experts.top_k
        part = _PARTS_BY_KIND.get(weight.kind) or _PARTS.get((weight.bias_of or weight).role, "ffn")
        cost = parts.setdefault(part, Cost())
        cost.flops += active * _flops_per_parameter(spec, weight)
        if not (weight.role == "head" and spec.tied_head):
            cost.parameters += size
            cost.active_parameters += active
    return {part: parts[part] for part in ("attention", "ffn", "norms", "embeddings") if part in parts}


def attention_flops(spec: ModelSpec, length: int) -> int:
    """Of scores and weighted values for the last of `length` tokens, and of its recurrences."""
    total = 0
    for own, cache in zip(spec.layer_specs, spec.caches_read, strict=True):
        if own.attention:
            total += 2 * own.attention.heads * (cache.key_size + cache.value_size) * cache.tokens_kept(length)
        elif own.state:
            for_each = _DELTA_FLOPS if isinstance(own.mixer, GatedDeltaNet) else _MAMBA_FLOPS
            total += for_each * own.state.matrix_elements
    return total


def kv_element_bytes(kv_format: KvFormat) -> int:
    """On a GPU. A CPU keeps some layers in more bits than their format says."""
    return 1 if kv_format.quantized else 2


def kv_bytes_per_token(caches: Iterable[CacheSpec], kv_format: KvFormat) -> int:
    return sum(cache.bytes_per_token(kv_element_bytes(kv_format)) for cache in caches)


def kv_bytes_read(caches: Sequence[CacheSpec], element_bytes: Sequence[int], length: int) -> int:
    """By the last of `length` tokens. `caches` are as `ModelSpec.caches_read`, and `element_bytes` has each one's."""
    return sum(
        cache.tokens_kept(length) * cache.bytes_per_token(size)
        for cache, size in zip(caches, element_bytes, strict=True)
    )


def stored_bytes(weight: WeightInfo, dtype: str, recipe: Recipe) -> int:
    """In memory, where every quantized row has its own float32 scale."""
    return recipe.format_of(weight, dtype).nbytes(weight.shape)


def fraction_read(spec: ModelSpec, weight: WeightInfo, batch_size: int) -> float:
    """How much of a weight one decode step reads, if tokens choose their experts at random."""
    if experts := _routed_experts(spec, weight):
        return 1 - (1 - experts.top_k / experts.count) ** batch_size
    return 0 if weight.role == "embedding" else 1


def model_bytes(spec: ModelSpec, dtype: str, recipe: Recipe) -> int:
    weights = inventory(spec)
    if recipe.keeps_tied_head(spec):
        del weights["head"]
    return sum(stored_bytes(weight, dtype, recipe) for weight in weights.values())


def _routed_experts(spec: ModelSpec, weight: WeightInfo) -> Experts | None:
    return spec.ffn(weight.layer).experts if weight.routed and weight.layer is not None else None


def _flops_per_parameter(spec: ModelSpec, weight: WeightInfo) -> int:
    if weight.role != "norm":
        return {"embedding": 0, "bias": 1}.get(weight.role, 2)
    attention = None if weight.layer is None else spec.attentions.get(weight.layer)
    if attention and attention.qk_norm and not attention.wide_qk_norm:
        # One small weight normalizes every head.
        return _NORM_FLOPS * {"query_norm": attention.heads, "key_norm": attention.kv_heads}.get(weight.kind, 1)
    return _NORM_FLOPS
