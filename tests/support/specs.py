"""Tiny specs that between them use every feature of the decoder, at awkward sizes, with random weights."""

from dataclasses import replace

import numpy as np

from trtkit.model.formats import BFLOAT16, FLOAT8, FORMATS, FP8, INT8, float8_table
from trtkit.model.layers import Experts, GatedDeltaNet, Mamba2, Mla, Rope
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, inventory

BASE = ModelSpec(
    family="test", vocab_size=203, hidden_size=96, layers=2, heads=6, kv_heads=2, head_size=32, ffn_width=168,
    max_positions=256, attention_scale=32**-0.5, rope=Rope(32),
)  # fmt: skip

SPECS = {
    "grouped": BASE,
    "learned": replace(
        BASE, kv_heads=6, positions="learned", rope=None, norm="layer", activation="gelu_tanh", gated=False,
        qkv_bias=True, out_bias=True, ffn_bias=True,
    ),
    "sandwich": replace(
        BASE, block="sandwich", activation="gelu_tanh", qk_norm=True,
        rope=Rope(32, scaling="linear", factor=4), embedding_scale=9.8, attention_softcap=2.0, logit_softcap=3.0,
    ).with_windows((24, 0)).overriding([0], rope=Rope(32, 100.0)),
    "alibi": replace(
        BASE, block="parallel", kv_heads=1, positions="alibi", rope=None, norm="layer", activation="gelu", gated=False,
    ),
    "partial_rope": replace(
        BASE, block="parallel_two_norms", head_size=40, rope=Rope(20, interleaved=True), activation="relu",
        qkv_bias=True, ffn_bias=True,
    ),
    "experts": replace(
        BASE, experts=Experts(6, 2, 72, normalize=False, shared_width=88, shared_gate=True), residual_scale=0.5,
        logit_scale=0.5, rope=Rope(24),
    ),
    "mla": replace(
        BASE, kv_heads=6, head_size=40, rope=Rope(16, interleaved=True), mla=Mla(56, 64, 24, 48),
        experts=Experts(16, 3, 40, scale=2.5, scoring="sigmoid", groups=4, top_groups=2, shared_width=40),
    ).overriding([0], experts=None),
}  # fmt: skip

# With settings that only the CPU kernels have.
CPU_SPECS = {
    "gated_attention": replace(
        BASE, attention_gate=True, qk_norm=True, qkv_bias=True,
        rope=Rope(16, original_length=16, query_scaling_beta=0.3),
    ),
    "sinks": replace(
        BASE, attention_sinks=True, activation="clamped_swiglu", swiglu_limit=1.0, swiglu_alpha=1.5,
        rope=Rope(32, scaling="yarn", factor=4, original_length=64, truncate=False),
        experts=Experts(6, 2, 72, bias=True, router_bias=True),
    ).with_windows((24, 0)),
    "shared_kv": replace(
        BASE, layers=4, block="sandwich", activation="gelu_tanh", qk_norm=True, value_norm=True, embedding_scale=2.0,
        layer_embedding_size=24, layer_scalar=True,
    ).with_windows((24, 0, 24, 0)).overriding([1, 3], kv_heads=1, head_size=72, rope=Rope(72, still_pairs=27))
    .overriding([1], keys_as_values=True).overriding([2], kv_source=0).overriding([3], kv_source=1),
    "experts_beside_dense": replace(
        BASE, block="sandwich",
        experts=Experts(20, 3, 40, shared_width=88, own_norms=True, learned_scales=True, logit_scale=0.5),
    ),
    "half_layers": replace(
        BASE, layers=4, rope=None, activation="relu2", gated=False,
        experts=Experts(37, 5, 40, biased_choice=True, latent_size=56, shared_width=88),
    ).overriding([0, 2], has_ffn=False).overriding([1, 3], has_mixer=False).overriding([1], experts=None),
    "post_ln": replace(SPECS["learned"], block="post_ln", final_norm=False, embedding_size=56),
    "output_norms": replace(BASE, block="output_norms", qk_norm=True, wide_qk_norm=True, norm="layer_no_bias"),
}  # fmt: skip
RECURRENT_SPECS = {
    "delta_net": replace(BASE, layers=3, attention_gate=True).overriding([0, 2], delta_net=GatedDeltaNet(2, 6, 24, 40)),
    "mamba": replace(BASE, layers=3, rope=None)
    .overriding([0], mamba=Mamba2(6, 24, 2, 40, norm_groups=2), has_ffn=False)
    .overriding([2], mamba=Mamba2(4, 32, 1, 16, 3, conv_bias=False, bias=True, min_step=0.4, max_step=1.2)),
}

# Its layers differ in every setting of `SPECS` in which layers can, and have three sizes of window beside none.
UNEVEN = (
    replace(BASE, layers=5)
    .overriding([0], heads=4, kv_heads=4, head_size=24, attention_scale=0.3, rope=Rope(12, 100.0), sliding_window=24)
    .overriding([0], block="sandwich", qk_norm=True, attention_softcap=2.0, activation="gelu_tanh", ffn_width=72)
    .overriding([1], heads=5, kv_heads=1, head_size=72, attention_scale=0.1, rope=None, sliding_window=40)
    .overriding([1], block="parallel", norm="layer", qkv_bias=True, out_bias=True)
    .overriding([1], activation="gelu", gated=False, ffn_bias=True, ffn_width=300)
    .overriding([2], heads=3, kv_heads=3, head_size=40, rope=Rope(16, interleaved=True), mla=Mla(56, 64, 24, 48))
    .overriding([2], experts=Experts(16, 3, 40, scoring="sigmoid", groups=4, top_groups=2, shared_width=40))
    .overriding([3], sliding_window=70, block="parallel_two_norms", activation="relu")
    .overriding([3], experts=Experts(6, 2, 72, normalize=False, shared_width=88, shared_gate=True))
)
# The same without MLA and experts.
UNEVEN_DENSE = UNEVEN.overriding([2, 3], mla=None, experts=None)


# Every matrix has whole groups of 64, and "grouped" and "learned" of 128. The numbers of groups are mostly odd.
_WIDE = replace(BASE, hidden_size=128, heads=4, ffn_width=384)
GROUPED_SPECS = {
    "grouped": _WIDE,
    "learned": replace(SPECS["learned"], hidden_size=128, heads=4, kv_heads=4, ffn_width=384),
    "experts": replace(BASE, hidden_size=192, experts=Experts(6, 2, 64, shared_width=192, shared_gate=True)),
    "mla": replace(
        BASE, hidden_size=128, ffn_width=192, heads=4, kv_heads=4, head_size=40, rope=Rope(16, interleaved=True),
        mla=Mla(64, 64, 24, 48), experts=Experts(8, 3, 64, scoring="sigmoid", shared_width=64),
    ).overriding([0], experts=None),
}  # fmt: skip


def random_weights(spec, float_format="bfloat16", code_format=None, roles=("ffn",), seed=0):
    """Weights by name; matrices in `roles` get `code_format`: a `WeightFormat`, or a name that --quant takes.

    Where its groups do not fit a matrix, that becomes INT8.
    """
    rng = np.random.default_rng(seed)
    weights = {}
    for name, info in inventory(spec).items():
        values = rng.standard_normal(info.shape, np.float32)
        if info.role == "norm" or info.kind in ("delta.norm", "mamba.norm", "scalar", "router.expert_scales"):
            values = 1 + values / 4
        elif info.role == "bias":
            values /= 4
        elif info.role != "embedding" and len(info.shape) > 1:
            values /= info.shape[-1] ** 0.5
        if code_format and info.role in roles:
            own = FORMATS.get(code_format, code_format)
            weights[name] = coded(values, own if own.fits(*info.shape[-2:]) else INT8, seed=len(info.input_group))
        elif info.role == "router":
            weights[name] = Weight.floats(values)
        elif float_format == "bfloat16":
            weights[name] = Weight.floats((values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16))
        else:
            weights[name] = Weight.floats(values.astype(float_format))
    return weights


def coded(values, weight_format, seed=0):
    """A matrix or a stack of them in any format, near `values`. `seed` decides all that belongs to the input.

    Float group scales are exact in float16 and in bfloat16, so that an engine may hold them in either.
    """
    own, rng = weight_format, np.random.default_rng(seed)
    if own in (INT8, FP8):
        return _coded_by_row(values, own)
    *stack, rows, columns = values.shape
    top = {"int8": 127, "fp8": 448, "int4": 7, "fp4": 6}[own.element]
    factors = group_index = scales = group_scales = zero_points = None
    if own.has_input_factors:
        factors = np.tile(rng.integers(4, 17, columns).astype(np.float32) / 8, (*stack, 1))
        values = values / factors[..., None, :]
    if own.granularity != "none":
        amax = np.abs(values).max(-1 if own.granularity == "channel" else (-2, -1), keepdims=True)
        scales = np.broadcast_to(amax[..., 0], (*stack, rows)) / np.float32(top * (448 if own.group_size else 1))
        values = values / scales[..., None]
    if own.group_size:
        group = np.arange(columns, dtype=np.int32) // own.group_size
        if own.has_group_index:
            group = rng.permutation(group)
            group_index = np.tile(group, (*stack, 1))
        amax = np.stack([np.abs(values[..., group == each]).max(-1) for each in range(own.groups(columns))], -1)
        blocks = np.maximum.reduceat(amax, np.arange(0, rows, own.group_rows), axis=-2)
        wanted = np.repeat(blocks, own.group_rows, axis=-2)[..., :rows, :] / top
        group_scales = {
            "float": lambda: wanted.astype(BFLOAT16).astype(np.float16),
            "e4m3": lambda: np.clip(wanted, 2**-9, 448).astype(FLOAT8),
            "e8m0": lambda: 2 ** np.ceil(np.log2(wanted)),
        }[own.group_scale_type]().astype(np.float32)
        values = values / group_scales[..., group]
        if own.has_zero_points:
            zero_points = rng.integers(-2, 3, group_scales.shape).astype(np.float32)
            values = values + zero_points[..., group]
    codes = np.clip(np.rint(values), -top - 1, top).astype(np.int8) if own.is_integer else np.clip(values, -top, top)
    input_scale = {"float": None, "fp8": 2**-5, "nvfp4": 2**-8}[own.activations]
    return Weight(codes.astype(own.dtype), own, scales, input_scale, group_scales, zero_points, factors, group_index)


def _coded_by_row(values, weight_format):
    scales = np.abs(values).max(-1) / np.float32(127 if weight_format == INT8 else 448)
    scaled = values / scales[..., None]
    if weight_format == INT8:
        return Weight(np.rint(scaled).astype(np.int8), INT8, scales)
    magnitudes = np.searchsorted(float8_table()[:126], np.abs(scaled))
    return Weight((magnitudes + 128 * (scaled < 0)).astype(np.uint8).view(FLOAT8), FP8, scales)
