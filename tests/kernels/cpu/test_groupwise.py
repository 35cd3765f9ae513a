"""4-bit weights and group scales, against float64 arithmetic on the same codes."""

from dataclasses import replace

import numpy as np
import pytest

from support.cpu_steps import decoder_for, mean_kl, relative_error, run_sequences
from support.plain_ops import nearest_nvfp4, plain_logits
from support.rescaling import KINDS, rescaled, rescalings
from support.specs import BASE, GROUPED_SPECS, coded, random_weights
from support.structures import STRUCTURES
from trtkit.errors import TrtkitError
from trtkit.kernels.cpu import Precision
from trtkit.kernels.cpu.gemm.formats import float32_mode
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.panels import pack_weight
from trtkit.model.formats import BFLOAT16, INT4, INT4_G64, MXFP4, NVFP4, NVFP4_W4A4, WeightFormat
from trtkit.model.weights import Weight, inventory

ROLES = ("attention", "ffn", "head")
TOKENS = np.random.default_rng(0).integers(BASE.vocab_size, size=40).tolist()
ASYMMETRIC = replace(INT4, has_zero_points=True)
# Only a head, with a short last panel, K tile and group.
ONE_GEMM = replace(BASE, hidden_size=592, vocab_size=70, layers=0)


def packed(weights):
    return {name: pack_weight(weight) for name, weight in weights.items()}


def logits_of(spec, weights, tokens, chunks, in_float32=False):
    precision = Precision(spec, packed(weights))
    if in_float32:
        precision.gemms = {name: float32_mode(weights[name]) for name in precision.gemms}
    return run_sequences(decoder_for(spec, weights, threads=1, precision=precision), [tokens], chunks)[0]


def with_head(weight_format, spec=ONE_GEMM):
    weights = random_weights(spec)
    return weights | {"head": coded(weights["head"].dequantized(), weight_format)}


@pytest.mark.parametrize(("in_float32", "tolerance"), [(False, 2e-4), (True, 2e-6)], ids=["fastest", "float32"])
@pytest.mark.parametrize("weight_format", STRUCTURES, ids=str)
def test_a_gemm_is_right_and_the_same_for_any_number_of_rows(weight_format, in_float32, tolerance):
    weights, tokens = with_head(weight_format), [token % 70 for token in range(125)]
    if weight_format.is_integer and weight_format.group_size:
        weights["head"].group_scales[::2, 1::2] *= -1
    whole = logits_of(ONE_GEMM, weights, tokens, [125], in_float32)
    assert relative_error(whole, plain_logits(ONE_GEMM, weights, tokens)) < tolerance
    np.testing.assert_array_equal(logits_of(ONE_GEMM, weights, tokens, range(1, 16), in_float32), whole)


@pytest.mark.parametrize("in_float32", [False, True])
@pytest.mark.parametrize("weight_format", [INT4, NVFP4, MXFP4], ids=str)
def test_every_code_under_any_scale(weight_format, in_float32):
    """Each row has one code and one scale, so that its error cannot hide behind a larger row."""
    scales = {
        "float": [0, -(2.0**-40), 1.001953125, -3e4 * 2**30],
        "e4m3": [0, 2**-9, 7 * 2**-9, 2**-6, 1.875, 448],
        "e8m0": [2.0**-60, 1, 2.0**60],
    }[weight_format.group_scale_type]
    spec = replace(BASE, hidden_size=128, vocab_size=16 * len(scales), layers=0)
    weights = with_head(weight_format, spec)
    weights["embedding"].values[:] = weights["final_norm"].values[:] = 1
    weights["head"].values.view(np.uint8)[:] = np.tile(np.arange(16), len(scales))[:, None]
    weights["head"].group_scales[:] = np.repeat(scales, 16)[:, None]
    found = logits_of(spec, weights, [0] * 6, [5], in_float32)
    np.testing.assert_allclose(found, plain_logits(spec, weights, [0] * 6), rtol=2e-4, atol=0)


@pytest.mark.parametrize(
    ("weight_format", "code", "zero_point"),
    [
        (INT4, -8, None),
        (ASYMMETRIC, -8, 8),
        (ASYMMETRIC, 7, -9),
        (NVFP4, 6, None),
        (MXFP4, -6, None),
        (WeightFormat("int8", group_size=32, has_zero_points=True), 127, -129),
    ],
    ids=str,
)
def test_the_largest_codes_do_not_overflow_their_sums(weight_format, code, zero_point):
    weights, tokens = with_head(weight_format), [0, 1, 2] * 3
    weights["embedding"].values[:] = weights["final_norm"].values[:] = 1
    weights["embedding"].values[1, 128:] = weights["embedding"].values[2, 32:] = 0  # all of the norm in one group
    weights["head"].values[:] = code
    if zero_point:
        weights["head"].zero_points[:] = zero_point
    assert relative_error(logits_of(ONE_GEMM, weights, tokens, [8]), plain_logits(ONE_GEMM, weights, tokens)) < 2e-4


@pytest.mark.parametrize("name", GROUPED_SPECS)
@pytest.mark.parametrize(
    "weight_format", [INT4_G64, NVFP4, replace(INT4_G64, has_input_factors=True, has_group_index=True)], ids=str
)
def test_whole_models_with_parts_of_other_formats(name, weight_format):
    spec = GROUPED_SPECS[name]
    weights = random_weights(spec, code_format=weight_format, roles=ROLES)
    wider = random_weights(spec, code_format="int8")
    weights |= {name: wider[name] for name in ("layers.0.out", "layers.0.ffn.down") if name in wider}
    for stack in (weight for weight in weights.values() if weight.group_index is not None and weight.values.ndim == 3):
        for expert in range(len(stack.values)):  # each has its own
            stack.group_index[expert] = np.roll(stack.group_index[expert], expert)
            stack.input_factors[expert] = np.roll(stack.input_factors[expert], expert)
    error = relative_error(logits_of(spec, weights, TOKENS, [33, 1, 2]), plain_logits(spec, weights, TOKENS))
    assert error < 1e-3


def test_inputs_are_rounded_to_nvfp4():
    # The final norm gives its bias, and the head copies that as it sees it.
    size, scale, rng = 256, 2.0**-8, np.random.default_rng(0)
    spec = replace(BASE, hidden_size=size, vocab_size=size, layers=0, norm="layer")
    inputs = rng.standard_normal((16, 16)) * 2.0 ** np.arange(-22, 10, 2)[:, None]  # from no scale to a saturated one
    inputs[8] = np.array([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2) * np.repeat([scale, -scale], 8)  # ties
    weights = random_weights(spec, "float32")
    weights["final_norm"].values[:] = 0
    weights["final_norm.bias"].values[:] = inputs = inputs.astype(np.float32).ravel()
    ones = np.ones((size, size // 16), np.float32)
    weights["head"] = Weight(np.eye(size).astype(NVFP4.dtype), NVFP4_W4A4, ones[:, 0].copy(), scale, ones)
    expected = nearest_nvfp4(inputs.astype(np.float64), scale)
    np.testing.assert_array_equal(logits_of(spec, weights, [0], [1], in_float32=True)[0], expected)
    assert relative_error(logits_of(spec, weights, [0], [1])[0], expected) < 1e-4

    weights["final_norm.bias"].values[40] = np.nan
    assert np.isnan(logits_of(spec, weights, [0], [1])).all()


def quantized(spec, values, weight_format):
    """With whatever group scales the values call for."""
    weights = {name: Weight.floats(floats.astype(BFLOAT16)) for name, floats in values.items()}
    for name in (name for name, info in inventory(spec).items() if info.role in ("attention", "ffn")):
        powers = 2 ** np.floor(np.log2(np.abs(values[name]).max(1, keepdims=True) / 256))
        if weight_format.is_integer:
            weight = coded(values[name] / powers, weight_format)
            weights[name] = replace(weight, group_scales=weight.group_scales * powers)
        else:
            weights[name] = coded(values[name], weight_format)
    return weights


@pytest.mark.parametrize("weight_format", [INT4_G64, NVFP4], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_badly_scaled_channels_keep_the_kl_under_1e_4(kind, weight_format):
    spec = replace(GROUPED_SPECS["grouped"], logit_scale=3.0)
    values = {name: weight.dequantized() for name, weight in random_weights(spec).items()}
    choices = (lambda at: at % 50 == 7), (lambda at: at < 16), (lambda at: at // 64 == 1)
    for factor in 2.0**6, 2.0**-6, 2.0**12, 2.0**-20:
        for is_chosen in choices:
            changes = rescalings(spec, kind, lambda count: np.where(is_chosen(np.arange(count)), factor, 1.0))  # noqa: B023
            weights = quantized(spec, rescaled(values, changes), weight_format)
            assert mean_kl(plain_logits(spec, weights, TOKENS), logits_of(spec, weights, TOKENS, [38, 1])) < 1e-4


@pytest.mark.parametrize(
    "weight_format", [INT4_G64, NVFP4, NVFP4_W4A4, replace(INT4_G64, has_input_factors=True)], ids=str
)
def test_an_even_model_keeps_integers_throughout(weight_format):
    spec = GROUPED_SPECS["grouped"]
    precision = Precision(spec, packed(random_weights(spec, code_format=weight_format, roles=ROLES)))
    assert {mode.microkernel.takes_codes for mode in precision.gemms.values()} == {host().multiplies_pairs}


def test_input_factors_count_where_they_apply():
    """They take one input far above the rest before it is rounded, and its weights far below."""
    weights = with_head(replace(INT4, has_input_factors=True))
    weights["head"].input_factors[5], weights["head"].values[:, 5] = 1e5, 0
    tokens = list(range(9))
    assert relative_error(logits_of(ONE_GEMM, weights, tokens, [8]), plain_logits(ONE_GEMM, weights, tokens)) < 2e-4


def test_a_gate_and_its_up_projection_must_treat_their_input_alike():
    spec = GROUPED_SPECS["grouped"]
    weights = random_weights(spec, code_format=replace(INT4_G64, has_input_factors=True))
    weights["layers.1.ffn.up"].input_factors[3] *= 2
    with pytest.raises(TrtkitError, match=r"layers\.1\.ffn\.gate to scale"):
        decoder_for(spec, weights)
