"""An 8-bit KV cache survives large key biases and gains."""

import re
from dataclasses import replace

import numpy as np
import pytest

from support.cpu_steps import decoder_for, mean_kl, run_sequences
from support.plain_ops import plain_logits
from support.specs import BASE, SPECS, random_weights
from support.tiny_models import TOKENS, edit_tensors, reference_logits, reference_model, save_tiny_model
from trtkit import LLM
from trtkit.build.trtllm.kv_cache_check import calibrated_cache_obstacle
from trtkit.kernels.panels import pack_weight, packed_magnitudes
from trtkit.model import kv_plan
from trtkit.model.kv_format import KvFormat
from trtkit.model.kv_plan import note_departures, plan_kv_cache
from trtkit.model.layers import Rope
from trtkit.model.spec import Override
from trtkit.quantize import calibration, quantize
from trtkit.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")

KL_LIMITS = {"auto": 1e-4, "int8": 0.01, "fp8": 0.05}
SLOW, FAST = [14, 15, 31], [0, 1, 17]
BIASED = replace(BASE, qkv_bias=True, logit_scale=2.0, max_positions=2048)
NORMED = replace(BASE, qk_norm=True, logit_scale=2.0)
ONE_WINDOW = (Override("sliding_window", 24, (0,)),)


@pytest.fixture(autouse=True)
def nothing_said_yet():
    kv_plan._note_once.cache_clear()


def biased_qwen2(folder, channels=SLOW, bias=400):
    save_tiny_model("qwen2", folder, use_sliding_window=False, rope_scaling=None)
    with edit_tensors(folder) as tensors:
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.k_proj.bias"].view(2, 32)[:, channels] = bias
    return folder


def with_key_bias(spec, channels, layers=(0, 1)):
    weights = random_weights(spec, "float32")
    for layer in layers:
        heads = weights[f"layers.{layer}.qkv.bias"].values.reshape(-1, spec.head_size)
        heads[spec.heads : -spec.kv_heads, channels] = np.outer([400, -250][: spec.kv_heads], np.ones(len(channels)))
    return weights


def with_gains(key_gain, query_gain):
    weights = random_weights(NORMED, "float32")
    for layer in range(2):
        weights[f"layers.{layer}.key_norm"].values[[3, 15, 19, 31]] *= key_gain
        weights[f"layers.{layer}.query_norm"].values[[3, 15, 19, 31]] *= query_gain
    return weights


def plan_of(spec, weights, dtype, adds_bias=True):
    packed = {name: pack_weight(weight) for name, weight in weights.items()}
    return plan_kv_cache(packed_magnitudes(spec, packed), KvFormat(dtype), ["int16", "float32"], adds_bias)


def cache_kl(spec, weights, dtype, length=80):
    tokens = np.random.default_rng(0).integers(spec.vocab_size, size=length).tolist()
    (found,) = run_sequences(decoder_for(spec, weights, kv_format=KvFormat(dtype)), [tokens], [length - 2, 1])
    # The last positions, where a bias has turned furthest.
    return mean_kl(plain_logits(spec, weights, tokens)[-80:], found[-80:])


def test_qwen2_with_a_large_key_bias_matches_transformers(tmp_path):
    source = biased_qwen2(tmp_path / "model")
    expected = reference_logits(reference_model(source), TOKENS)
    for dtype, limit in KL_LIMITS.items():
        with LLM(source, quant="none", kv_cache=dtype, device="cpu") as llm:
            assert mean_kl(expected, llm.logits(TOKENS)) < limit


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("channels", [SLOW, FAST, range(32)], ids=["slow", "fast", "all"])
def test_a_key_bias_in_any_channels_leaves_the_cache_at_8_bits(channels, dtype):
    weights = with_key_bias(BIASED, list(channels))
    assert [layer.dtype for layer in plan_of(BIASED, weights, dtype)] == ["int8"] * 2
    assert cache_kl(BIASED, weights, dtype) < KL_LIMITS["int8"]


def test_a_key_bias_at_long_positions():
    assert cache_kl(BIASED, with_key_bias(BIASED, [9, *SLOW]), "int8", length=1000) < KL_LIMITS["int8"]


@pytest.mark.parametrize(
    "change",
    [
        {"rope": Rope(20, interleaved=True)},
        {
            "rope": Rope(32, scaling="yarn", factor=4, original_length=32, magnitude=1.2),
            "overrides": (Override("sliding_window", 24, (0,)),),
        },
        {"positions": "alibi", "rope": None},
        {"attention_softcap": 50.0},
        {"qk_norm": True},
        {"experts": SPECS["experts"].experts},
    ],
    ids=lambda change: "-".join(change),
)
def test_a_key_bias_in_other_kinds_of_attention(change):
    spec = replace(BIASED, **change)
    assert cache_kl(spec, with_key_bias(spec, [2, 15, 27]), "int8") < KL_LIMITS["int8"]


def test_with_a_key_bias_a_result_depends_on_neither_chunks_nor_threads():
    weights, tokens = with_key_bias(BIASED, FAST), list(range(200)) * 3
    whole, pieces = (
        run_sequences(decoder_for(BIASED, weights, threads, kv_format=KvFormat("int8")), [tokens], chunks)[0]
        for threads, chunks in ((1, [600]), (3, [1, 2, 7, 91]))
    )
    np.testing.assert_array_equal(whole, pieces)


@pytest.mark.parametrize("dtype", KL_LIMITS)
@pytest.mark.parametrize("gain", [40, 400, 4000])
def test_large_key_norm_gains(gain, dtype):
    assert cache_kl(NORMED, with_gains(gain, 1), dtype) < (KL_LIMITS["auto"] if dtype == "auto" else 0.05)
    # Where the queries make up for them, the model is an ordinary one.
    rescaled = with_gains(gain, 1 / gain)
    assert cache_kl(NORMED, rescaled, dtype) < KL_LIMITS[dtype]
    assert {layer.dtype for layer in plan_of(NORMED, rescaled, dtype)} == {dtype.replace("auto", "int16")}


def test_a_large_value_bias_that_the_output_takes_back():
    spec = replace(BIASED, out_bias=True, kv_heads=6)
    weights = random_weights(spec, "float32")
    weights["layers.0.qkv.bias"].values[-5] += 400
    weights["layers.0.out.bias"].values[:] -= 400 * weights["layers.0.out"].values[:, -5]
    assert cache_kl(spec, weights, "int8") < KL_LIMITS["int8"]


def test_large_gains_in_latent_attention():
    spec = replace(SPECS["mla"], experts=None, logit_scale=2.0)
    weights = random_weights(spec, "float32")
    weights["layers.0.kv_norm"].values[7] *= 400
    weights["layers.0.key_up"].values[:, 7] /= 400
    weights["layers.0.value_up"].values[..., 7] /= 400
    assert cache_kl(spec, weights, "int8") < KL_LIMITS["int8"]


def test_attention_that_cannot_add_a_turning_bias_gets_a_wider_layer_and_says_so(capsys):
    spec = replace(BIASED, rope=Rope(16))
    turned, fixed = (plan_of(spec, with_key_bias(spec, [at], layers=[1]), "int8", adds_bias=False) for at in (3, 20))
    assert [layer.dtype for layer in turned] == ["int8", "int16"]
    note_departures(KvFormat("int8"), turned)
    assert "is int16 in layer 1," in capsys.readouterr().err
    assert [layer.dtype for layer in fixed] == ["int8", "int8"]
    assert fixed[0].key_bias is None and np.flatnonzero(fixed[1].key_bias[0]).tolist() == [20]


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_a_calibrated_cache_is_mended_for_native_and_refused_for_tensorrt_llm(dtype, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calibration, "calibration_windows", lambda *_: [TOKENS])
    plain = quantize(biased_qwen2(tmp_path / "plain", bias=1), tmp_path / "plain-8", kv_cache=dtype)
    assert calibrated_cache_obstacle(Checkpoint(plain)) is None

    source = biased_qwen2(tmp_path / "biased")
    checkpoint = quantize(source, tmp_path / "biased-8", kv_cache=dtype, tp=2)
    assert re.search(r"would ruin.*layers 0, 1\b", str(calibrated_cache_obstacle(Checkpoint(checkpoint))))
    with LLM(checkpoint, device="cpu") as llm:
        expected = reference_logits(reference_model(source, checkpoint), TOKENS)
        assert mean_kl(expected, llm.logits(TOKENS)) < KL_LIMITS[dtype]
    assert "in layers 0, 1, where" in capsys.readouterr().err
