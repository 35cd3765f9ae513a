"""The decoder's weights: their names, shapes and roles, and their values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import WeightFormat, float_format, to_float32
from trtkit.model.layers import AttentionSpec, FfnSpec, GatedDeltaNet, Mamba2, NormKind
from trtkit.model.row_runs import row_runs
from trtkit.model.spec import ModelSpec

# Only "attention", "ffn" and "head" matrices are ever quantized. "mla" is the two expansions of MLA's cache.
# A recurrent mixer's large projections count as "attention", and its small weights are "conv" and "recurrent".
Role = Literal["embedding", "norm", "bias", "router", "mla", "attention", "ffn", "head", "conv", "recurrent", "other"]
_OF_GROUPS, _OF_COLUMNS = ("group_scales", "zero_points"), ("input_factors", "group_index")


@dataclass(frozen=True)
class Weight:
    """A tensor's values, or some rows of them, with whichever factors its format has.

    `values` has one element an item. Only an engine's are in a kernel's order, and there 4-bit codes are uint8 pairs.
    """

    values: NDArray[Any]
    format: WeightFormat
    scales: NDArray[np.float32] | None = None  # one for each row, or one for all
    input_scale: float | None = None  # of a format that quantizes activations
    group_scales: NDArray[Any] | None = None  # [rows, groups]; float32 outside an engine
    zero_points: NDArray[Any] | None = None  # likewise
    input_factors: NDArray[np.float32] | None = None  # [columns]
    group_index: NDArray[np.int32] | None = None  # [columns]

    def __post_init__(self) -> None:
        own = self.format
        factors = (
            (self.scales, own.granularity != "none"),
            (self.input_scale, own.quantizes_activations),
            (self.group_scales, own.group_size > 0),
            (self.zero_points, own.has_zero_points),
            (self.input_factors, own.has_input_factors),
            (self.group_index, own.has_group_index),
        )
        is_packed = own.bits == 4 and self.values.dtype == np.uint8
        if not (is_packed or self.values.dtype == own.dtype) or any((x is not None) != has for x, has in factors):
            raise ValueError(f"these {self.values.dtype} values and their scales are not a {own} weight")

    @classmethod
    def floats(cls, values: NDArray[Any]) -> Weight:
        return cls(values, float_format(values.dtype))

    def dequantized(self) -> NDArray[np.float32]:
        """The matrix that multiplies a module's input, so with the input factors in it."""
        if self.values.dtype != self.format.dtype:
            raise ValueError("packed codes must be unpacked first")
        floats = to_float32(self.values)
        if self.zero_points is not None:
            floats = floats - self._for_each_column(self.zero_points)
        scales = None if self.scales is None else self.scales[..., None]
        if self.group_scales is not None:
            scales = self._for_each_column(self.group_scales if scales is None else self.group_scales * scales)
        if scales is not None:
            floats = floats * scales
        return floats if self.input_factors is None else floats * self.input_factors[..., None, :]

    def _for_each_column(self, of_groups: NDArray[Any]) -> NDArray[np.float32]:
        if self.group_index is not None:
            return np.take_along_axis(to_float32(of_groups), self.group_index[..., None, :], axis=-1)
        return np.repeat(to_float32(of_groups), self.format.group_size, axis=-1)[..., : self.values.shape[-1]]

    def select(self, rows: slice | NDArray[Any] = slice(None), columns: range | None = None) -> Weight:
        """Some rows of one matrix, by a slice or by indices, and consecutive columns that cut no group."""
        height, width = len(self.values), self.values.shape[-1]
        across, groups, size = slice(None), slice(None), self.format.group_size
        if columns is not None and self.values.ndim > 1 and len(columns) != width:
            across = slice(columns.start, columns.stop)
            if size and not self.format.has_group_index:  # with an index, any column may need any group
                if columns.start % size or (columns.stop % size and columns.stop != width):
                    raise ValueError(f"{columns} cuts a group of {size} columns")
                groups = slice(columns.start // size, self.format.groups(columns.stop))
        return Weight(
            self.values[rows][..., across],
            self.format,
            None if self.scales is None else np.ascontiguousarray(np.broadcast_to(self.scales, height)[rows]),
            self.input_scale,
            None if self.group_scales is None else self.group_scales[rows][:, groups],
            None if self.zero_points is None else self.zero_points[rows][:, groups],
            None if self.input_factors is None else self.input_factors[across],
            None if self.group_index is None else self.group_index[across],
        )


def join_rows(parts: Sequence[Weight]) -> Weight:
    """One matrix from its runs of rows, which must agree in all that belongs to the input."""
    first, *others = parts
    if not others:
        return first
    for part in others:
        same = all(np.array_equal(getattr(part, name), getattr(first, name)) for name in _OF_COLUMNS)
        if not same or (part.format, part.input_scale) != (first.format, first.input_scale):
            raise ValueError("these rows differ in their format or in how they treat their input")
    return _joined([part.select() for part in parts], ("values", "scales", *_OF_GROUPS), axis=0)


def join_columns(parts: Sequence[Weight]) -> Weight:
    """The inverse of selecting columns."""
    of_groups = () if parts[0].format.has_group_index else _OF_GROUPS
    return _joined(parts, ("values", *of_groups, *_OF_COLUMNS), axis=-1)


def _joined(parts: Sequence[Weight], fields: Iterable[str], axis: int) -> Weight:
    if len(parts) == 1:
        return parts[0]
    present = [name for name in fields if getattr(parts[0], name) is not None]
    joined: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts], axis) for name in present}
    return replace(parts[0], **joined)


@dataclass(frozen=True)
class WeightInfo:
    """What a weight is. Its `name` is only a key, and nothing takes it apart."""

    kind: str  # the same in every layer, such as "ffn.gate"
    shape: tuple[int, ...]  # matrices are [out, in], and stacks of them [count, out, in]
    role: Role
    layer: int | None = None
    routed: bool = False  # a stack of routed experts
    in_float32: bool = False  # whatever the model's dtype, as rounding it would change which experts are chosen
    transposed: bool = False  # Hugging Face's files hold each of its matrices as [in, out]
    bias_of: WeightInfo | None = None
    # Of a matrix: the kind of the one that leads those with the same input. They are fused at run time.
    input_kind: str | None = None
    # Of an FFN matrix: the smallest unit that can have a format of its own: gate and up, down, or routed experts.
    part_kind: str | None = None
    row_parallel: bool = False  # tensor parallelism splits its columns
    shares_scale: bool = False  # all the matrices of this stack have one tensor scale
    centered: bool = False  # of a norm: it subtracts the mean, as a layer norm does

    @property
    def name(self) -> str:
        return weight_name(self.kind, self.layer)

    @property
    def is_multiplied(self) -> bool:
        """Whether a GEMM reads it. Tables, convolutions and the biases of experts have two axes too."""
        return len(self.shape) > 1 and self.role not in ("embedding", "conv", "bias")

    @property
    def input_group(self) -> str:
        """The same for matrices that multiply one input, and so share its scale and any per-tensor weight scale."""
        return weight_name(self.input_kind or self.kind, self.layer)

    @property
    def part_name(self) -> str:
        """The same for matrices that must have one format: QKV, gate and up, or all of a layer's routed experts."""
        return weight_name(self.part_kind, self.layer) if self.part_kind else self.input_group

    @property
    def stack_shape(self) -> tuple[int, int, int]:
        """[matrices, rows, columns]. A vector is one column."""
        shape = self.shape if len(self.shape) > 1 else (*self.shape, 1)
        return math.prod(shape[:-2]), shape[-2], shape[-1]

    def row_runs(self, *, multiple: int = 1, in_cache: bool = False) -> Iterator[range]:
        """The rows of one of its matrices, a run at a time. One that is stored transposed comes whole."""
        _, height, width = self.stack_shape
        return row_runs(height, width, multiple=height if self.transposed else multiple, in_cache=in_cache)


def weight_name(kind: str, layer: int | None) -> str:
    return kind if layer is None else f"layers.{layer}.{kind}"


def total_bytes(weights: Mapping[str, Weight]) -> int:
    """Of their values. A tied head is the embedding itself, and counts once."""
    return sum({id(weight): weight.values.nbytes for weight in weights.values()}.values())


def by_layer(weights: Iterable[WeightInfo]) -> dict[int, list[WeightInfo]]:
    """Those that belong to a layer, in their order."""
    layers: dict[int, list[WeightInfo]] = {}
    for weight in weights:
        if weight.layer is not None:
            layers.setdefault(weight.layer, []).append(weight)
    return layers


def inventory(spec: ModelSpec) -> dict[str, WeightInfo]:
    """Every weight that the decoder reads, in order. `head` is listed even where it is tied to `embedding`."""
    hidden, embedded = spec.hidden_size, spec.embedding_size or spec.hidden_size
    weights = [WeightInfo("embedding", (spec.vocab_size, embedded), "embedding")]
    if spec.embedding_size:
        weights.append(WeightInfo("project_in", (hidden, embedded), "other"))
    if spec.positions == "learned":
        weights.append(WeightInfo("positions", (spec.max_positions, hidden), "embedding"))
    if size := spec.layer_embedding_size:
        weights.append(WeightInfo("layer_embedding", (spec.vocab_size, spec.layers * size), "embedding"))
        weights.append(WeightInfo("layer_embedding_in", (spec.layers * size, hidden), "other"))
        weights.append(WeightInfo("layer_embedding_norm", (size,), "norm"))
    for layer in range(spec.layers):
        weights += layer_weights(spec, layer)
    if spec.final_norm:
        weights += _norm("final_norm", None, hidden, spec.norm)
    if spec.embedding_size:
        weights.append(WeightInfo("project_out", (embedded, hidden), "other"))
    weights.append(WeightInfo("head", (spec.vocab_size, embedded), "head"))
    return {weight.name: weight for weight in weights}


def layer_weights(spec: ModelSpec, layer: int) -> Iterator[WeightInfo]:
    own, hidden = spec.layer_specs[layer], spec.hidden_size
    if own.mixer and own.block != "output_norms":
        yield from _norm("attention_norm", layer, hidden, own.norm)
    match own.mixer:
        case AttentionSpec():
            yield from _attention(own.mixer, layer, hidden)
        case GatedDeltaNet():
            yield from _delta_net(own.mixer, layer, hidden)
        case Mamba2():
            yield from _mamba(own.mixer, layer, hidden)
    if own.ffn:
        if own.block not in ("parallel", "output_norms"):
            yield from _norm("ffn_norm", layer, hidden, own.norm)
        yield from _feed_forward(own.ffn, layer, hidden)
    if own.block in ("sandwich", "output_norms"):
        for kind, half in ("attention_post_norm", own.mixer), ("ffn_post_norm", own.ffn):
            yield from _norm(kind, layer, hidden, own.norm) if half else ()
    if size := spec.layer_embedding_size:
        yield WeightInfo("embedding_gate", (size, hidden), "other", layer)
        yield WeightInfo("embedding_out", (hidden, size), "other", layer)
        yield from _norm("embedding_post_norm", layer, hidden, own.norm)
    if spec.layer_scalar:
        yield WeightInfo("scalar", (1,), "other", layer)


def _attention(attention: AttentionSpec, layer: int, hidden: int) -> Iterator[WeightInfo]:
    heads, cached = attention.heads, attention.cache.elements_per_token
    query_width = out_width = heads * attention.head_size
    if mla := attention.mla:
        if mla.q_lora_rank:
            yield WeightInfo("query_down", (mla.q_lora_rank, hidden), "attention", layer, input_kind="kv_down")
            yield WeightInfo("query_norm", (mla.q_lora_rank,), "norm", layer)
        yield WeightInfo("query", (query_width, mla.q_lora_rank or hidden), "attention", layer)
        yield WeightInfo("kv_down", (cached, hidden), "attention", layer)
        yield WeightInfo("kv_norm", (mla.kv_lora_rank,), "norm", layer)
        # Each head's key expansion, transposed: it takes queries into the cache's space.
        yield WeightInfo("key_up", (heads, mla.kv_lora_rank, mla.qk_nope_head_dim), "mla", layer, transposed=True)
        yield WeightInfo("value_up", (heads, mla.v_head_dim, mla.kv_lora_rank), "mla", layer)
        out_width = heads * mla.v_head_dim
    else:
        qkv = WeightInfo("qkv", (sum(attention.qkv_heads) * attention.head_size, hidden), "attention", layer)
        yield from _with_bias(qkv, attention.qkv_bias)
        for kind, count in zip(("query_norm", "key_norm"), attention.qkv_heads, strict=False):
            if attention.qk_norm and count:
                yield WeightInfo(kind, (attention.head_size * (count if attention.wide_qk_norm else 1),), "norm", layer)
    if attention.sinks:
        yield WeightInfo("sinks", (heads,), "other", layer)
    out = WeightInfo("out", (hidden, out_width), "attention", layer, row_parallel=True)
    yield from _with_bias(out, attention.out_bias)


def _delta_net(net: GatedDeltaNet, layer: int, hidden: int) -> Iterator[WeightInfo]:
    """`qkvz` has all the queries, then the keys, the values and the gates. `ba` has every head's b, then every a."""
    yield WeightInfo("delta.qkvz", (net.conv_width + net.value_width, hidden), "attention", layer)
    yield WeightInfo("delta.ba", (2 * net.value_heads, hidden), "recurrent", layer)
    yield WeightInfo("delta.conv", (net.conv_width, net.conv_size), "conv", layer)
    for kind in "delta.a_log", "delta.dt_bias":
        yield WeightInfo(kind, (net.value_heads,), "recurrent", layer, in_float32=True)
    yield WeightInfo("delta.norm", (net.value_size,), "recurrent", layer)
    yield WeightInfo("delta.out", (hidden, net.value_width), "attention", layer, row_parallel=True)


def _mamba(mamba: Mamba2, layer: int, hidden: int) -> Iterator[WeightInfo]:
    """`in` has the gates, then x, B and C, then each head's time step."""
    outputs = mamba.value_width + mamba.conv_width + mamba.heads
    yield from _with_bias(WeightInfo("mamba.in", (outputs, hidden), "attention", layer), mamba.bias)
    yield from _with_bias(WeightInfo("mamba.conv", (mamba.conv_width, mamba.conv_size), "conv", layer), mamba.conv_bias)
    for kind in "mamba.a_log", "mamba.dt_bias", "mamba.d":
        yield WeightInfo(kind, (mamba.heads,), "recurrent", layer, in_float32=True)
    yield WeightInfo("mamba.norm", (mamba.value_width,), "recurrent", layer)
    out = WeightInfo("mamba.out", (hidden, mamba.value_width), "attention", layer, row_parallel=True)
    yield from _with_bias(out, mamba.bias)


def _feed_forward(ffn: FfnSpec, layer: int, hidden: int) -> Iterator[WeightInfo]:
    if not (experts := ffn.experts):
        for matrix in _mlp("ffn", layer, hidden, ffn.width, ffn.gated):
            yield from _with_bias(matrix, ffn.bias)
        return
    router = WeightInfo("router", (experts.count, hidden), "router", layer, in_float32=True)
    yield from _with_bias(router, experts.router_bias)
    if experts.has_choice_bias:
        yield WeightInfo("router.choice_bias", (experts.count,), "bias", layer, in_float32=True)
    if experts.learned_scales:
        yield WeightInfo("router.expert_scales", (experts.count,), "other", layer)
    if experts.latent_size:
        yield WeightInfo("to_latent", (experts.latent_size, hidden), "ffn", layer)
    for matrix in _mlp("experts", layer, experts.latent_size or hidden, experts.width, ffn.gated):
        stack = replace(matrix, shape=(experts.count, *matrix.shape), routed=True, part_kind="experts")
        yield from _with_bias(stack, experts.bias)
    if experts.latent_size:
        yield WeightInfo("from_latent", (hidden, experts.latent_size), "ffn", layer)
    if experts.shared_width:
        yield from _mlp("shared", layer, hidden, experts.shared_width, ffn.gated)
    if experts.shared_gate:
        yield WeightInfo("shared_gate", (1, hidden), "router", layer)
    if experts.own_norms:
        kinds = ["router_norm", "experts_norm", "experts_post_norm"] + ["shared_post_norm"] * bool(experts.shared_width)
        yield from (WeightInfo(kind, (hidden,), "norm", layer) for kind in kinds)


def _mlp(module: str, layer: int, hidden: int, width: int, gated: bool) -> Iterator[WeightInfo]:
    up, gate_up, down = f"{module}.up", f"{module}.gate_up", f"{module}.down"
    if gated:
        yield WeightInfo(f"{module}.gate", (width, hidden), "ffn", layer, input_kind=up, part_kind=gate_up)
    yield WeightInfo(up, (width, hidden), "ffn", layer, part_kind=gate_up)
    yield WeightInfo(down, (hidden, width), "ffn", layer, part_kind=down, row_parallel=True)


def _norm(kind: str, layer: int | None, hidden: int, norm: NormKind) -> Iterator[WeightInfo]:
    return _with_bias(WeightInfo(kind, (hidden,), "norm", layer, centered=norm != "rms"), norm == "layer")


def _with_bias(weight: WeightInfo, bias: bool) -> Iterator[WeightInfo]:
    yield weight
    if bias:
        shape = weight.shape[:-1] or weight.shape  # a stack has one for each of its matrices
        plain = WeightInfo(f"{weight.kind}.bias", shape, "bias", weight.layer, bias_of=weight)
        yield replace(plain, routed=weight.routed, in_float32=weight.in_float32)
