"""The decoder's weights: their names and shapes, and how their values are held."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trtkit.model.spec import ModelSpec

# NumPy has neither type, so arrays hold their bits. No weight is ever an unsigned integer.
BFLOAT16 = np.dtype(np.uint16)
FLOAT8 = np.dtype(np.uint8)

# Only "attention", "ffn" and "head" matrices are ever quantized.
Role = Literal["embedding", "norm", "bias", "router", "mla", "attention", "ffn", "head"]


@dataclass(frozen=True)
class Weight:
    """A tensor's values. With `scales` (float32, one for each row) they are INT8 or FP8 codes."""

    values: NDArray[Any]
    scales: NDArray[np.float32] | None = None
    # A product with this matrix first divides its input by this, rounds that to e4m3, and multiplies it back.
    input_scale: float | None = None

    def dequantized(self) -> NDArray[np.float32]:
        values = to_float32(self.values)
        return values if self.scales is None else values * self.scales[..., None]


@dataclass(frozen=True)
class WeightInfo:
    name: str
    shape: tuple[int, ...]  # matrices are [out, in], and stacks of them [count, out, in]
    role: Role


def total_bytes(weights: Mapping[str, Weight]) -> int:
    """Of their values. A tied head is the embedding itself, and counts once."""
    return sum({id(weight): weight.values.nbytes for weight in weights.values()}.values())


def float8_table() -> NDArray[np.float32]:
    """The value of each e4m3 byte."""
    codes = np.arange(256)
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    magnitude = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    magnitude[codes & 127 == 127] = np.nan
    return np.where(codes < 128, magnitude, -magnitude).astype(np.float32)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    if values.dtype == BFLOAT16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    if values.dtype == FLOAT8:
        return np.take(float8_table(), values)
    return values.astype(np.float32, copy=False)


def inventory(spec: ModelSpec) -> dict[str, WeightInfo]:
    """Every weight that the decoder reads, in order. `head` is listed even where it is tied to `embedding`."""
    weights = [WeightInfo("embedding", (spec.vocab_size, spec.hidden_size), "embedding")]
    if spec.positions == "learned":
        weights.append(WeightInfo("positions", (spec.max_positions, spec.hidden_size), "embedding"))
    for layer in range(spec.layers):
        weights += layer_weights(spec, layer)
    weights += _norm(spec, "final_norm")
    weights.append(WeightInfo("head", (spec.vocab_size, spec.hidden_size), "head"))
    return {weight.name: weight for weight in weights}


def layer_weights(spec: ModelSpec, layer: int) -> Iterator[WeightInfo]:
    prefix, hidden = f"layers.{layer}", spec.hidden_size
    yield from _norm(spec, f"{prefix}.attention_norm")
    yield from _attention(spec, prefix)
    if spec.block != "parallel":
        yield from _norm(spec, f"{prefix}.ffn_norm")
    if experts := spec.experts_of(layer):
        yield WeightInfo(f"{prefix}.router", (experts.count, hidden), "router")
        if experts.scoring == "sigmoid":
            yield WeightInfo(f"{prefix}.router.choice_bias", (experts.count,), "bias")
        yield from _ffn(spec, f"{prefix}.experts", experts.width, stack=(experts.count,))
        if experts.shared_width:
            yield from _ffn(spec, f"{prefix}.shared", experts.shared_width)
        if experts.shared_gate:
            yield WeightInfo(f"{prefix}.shared_gate", (1, hidden), "router")
    else:
        yield from _ffn(spec, f"{prefix}.ffn", spec.ffn_width, bias=spec.ffn_bias)
    if spec.block == "sandwich":
        yield from _norm(spec, f"{prefix}.attention_post_norm")
        yield from _norm(spec, f"{prefix}.ffn_post_norm")


def _attention(spec: ModelSpec, prefix: str) -> Iterator[WeightInfo]:
    hidden, query_width = spec.hidden_size, spec.heads * spec.head_size
    if mla := spec.mla:
        if mla.q_lora_rank:
            yield from _linear(f"{prefix}.query_down", (mla.q_lora_rank, hidden), "attention")
            yield WeightInfo(f"{prefix}.query_norm", (mla.q_lora_rank,), "norm")
        yield from _linear(f"{prefix}.query", (query_width, mla.q_lora_rank or hidden), "attention")
        yield from _linear(f"{prefix}.kv_down", (spec.kv_values_per_token, hidden), "attention")
        yield WeightInfo(f"{prefix}.kv_norm", (mla.kv_lora_rank,), "norm")
        # Each head's key expansion, transposed: it takes queries into the cache's space.
        yield WeightInfo(f"{prefix}.key_up", (spec.heads, mla.kv_lora_rank, mla.qk_nope_head_dim), "mla")
        yield WeightInfo(f"{prefix}.value_up", (spec.heads, mla.v_head_dim, mla.kv_lora_rank), "mla")
        yield from _linear(f"{prefix}.out", (hidden, spec.heads * mla.v_head_dim), "attention", spec.out_bias)
        return
    yield from _linear(f"{prefix}.qkv", (query_width + spec.kv_values_per_token, hidden), "attention", spec.qkv_bias)
    if spec.qk_norm:
        yield WeightInfo(f"{prefix}.query_norm", (spec.head_size,), "norm")
        yield WeightInfo(f"{prefix}.key_norm", (spec.head_size,), "norm")
    yield from _linear(f"{prefix}.out", (hidden, query_width), "attention", spec.out_bias)


def _ffn(
    spec: ModelSpec, name: str, width: int, stack: tuple[int, ...] = (), bias: bool = False
) -> Iterator[WeightInfo]:
    if spec.gated:
        yield from _linear(f"{name}.gate", (*stack, width, spec.hidden_size), "ffn", bias)
    yield from _linear(f"{name}.up", (*stack, width, spec.hidden_size), "ffn", bias)
    yield from _linear(f"{name}.down", (*stack, spec.hidden_size, width), "ffn", bias)


def _linear(name: str, shape: tuple[int, ...], role: Role, bias: bool = False) -> Iterator[WeightInfo]:
    yield WeightInfo(name, shape, role)
    if bias:
        yield WeightInfo(f"{name}.bias", shape[:-1], "bias")


def _norm(spec: ModelSpec, name: str) -> Iterator[WeightInfo]:
    yield WeightInfo(name, (spec.hidden_size,), "norm")
    if spec.norm == "layer":
        yield WeightInfo(f"{name}.bias", (spec.hidden_size,), "bias")
