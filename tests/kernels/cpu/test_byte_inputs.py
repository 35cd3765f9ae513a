"""Where 4-bit weights meet inputs of 8 bits, and what that costs."""

from dataclasses import replace

import numpy as np
import pytest

from support.cpu_steps import decoder_for, mean_kl, run_sequences
from support.plain_ops import plain_logits
from support.rescaling import rescaled, rescalings
from support.specs import GROUPED_SPECS, coded, random_weights
from trtkit.kernels.cpu import Precision, precision
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.panels import pack_weight
from trtkit.model.formats import INT4_G64, MXFP4, NVFP4
from trtkit.model.weights import Weight, inventory

pytestmark = pytest.mark.skipif(not host().multiplies_pairs, reason="the instructions are AVX2's")

DENSE = GROUPED_SPECS["grouped"]
# Every token takes all the experts, so that no near tie can tip.
EXPERTS = replace(GROUPED_SPECS["experts"], experts=replace(GROUPED_SPECS["experts"].experts, top_k=6))
TOKENS = np.random.default_rng(0).integers(DENSE.vocab_size, size=40).tolist()
SHARE_OF_KL = 0.02


@pytest.fixture(autouse=True)
def small_matrices_count(monkeypatch):
    monkeypatch.setattr(precision, "FEWEST_BYTE_WEIGHTS", 0)


def float_values(spec):
    return {name: weight.dequantized() for name, weight in random_weights(spec).items()}


def stored(spec, values, weight_format=None):
    roles = ("attention", "ffn") if weight_format else ()
    return {
        name: coded(values[name], weight_format) if info.role in roles else Weight.floats(values[name])
        for name, info in inventory(spec).items()
    }


def in_bytes(spec, weights):
    gemms = Precision(spec, {name: pack_weight(weight) for name, weight in weights.items()}).gemms
    return {name for name, mode in gemms.items() if mode.byte_quantizer}


def logits_of(spec, weights, chunks=(38, 1), threads=1):
    return run_sequences(decoder_for(spec, weights, threads), [TOKENS], chunks)[0]


def share_of_kl(spec, values, weights):
    expected = plain_logits(spec, weights, TOKENS)
    return mean_kl(expected, logits_of(spec, weights)) / mean_kl(
        plain_logits(spec, stored(spec, values), TOKENS), expected
    )


@pytest.mark.parametrize(
    ("spec", "weight_format"),
    [
        (DENSE, NVFP4),
        (DENSE, replace(INT4_G64, has_input_factors=True, has_group_index=True)),
        (EXPERTS, INT4_G64),
        (EXPERTS, MXFP4),
    ],
    ids=["nvfp4", "int4-awq-actorder", "int4-experts", "mxfp4-experts"],
)
def test_bytes_add_little_to_the_kl_and_depend_on_no_batch(spec, weight_format):
    values = float_values(spec)
    weights = stored(spec, values, weight_format)
    assert {"layers.0.qkv", "layers.0.out", "layers.1.qkv"} < in_bytes(spec, weights)
    assert share_of_kl(spec, values, weights) < SHARE_OF_KL / 2
    np.testing.assert_array_equal(logits_of(spec, weights, [1, 2, 3, 4, 5, 7, 13], 3), logits_of(spec, weights, [40]))


@pytest.mark.parametrize("kind", ["norm", "up", "value"])
def test_outlier_channels_keep_the_share_of_the_kl(kind):
    for factor in 3, 8, 64, 1 / 64:
        changes = rescalings(DENSE, kind, lambda count: np.where(np.arange(count) % 25 == 7, factor, 1.0))  # noqa: B023
        values = rescaled(float_values(DENSE), changes)
        assert share_of_kl(DENSE, values, stored(DENSE, values, INT4_G64)) < SHARE_OF_KL


def test_only_what_outliers_reach_keeps_16_bits():
    values = float_values(DENSE)
    changes = rescalings(DENSE, "up", lambda count: np.where(np.arange(count) % 25 == 7, 16, 1.0), layers=[1])
    even, uneven = (in_bytes(DENSE, stored(DENSE, each, INT4_G64)) for each in (values, rescaled(values, changes)))
    assert (len(even), even - uneven) == (8, {"layers.1.ffn.down"})


def test_tuned_matrices_that_feed_attention_keep_16_bits():
    weights = stored(DENSE, float_values(DENSE), INT4_G64)
    untuned = in_bytes(DENSE, weights)
    for weight in (weight for weight in weights.values() if weight.group_scales is not None):
        weight.group_scales[:, ::2] *= -1
    assert untuned - in_bytes(DENSE, weights) == {"layers.0.qkv", "layers.1.qkv"}
