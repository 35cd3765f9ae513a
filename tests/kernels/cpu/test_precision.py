"""16-bit integers keep the KL under 1e-4 however a model's channels are rescaled."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from support.cpu_steps import decoder_for, mean_kl, run_sequences
from support.plain_ops import plain_logits
from support.rescaling import KINDS, rescaled, rescalings
from support.specs import BASE, SPECS, random_weights
from trtkit.kernels.cpu import Precision
from trtkit.kernels.cpu.gemm import formats
from trtkit.kernels.cpu.jit.target import HostCpu
from trtkit.kernels.panels import pack_weight
from trtkit.model.formats import BFLOAT16, FLOAT8, FP8, INT8
from trtkit.model.weights import Weight, inventory

KL_LIMIT = 1e-4
TOKENS = np.random.default_rng(0).integers(BASE.vocab_size, size=40).tolist()
# Logits as spread out as a trained model's, so that errors count as much. The FFN spans two K tiles.
PLAIN = replace(BASE, ffn_width=300, logit_scale=3.0)
MODELS = {
    "plain": PLAIN,
    "biases": replace(SPECS["learned"], activation="relu", logit_scale=3.0),
    "head_norms": replace(SPECS["sandwich"], logit_softcap=0.0, logit_scale=3.0),
    "partial_rope": replace(SPECS["partial_rope"], logit_scale=3.0),
}


@cache
def float_values(spec):
    return {name: weight.dequantized() for name, weight in random_weights(spec).items()}


def stored(spec, values, weight_format):
    """As `quantize --layers all` stores them: INT8 has a scale for each row, and FP8 one for each matrix."""
    weights = {}
    for name, info in inventory(spec).items():
        floats = values[name]
        if weight_format == "bfloat16" or info.role not in ("attention", "ffn", "head"):
            weights[name] = Weight.floats(floats.astype(BFLOAT16))
        elif weight_format == "int8":
            scales = np.abs(floats).max(1) / np.float32(127)
            weights[name] = Weight(np.rint(floats / scales[:, None]).astype(np.int8), INT8, scales)
        else:
            scale = np.abs(floats).max() / np.float32(448)
            codes = torch.from_numpy(floats / scale).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
            weights[name] = Weight(codes.view(FLOAT8), FP8, np.full(len(floats), scale, np.float32))
    return weights


def rescaled_weights(spec, kind, factor, fraction, weight_format):
    """A `fraction` of the channels, and at least three, get the factor."""
    rng = np.random.default_rng(0)

    def factors_for(count):
        return np.where(rng.permutation(count) < max(3, fraction * count), factor, 1.0)

    return stored(spec, rescaled(float_values(spec), rescalings(spec, kind, factors_for)), weight_format)


def runtime_kl(spec, weights):
    (found,) = run_sequences(decoder_for(spec, weights, threads=1), [TOKENS], [38, 1])
    return mean_kl(plain_logits(spec, weights, TOKENS), found)


def precision_of(spec, weights):
    return Precision(spec, {name: pack_weight(weight) for name, weight in weights.items()})


def in_floats(precision):
    return {name for name, mode in precision.gemms.items() if not mode.microkernel.takes_codes}


@pytest.fixture
def avx512(monkeypatch):
    """Only for the choices that are made: nothing is compiled for it."""
    monkeypatch.setattr(formats, "host", lambda: HostCpu("x86_64", "znver5", "+avx2,+avx512bw"))


@pytest.mark.parametrize("weight_format", ["bfloat16", "int8", "fp8"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_factor_for_few_channels_or_many(kind, weight_format):
    for exponent in 3, 5, 7, 12, 20:
        for factor, fraction in (2.0**exponent, 0), (2.0**-exponent, 0), (2.0**exponent, 0.5):
            assert runtime_kl(PLAIN, rescaled_weights(PLAIN, kind, factor, fraction, weight_format)) < KL_LIMIT


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["biases", "head_norms", "partial_rope"])
def test_other_kinds_of_layer(name, kind):
    spec = MODELS[name]
    for factor in 4096, 1 / 4096:
        assert runtime_kl(spec, rescaled_weights(spec, kind, factor, 0, "bfloat16")) < KL_LIMIT


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("factor", [2.0**-64, 2.0**64])
def test_all_channels_beyond_what_float32_can_square(kind, factor):
    assert runtime_kl(PLAIN, rescaled_weights(PLAIN, kind, factor, 1, "bfloat16")) < KL_LIMIT


def test_every_channel_with_a_factor_of_its_own():
    rng, values = np.random.default_rng(0), float_values(PLAIN)
    for kind in KINDS:
        values = rescaled(values, rescalings(PLAIN, kind, lambda count: np.exp(rng.uniform(-5, 5, count))))
    assert runtime_kl(PLAIN, stored(PLAIN, values, "bfloat16")) < KL_LIMIT


@pytest.mark.usefixtures("avx512")
@pytest.mark.parametrize("weight_format", ["bfloat16", "int8", "fp8"])
@pytest.mark.parametrize("name", MODELS)
def test_an_even_model_keeps_integers_throughout(name, weight_format):
    spec = MODELS[name]
    precision = precision_of(spec, stored(spec, float_values(spec), weight_format))
    assert not in_floats(precision)
    assert all(cache.dtype == np.int16 and cache.held.key_factors is None for cache in precision.caches)


@pytest.mark.usefixtures("avx512")
@pytest.mark.parametrize(
    ("kind", "weight_format", "expected"),
    [
        ("norm", "bfloat16", {"qkv", "ffn.gate"}),
        ("up", "bfloat16", {"ffn.down"}),
        ("up", "fp8", {"ffn.gate", "ffn.down"}),
        ("key", "bfloat16", set()),
    ],
)
def test_only_what_a_rescaling_reaches_pays_for_it(kind, weight_format, expected):
    spec = replace(PLAIN, ffn_width=600)  # the last neuron lies beyond what `_fills_fp8` looks at
    changes = rescalings(spec, kind, lambda count: np.append(np.ones(count - 1), 1 / 4096), layers=[1])
    precision = precision_of(spec, stored(spec, rescaled(float_values(spec), changes), weight_format))
    assert in_floats(precision) == {f"layers.1.{name}" for name in expected}
    assert [cache.dtype for cache in precision.caches] == [np.int16] * 2


@pytest.mark.usefixtures("avx512")
def test_small_fp8_key_rows_are_not_read_as_integers():
    """Too mild a rescaling for the KV cache to mind, in rows that are not sampled."""
    changes = rescalings(PLAIN, "key", lambda count: np.where(np.arange(count) % 4 == 0, 1 / 16, 1), layers=[1])
    precision = precision_of(PLAIN, stored(PLAIN, rescaled(float_values(PLAIN), changes), "fp8"))
    assert "layers.1.qkv" in in_floats(precision)
