"""How large each channel of a model's activations is, estimated from a sample of its weights.

A channel can be scaled up where it is made and down where it is used, which leaves the model the same but starves its
neighbours of bits wherever they share a scale. These estimates follow such a rescaling exactly. They take every input
of a norm to be alike, so they do not see the outliers that only text brings out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import to_float32
from trtkit.model.layers import Mla
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory, weight_name

Floats = NDArray[np.float32]
# Gives some rows and the first columns of a matrix, or of the first of a stack, by its name. A vector comes whole.
Reader = Callable[[str, slice, slice], Weight]

ALL = slice(None)
SAMPLED_ROWS = 8  # in each of two places
SAMPLED_COLUMNS = 32
_OF_ROWS = ("values", "scales", "group_scales", "zero_points")


class Channels(NamedTuple):
    """Each channel varies around a fixed bias."""

    variance: Floats
    bias: Floats

    @property
    def mean_square(self) -> Floats:
        return self.variance + self.bias * self.bias


class Heads(NamedTuple):
    """What a layer's attention works on before RoPE, each as [KV heads, channels]."""

    queries: Floats  # mean squares, averaged over the query heads that share a KV head
    keys: Channels
    values: Channels
    readout: Floats  # the mean square of the weights that read each channel of the values


class Magnitudes:
    def __init__(self, spec: ModelSpec, read: Reader) -> None:
        self.spec, self._read = spec, read
        self.inventory = inventory(spec)
        self._known: dict[str, Channels] = {}

    def rows_of(self, matrix: str) -> Weight:
        """A few whole rows: the first, and some from further on, which in QKV are not queries."""
        height = self.inventory[matrix].shape[-2]
        starts = 0, (height - 1) * 31 // 32 // SAMPLED_ROWS * SAMPLED_ROWS
        first, second = (self._read(matrix, slice(start, start + SAMPLED_ROWS), ALL) for start in starts)
        # `join_rows` checks that rows belong together, which would add a quarter to the time that opening spends here.
        present = [name for name in _OF_ROWS if getattr(first, name) is not None]
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(first, name), getattr(second, name)]) for name in present
        }
        return replace(first, **joined)

    def input_of(self, matrix: str) -> Channels:
        """For the head, the matrices of a dense FFN, and those of attention but for MLA's expansions and output."""
        kind, layer = self.inventory[matrix].kind, self.inventory[matrix].layer
        if layer is None:
            return self._normed("final_norm")
        own = self.spec.layer_specs[layer]
        attention = self.spec.attention(layer)
        match kind:
            case "query" if attention.mla and attention.mla.q_lora_rank:
                return self._normed(weight_name("query_norm", layer))
            case "qkv" | "query" | "query_down" | "kv_down":
                return self._normed(weight_name("attention_norm", layer))
            case "out" if not attention.mla:
                group, values = attention.heads // attention.kv_heads, self._split_qkv(layer)[2]
                return Channels(*(np.repeat(part, group, axis=0).ravel() for part in values))
            case "ffn.gate" | "ffn.up":
                return self._normed(weight_name("attention_norm" if own.block == "parallel" else "ffn_norm", layer))
            case "ffn.down":
                # An activation function is taken to be linear.
                hidden = self.output_of(weight_name("ffn.up", layer)).mean_square
                if self.spec.ffn(layer).gated:
                    hidden = hidden * self.output_of(weight_name("ffn.gate", layer)).mean_square
                return _unbiased(hidden)
        raise ValueError(f"the input of {matrix} cannot be estimated")

    def output_of(self, matrix: str) -> Channels:
        """Of every row, from the first few columns."""
        if matrix not in self._known:
            inputs = self.input_of(matrix).mean_square
            sample = self._read(matrix, ALL, slice(SAMPLED_COLUMNS))
            sampled = inputs[:SAMPLED_COLUMNS]
            variance = np.square(sample.dequantized()) @ (sampled * np.float32(len(inputs) / len(sampled)))
            self._known[matrix] = Channels(variance, self._bias(matrix))
        return self._known[matrix]

    def heads(self, layer: int) -> Heads:
        attention, prefix = self.spec.attention(layer), f"layers.{layer}"
        if attention.mla:
            return self._mla_heads(prefix, attention.mla, attention.head_size)
        biased_queries, keys, values = self._split_qkv(layer)
        queries = biased_queries.mean_square
        if attention.qk_norm:
            queries = self._head_normed(queries, f"{prefix}.query_norm")
            keys = _unbiased(self._head_normed(keys.mean_square, f"{prefix}.key_norm"))
        by_kv_head = attention.kv_heads, -1, attention.head_size
        readout = self._column_squares(f"{prefix}.out")
        return Heads(queries.reshape(by_kv_head).mean(1), keys, values, readout.reshape(by_kv_head).mean(1))

    def _mla_heads(self, prefix: str, mla: Mla, head_size: int) -> Heads:
        """The first head stands for all. Its key is the compressed channels, and then the rotary ones."""
        rank, nope = mla.kv_lora_rank, mla.qk_nope_head_dim
        query = self.output_of(f"{prefix}.query").mean_square[:head_size]
        absorbed = np.square(self._read(f"{prefix}.key_up", ALL, ALL).dequantized()) @ query[:nope]
        compressed = self._normed(f"{prefix}.kv_norm").mean_square
        keys = np.concatenate([compressed, self.output_of(f"{prefix}.kv_down").mean_square[rank:]])
        value_up = np.square(self._read(f"{prefix}.value_up", ALL, ALL).dequantized())
        readout = self._column_squares(f"{prefix}.out")[: len(value_up)] @ value_up
        queries = np.concatenate([absorbed, query[nope:]])
        return Heads(queries[None], _unbiased(keys[None]), _unbiased(compressed[None]), readout[None])

    def _split_qkv(self, layer: int) -> list[Channels]:
        attention, qkv = self.spec.attention(layer), self.output_of(weight_name("qkv", layer))
        variance, bias = (part.reshape(-1, attention.head_size) for part in qkv)
        parts = slice(attention.heads), slice(attention.heads, -attention.kv_heads), slice(-attention.kv_heads, None)
        return [Channels(variance[heads], bias[heads]) for heads in parts]

    def _normed(self, norm: str) -> Channels:
        if norm not in self._known:
            self._known[norm] = Channels(np.square(self._vector(norm)), self._bias(norm))
        return self._known[norm]

    def _head_normed(self, squares: Floats, norm: str) -> Floats:
        mean_squares: Floats = squares.mean(-1, keepdims=True) + self.spec.norm_eps
        return squares / mean_squares * self._normed(norm).variance

    def _column_squares(self, matrix: str) -> Floats:
        squares: Floats = np.square(self.rows_of(matrix).dequantized()).mean(0)
        return squares

    def _bias(self, owner: str) -> Floats:
        name = f"{owner}.bias"
        return self._vector(name) if name in self.inventory else np.zeros(self.inventory[owner].shape[0], np.float32)

    def _vector(self, name: str) -> Floats:
        return to_float32(self._read(name, ALL, ALL).values)


def _unbiased(variance: Floats) -> Channels:
    return Channels(variance, np.zeros_like(variance))


def in_range(*mean_squares: Floats) -> bool:
    """Whether kernels can square such values in float32, with room to spare. Not if one is NaN."""
    return all(1e-20 < squares.max() < 1e20 for squares in mean_squares)


def over_budget(noises: Sequence[float], mean: float, most: float) -> list[int]:
    """The fewest places to leave out so that the rest stay within `most` each, and within `mean` on average."""
    values = np.nan_to_num(np.array(noises, np.float64), nan=np.inf)
    order = np.argsort(values, kind="stable")
    with np.errstate(over="ignore"):
        too_much = (values[order] > most) | (np.cumsum(values[order]) > mean * len(values))
    return sorted(order[too_much].tolist())
