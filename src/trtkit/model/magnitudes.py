"""How large each channel of a model's activations is, estimated from a sample of its weights.

A channel can be scaled up where it is made and down where it is used, which leaves the model the same but starves its
neighbours of bits wherever they share a scale. These estimates follow such a rescaling exactly. They take every input
of a norm to be alike, so they do not see the outliers that only text brings out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import to_float32
from trtkit.model.layers import AttentionSpec, GatedDeltaNet, Mla
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory, layer_weights, weight_name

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
        self._residuals: list[Channels] = []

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
        """For any matrix that a GEMM reads. The first of a stack stands for all."""
        spec, kind, layer = self.spec, self.inventory[matrix].kind, self.inventory[matrix].layer
        if layer is not None:
            is_of_mixer = self.inventory[matrix].role in ("attention", "mla", "recurrent")
            return self._mixer_input(kind, layer) if is_of_mixer else self._ffn_input(kind, layer)
        match kind:
            case "project_in":
                return self._token_embeddings()
            case "layer_embedding_in":
                return self._residual(0)
            case "head" if spec.embedding_size:
                return self.output_of("project_out")
        return self._normed("final_norm") if spec.final_norm else self._residual(2 * spec.layers)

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
        """Of a layer with a KV cache. Its queries and readout are the means over the layers that read that cache."""
        attention, prefix = self.spec.attention(layer), f"layers.{layer}"
        if attention.mla:
            return self._mla_heads(prefix, attention.mla, attention.head_size)
        keys = self._split_qkv(layer)[1]
        if attention.qk_norm:
            keys = _unbiased(self._head_normed(keys.mean_square, f"{prefix}.key_norm"))
        queries, readouts, by_kv_head = [], [], (attention.kv_heads, -1, attention.head_size)
        for reader in self.spec.readers_of(layer):
            own, squares = self.spec.attention(reader), self._split_qkv(reader)[0].mean_square
            if own.qk_norm:
                squares = self._head_normed(squares, weight_name("query_norm", reader))
            queries.append(squares.reshape(by_kv_head).mean(1) * (own.scale / attention.scale) ** 2)
            readouts.append(self._column_squares(weight_name("out", reader)).reshape(by_kv_head).mean(1))
        return Heads(_mean(queries), keys, self._values(layer), _mean(readouts))

    def _mixer_input(self, kind: str, layer: int) -> Channels:
        own, prefix = self.spec.layer_specs[layer].mixer, f"layers.{layer}"
        match kind, own:
            case "query", AttentionSpec(mla=Mla(q_lora_rank=rank)) if rank:
                return self._normed(f"{prefix}.query_norm")
            case "key_up", AttentionSpec(mla=Mla(qk_nope_head_dim=width)):
                return _unbiased(self.output_of(f"{prefix}.query").mean_square[:width])
            case "value_up", _:
                return self._normed(f"{prefix}.kv_norm")
            case "out", AttentionSpec(mla=Mla(), heads=heads):
                return _unbiased(np.tile(self.output_of(f"{prefix}.value_up").mean_square, heads))
            case "out", AttentionSpec(heads=heads, kv_heads=kv_heads, kv_source=source):
                values = self._values(layer if source is None else source)
                return Channels(*(np.repeat(part, heads // kv_heads, axis=0).ravel() for part in values))
            case "delta.out", GatedDeltaNet(value_heads=heads, conv_width=first_gate):
                gates = self.output_of(f"{prefix}.delta.qkvz").mean_square[first_gate:]
                return _unbiased(np.tile(self._normed(f"{prefix}.delta.norm").variance, heads) * gates)
            case "mamba.out", _:
                return self._normed(f"{prefix}.mamba.norm")
        return self._half_input(layer, "attention")

    def _ffn_input(self, kind: str, layer: int) -> Channels:
        """Or that of a matrix of the layer's embedding. But for "relu2", an activation is taken to be linear."""
        experts, prefix = self.spec.layer_specs[layer].experts, f"layers.{layer}"
        match kind:
            case "ffn.down" | "shared.down" | "experts.down":
                ffn, module = self.spec.ffn(layer), f"{prefix}.{kind.removesuffix('.down')}"
                parts = [self.output_of(f"{module}.{x}").mean_square for x in ("gate", "up")[not ffn.gated :]]
                if ffn.activation == "relu2":
                    parts.append(parts[0])
                elif ffn.activation == "clamped_swiglu":
                    parts = [np.minimum(part, ffn.swiglu_limit**2) + one for one, part in enumerate(parts)]
                return _unbiased(reduce(np.multiply, parts))
            case "experts.gate" | "experts.up" if experts and experts.latent_size:
                return self.output_of(f"{prefix}.to_latent")
            case "experts.gate" | "experts.up" | "to_latent" if experts and experts.own_norms:
                return self._normed(f"{prefix}.experts_norm")
            case "router" if experts and experts.own_norms:
                return self._normed(f"{prefix}.router_norm")
            case "from_latent":
                return self.output_of(f"{prefix}.experts.down")
            case "embedding_gate":
                return self._residual(2 * layer + 2)
            case "embedding_out":
                table = self._column_squares("layer_embedding").reshape(self.spec.layers, -1)[layer]
                embedded = (self._normed("layer_embedding_norm").variance + table * len(table)) / 2
                return _unbiased(self.output_of(f"{prefix}.embedding_gate").mean_square * embedded)
        return self._half_input(layer, "attention" if self.spec.layer_specs[layer].block == "parallel" else "ffn")

    def _half_input(self, layer: int, half: str) -> Channels:
        if self.spec.layer_specs[layer].block in ("output_norms", "post_ln"):
            return self._residual(2 * layer + (half == "ffn"))
        return self._normed(weight_name(f"{half}_norm", layer))

    def _residual(self, halves: int) -> Channels:
        """After so many mixers and FFNs, absent ones included. Per-layer embeddings and scalars are left out."""
        if not self._residuals:
            first = self.output_of("project_in") if self.spec.embedding_size else self._token_embeddings()
            positions = self._column_squares("positions") if self.spec.positions == "learned" else 0
            self._residuals.append(_unbiased(first.mean_square + positions))
        while len(self._residuals) <= halves:
            self._residuals.append(self._after_half(*divmod(len(self._residuals) - 1, 2)))
        return self._residuals[halves]

    def _after_half(self, layer: int, is_ffn: int) -> Channels:
        own, before = self.spec.layer_specs[layer], self._residuals[-1]
        half = "ffn" if is_ffn else "attention"
        if not (own.ffn if is_ffn else own.mixer):
            return before
        if own.block == "post_ln":
            return self._normed(weight_name(f"{half}_norm", layer))
        if own.block in ("sandwich", "output_norms"):
            update = self._normed(weight_name(f"{half}_post_norm", layer))
        else:
            *_, last = (x for x in layer_weights(self.spec, layer) if x.role == half)
            update = self.output_of(last.name)
        scale = self.spec.residual_scale
        return Channels(before.variance + update.variance * scale**2, before.bias + update.bias * scale)

    def _token_embeddings(self) -> Channels:
        return _unbiased(self._column_squares("embedding") * self.spec.embedding_scale**2)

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
        bounds = pairwise(accumulate(attention.qkv_heads, initial=0))
        return [Channels(variance[start:end], bias[start:end]) for start, end in bounds]

    def _values(self, layer: int) -> Channels:
        attention = self.spec.attention(layer)
        values = self._split_qkv(layer)[1 if attention.keys_as_values else 2]
        if not attention.value_norm:
            return values
        mean_squares = values.mean_square.mean(-1, keepdims=True) + self.spec.norm_eps
        return Channels(values.variance / mean_squares, values.bias / np.sqrt(mean_squares))

    def _normed(self, norm: str) -> Channels:
        if norm not in self._known:
            self._known[norm] = Channels(np.square(self._vector(norm)), self._bias(norm))
        return self._known[norm]

    def _head_normed(self, squares: Floats, norm: str) -> Floats:
        """`squares` is [heads, channels], and the norm is over one head or over all."""
        weights = self._normed(norm).variance
        rows = squares.reshape(-1, len(weights))
        normed: Floats = rows / (rows.mean(-1, keepdims=True) + self.spec.norm_eps) * weights
        return normed.reshape(squares.shape)

    def _column_squares(self, matrix: str) -> Floats:
        squares: Floats = np.square(self.rows_of(matrix).dequantized()).mean(0)
        return squares

    def _bias(self, owner: str) -> Floats:
        name, rows = f"{owner}.bias", self.inventory[owner].stack_shape[1]
        return self._vector(name).ravel()[:rows] if name in self.inventory else np.zeros(rows, np.float32)

    def _vector(self, name: str) -> Floats:
        return to_float32(self._read(name, ALL, ALL).values)


def _unbiased(variance: Floats) -> Channels:
    return Channels(variance, np.zeros_like(variance))


def _mean(arrays: Sequence[Floats]) -> Floats:
    return sum(arrays[1:], arrays[0]) / np.float32(len(arrays))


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
