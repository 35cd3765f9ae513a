"""The settings that only the CPU kernels compute, against the plain operations."""

from dataclasses import replace

import numpy as np
import pytest

from support.cpu_steps import decoder_for, relative_error, run_sequences
from support.plain_ops import plain_logits
from support.specs import BASE, CPU_SPECS, SPECS, random_weights
from trtkit.errors import TrtkitError
from trtkit.model.kv_format import KvFormat
from trtkit.model.layers import Experts, Rope
from trtkit.model.weights import inventory
from trtkit.runtime.step import Chunk, pack

TOLERANCE = 5e-4  # the KV cache and the inputs of GEMMs are rounded to 16 bits
FORMATS = {"bfloat16": {}, "int8": {"code_format": "int8", "roles": ("ffn", "attention", "head")}}
VARIANTS = {
    "head_of_512": replace(BASE, kv_heads=1, head_size=512, rope=Rope(512, still_pairs=192), attention_scale=0.04),
    "512_experts": replace(BASE, layers=1, experts=Experts(512, 10, 8)),
    "unnormalized_choice": replace(BASE, experts=Experts(18, 3, 8, normalize=False, biased_choice=True)),
    "mla_with_sinks": replace(SPECS["mla"], attention_sinks=True, rope=CPU_SPECS["gated_attention"].rope),
    "wide_keys_as_values": replace(BASE, qk_norm=True, wide_qk_norm=True, keys_as_values=True, attention_gate=True),
    "no_final_norm": replace(BASE, final_norm=False, layer_scalar=True, residual_scale=0.5),
    "no_attention": replace(BASE, has_mixer=False),
    "sandwich_with_shared": replace(SPECS["experts"], block="sandwich"),
}  # fmt: skip


def random_tokens(spec, length, seed=0):
    return np.random.default_rng(seed).integers(spec.vocab_size, size=length).tolist()


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("name", CPU_SPECS | VARIANTS)
def test_matches_plain_ops(name, weight_format):
    spec = (CPU_SPECS | VARIANTS)[name]
    weights = random_weights(spec, **FORMATS[weight_format])
    sequences = [random_tokens(spec, length, length) for length in (70, 1, 34)]  # with no near tie in a router
    found = run_sequences(decoder_for(spec, weights, 2), sequences, [37, 1, 1, 5])
    for tokens, logits in zip(sequences, found, strict=True):
        assert relative_error(logits, plain_logits(spec, weights, tokens)) < TOLERANCE


def without(spec, setting, value):
    """The spec with one setting, or one field of a nested one, replaced in every layer."""
    name, _, field = setting.partition(".")

    def changed(old):
        return old and replace(old, **{field: value}) if field else value

    overrides = tuple(replace(x, value=changed(x.value)) if x.setting == name else x for x in spec.overrides)
    return replace(spec, **{name: changed(getattr(spec, name))}, overrides=overrides)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("gated_attention", "rope.query_scaling_beta", 0.0),
        ("sinks", "attention_sinks", False),
        ("sinks", "swiglu_limit", 7.0),
        ("sinks", "swiglu_alpha", 1.702),
        ("sinks", "rope.truncate", True),
        ("sinks", "experts.bias", False),
        ("sinks", "experts.router_bias", False),
        ("shared_kv", "value_norm", False),
        ("shared_kv", "rope.still_pairs", 0),
        ("shared_kv", "layer_scalar", False),
        ("shared_kv", "layer_embedding_size", 0),
        ("experts_beside_dense", "experts.own_norms", False),
        ("experts_beside_dense", "experts.learned_scales", False),
        ("experts_beside_dense", "experts.logit_scale", 1.0),
        ("half_layers", "activation", "relu"),
        ("half_layers", "experts.biased_choice", False),
        ("post_ln", "block", "sequential"),
        ("output_norms", "norm", "rms"),
    ],
)
def test_the_tolerance_would_not_hide_a_dropped_term(name, setting, value):
    spec, other = CPU_SPECS[name], without(CPU_SPECS[name], setting, value)
    weights, tokens = random_weights(spec), random_tokens(spec, 70, 70)
    dropped = plain_logits(other, {name: weights[name] for name in inventory(other)}, tokens)
    assert relative_error(dropped, plain_logits(spec, weights, tokens)) > 10 * TOLERANCE


@pytest.mark.parametrize("name", ["sinks", "shared_kv", "gated_attention"])
def test_a_long_context_depends_on_neither_chunks_nor_threads(name):
    spec = replace(CPU_SPECS[name], max_positions=512)  # two partitions, which a decode step splits among the threads
    weights, tokens = random_weights(spec), random_tokens(spec, 290)
    (whole,) = run_sequences(decoder_for(spec, weights, 1), [tokens], [290])
    (found,) = run_sequences(decoder_for(spec, weights, 3), [tokens], [131, 1, 131, 1, 2, 1], seed=1)
    np.testing.assert_array_equal(found, whole)
    assert relative_error(found, plain_logits(spec, weights, tokens)) < TOLERANCE


@pytest.mark.parametrize("name", ["shared_kv", "sinks", "post_ln", "half_layers", "alibi", "mla"])
def test_rows_without_logits_are_dropped_and_change_nothing(name):
    """Not the other rows, among which one request has none and one has some far apart, nor the cache."""
    spec = replace((SPECS | CPU_SPECS)[name], max_positions=512)
    decoder = decoder_for(spec, random_weights(spec), 3)
    prompts = [(40, [0, 1]), (300, list(range(2, 12))), (5, [12])]
    step = pack([Chunk.returning_logits(at, 0, random_tokens(spec, n), table) for at, (n, table) in enumerate(prompts)])
    follow_up = pack([Chunk.returning_logits(at, n, [7], table) for at, (n, table) in enumerate(prompts)])
    found = []
    for rows in [], [41, 42, 339, 344], list(range(0, 345, 2)), list(range(345)):
        found.append((rows, decoder.run(replace(step, logit_rows=np.array(rows, np.int32))), decoder.run(follow_up)))
    *partial, (_, everything, next_logits) = found
    for rows, logits, after in partial:
        np.testing.assert_array_equal(logits, everything[rows])
        np.testing.assert_array_equal(after, next_logits)


@pytest.mark.parametrize("dense_layers", [[], [1]])
def test_router_logits_are_those_of_the_logit_rows(dense_layers):
    spec = SPECS["experts"].overriding(dense_layers, experts=None)
    decoder, step = decoder_for(spec, random_weights(spec)), pack([Chunk.returning_logits(0, 0, [5, 6, 7, 8], [0])])
    decoder.run(step)
    everything, rows = decoder.router_logits(step.logit_rows), np.array([1, 3], np.int32)
    decoder.run(replace(step, logit_rows=rows))
    np.testing.assert_array_equal(decoder.router_logits(rows), everything[rows])


@pytest.mark.parametrize("sink", [-200, 200])
def test_a_sink_far_from_the_scores(sink):
    spec = replace(BASE, attention_sinks=True)
    weights, tokens = random_weights(spec, "float32"), random_tokens(spec, 20)
    weights["layers.0.sinks"].values[::2] = sink
    (found,) = run_sequences(decoder_for(spec, weights), [tokens], [19])
    assert relative_error(found, plain_logits(spec, weights, tokens)) < TOLERANCE


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_a_large_key_bias_keeps_its_weight_against_a_sink(kv_dtype):
    """Without a sink, the bias of a channel that RoPE leaves alone could be dropped."""
    spec = replace(BASE, attention_sinks=True, qkv_bias=True, rope=Rope(16))
    weights, tokens = random_weights(spec, "float32"), random_tokens(spec, 60)
    for layer in range(spec.layers):
        weights[f"layers.{layer}.qkv.bias"].values.reshape(-1, 32)[6:8, [3, 20]] = 200, 8
    decoder = decoder_for(spec, weights, kv_format=KvFormat(kv_dtype))
    (found,) = run_sequences(decoder, [tokens], [50, 1])
    assert kv_dtype == "auto" or all(held.key_bias[:, 3].all() for held in decoder.kv_plan)
    errors = np.abs(found - plain_logits(spec, weights, tokens))
    assert np.median(errors) < (1e-3 if kv_dtype == "auto" else 0.05)


@pytest.mark.parametrize("scales", [(), (0.03,) * 4], ids=["dynamic", "calibrated"])
@pytest.mark.parametrize("name", ["shared_kv", "half_layers"])
def test_an_8_bit_cache_beside_layers_without_one(name, scales):
    spec, kv_format = CPU_SPECS[name], KvFormat("int8", scales)
    weights, tokens = random_weights(spec, "float32"), random_tokens(spec, 80)
    (found,) = run_sequences(decoder_for(spec, weights, kv_format=kv_format), [tokens], [37, 1, 2])
    expected, unrounded = plain_logits(spec, weights, tokens, kv_format=kv_format), plain_logits(spec, weights, tokens)
    assert np.median(np.abs(found - expected)) < 0.3 * np.median(np.abs(unrounded - expected))


def test_a_layer_that_reads_smoothed_keys_smooths_its_queries_alike():
    spec = replace(BASE, qk_norm=True, rope=None).overriding([1], kv_source=0)
    weights, tokens = random_weights(spec, "float32"), random_tokens(spec, 40)
    weights["layers.0.key_norm"].values[5] *= 1024
    for layer in 0, 1:
        weights[f"layers.{layer}.query_norm"].values[5] /= 1024
    decoder = decoder_for(spec, weights)
    (found,) = run_sequences(decoder, [tokens], [30, 1])
    assert decoder.kv_plan[0].key_factors is not None
    assert relative_error(found, plain_logits(spec, weights, tokens)) < TOLERANCE


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (replace(SPECS["mla"], attention_gate=True), "MLA and a setting"),
        (replace(BASE, activation="clamped_swiglu", gated=False), "clamped_swiglu"),
        (CPU_SPECS["output_norms"].overriding([1], kv_source=0), "kv_source and wide_qk_norm"),
        (BASE.overriding([0], kv_source=1), "contradict"),
        (BASE.overriding([1], kv_source=0, head_size=40), "contradict"),
        (BASE.overriding([1], kv_source=0, sliding_window=8), "contradict"),
        (BASE.overriding([1], kv_source=0, rope=Rope(32, interleaved=True)), "contradict"),
        (BASE.overriding([0], has_mixer=False).overriding([1], kv_source=0), "contradict"),
        (replace(BASE, block="parallel", has_ffn=False), "contradict"),
        (replace(BASE, rope=Rope(32, query_scaling_beta=0.1)), "contradict"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(spec, cause):
    with pytest.raises(TrtkitError, match=cause):
        decoder_for(spec, random_weights(spec))
