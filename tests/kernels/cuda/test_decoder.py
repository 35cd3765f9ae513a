from dataclasses import replace

import numpy as np
import pytest

from support.gpu import (
    FLOAT_FORMATS,
    INTERPRETED,
    TOLERANCE,
    as_asked,
    needs_gpu,
    on_device,
    relative_error,
    run_steps,
    tied_rows,
)
from support.plain_ops import plain_logits
from support.specs import BASE, SPECS, UNEVEN, random_weights
from trtkit.kernels.cuda.decoder import CudaDecoder, graph_size
from trtkit.kernels.cuda.state import DeviceState, plan_pages
from trtkit.kernels.panels import pack_weight
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.layers import Experts, Mla, Rope
from trtkit.model.limits import Limits

# Prompts in pieces, draft tokens beside single ones, three tokens padded to four, and one token alone.
STEPS = [(70, 5, 0), (9, 1, 3), (1, 1, 1), (1, 0, 0)]
EVERY_ROLE = ("ffn", "attention", "head")


def check(spec, weights, float_format, steps, kv_format=AUTO_KV):
    """Every row is judged. One may be excused only in a model whose last layer alone has experts."""
    rng = np.random.default_rng(1)
    sequences = [rng.integers(spec.vocab_size, size=length).tolist() for length in np.sum(steps, axis=0)]
    limits = Limits(len(sequences), max(map(len, sequences)), 4096)
    state = DeviceState(spec, on_device(spec, weights), limits, limits.usable_blocks, as_asked(spec, kv_format))
    for pages in state.pages:
        for unwritten in (pages.key_scales, pages.value_scales) if kv_format.quantized else (pages.keys, pages.values):
            unwritten.fill_(np.nan)
    decoder = CudaDecoder(state, limits)

    results = run_steps(lambda batch: decoder.run(batch).cpu().numpy(), sequences, steps, limits.usable_blocks)
    expected = [plain_logits(spec, weights, tokens, limits.max_seq_len, kv_format) for tokens in sequences]
    errors = relative_error(np.concatenate(results), np.concatenate(expected), axis=1)
    tolerance = TOLERANCE[float_format]
    if [x for x in range(spec.layers) if spec.ffn(x).experts] == [spec.layers - 1]:
        tied = np.concatenate([tied_rows(spec, weights, tokens, tolerance) for tokens in sequences])
        assert np.isfinite(errors).all() and tied.mean() < 0.5
        errors = errors[~tied]
    if kv_format.quantized:
        # A value on the border between two codes can go either way.
        assert np.median(errors) < 4 * tolerance and errors.max() < (0.02 if INTERPRETED else 0.05)
    else:
        assert errors.max() < tolerance


def with_experts_last(spec):
    """Another choice of expert in an earlier layer would reach later tokens too."""
    return spec.overriding(range(spec.layers - 1), experts=None)


@pytest.mark.parametrize("name", SPECS)
def test_every_feature(name):
    spec = with_experts_last(SPECS[name])
    check(spec, random_weights(spec, "float32", "int8"), "float32", STEPS)


def test_layers_that_differ_in_everything():
    # The slow interpreter gets a narrow model. On a GPU, rounding could choose another expert in an early layer.
    spec = replace(UNEVEN, hidden_size=16, vocab_size=40) if INTERPRETED else with_experts_last(UNEVEN)
    check(spec, random_weights(spec, "float32", "int8"), "float32", [(17, 1), (1, 0)] if INTERPRETED else STEPS)


def test_each_layer_has_its_own_alibi_slopes():
    spec = SPECS["alibi"].overriding([1], heads=3, attention_scale=0.3)
    check(spec, random_weights(spec, "float32"), "float32", [(5,)])


@pytest.mark.parametrize("float_format", FLOAT_FORMATS[1:])
@pytest.mark.parametrize(("name", "code_format"), [("grouped", None), ("experts", "fp8"), ("learned", "int8")])
def test_16_bit_activations(name, code_format, float_format):
    spec = with_experts_last(SPECS[name])
    check(spec, random_weights(spec, float_format, code_format, EVERY_ROLE), float_format, STEPS)


@pytest.mark.parametrize(
    ("name", "kv_format"),
    [("grouped", KvFormat("int8")), ("mla", KvFormat("fp8")), ("grouped", KvFormat("fp8", (0.002,)))],
)
def test_8_bit_kv_cache(name, kv_format):
    spec = replace(SPECS[name], layers=1, experts=None)
    check(spec, random_weights(spec, "float32"), "float32", [(34, 2), (1, 1)], kv_format)


@pytest.mark.parametrize(("dtype", "channel", "is_turned"), [("int8", 39, False), ("int8", 3, True)])
def test_an_8_bit_kv_cache_survives_a_large_key_bias(dtype, channel, is_turned):
    spec, limits, tokens = replace(SPECS["partial_rope"], layers=1), Limits(1, 32, 32), list(range(17))
    weights = random_weights(spec, "float32")
    bias = weights["layers.0.qkv.bias"].values.reshape(-1, spec.head_size)
    bias[spec.heads : spec.heads + spec.kv_heads, channel] = 400
    plan = plan_pages(spec, {name: pack_weight(weight) for name, weight in weights.items()}, KvFormat(dtype))
    assert plan[0].dtype == ("auto" if is_turned else dtype)

    def error(kv_plan):
        decoder = CudaDecoder(DeviceState(spec, on_device(spec, weights), limits, 1, kv_plan), limits)
        [logits] = run_steps(lambda batch: decoder.run(batch).cpu().numpy(), [tokens], [(17,)], 1)
        return relative_error(logits, plain_logits(spec, weights, tokens))

    assert error(plan) < 0.02 < error(as_asked(spec, KvFormat(dtype))) / 3


def test_more_grouped_heads_than_a_tile_has_rows():
    spec = replace(BASE, layers=1, heads=71, kv_heads=1, head_size=16, rope=Rope(16))
    check(spec, random_weights(spec, "float32"), "float32", [(3, 1), (1, 1)])


@pytest.mark.parametrize("name", ["grouped", "sandwich", "mla"])
def test_long_requests_are_split_beside_short_ones(name):
    spec = replace(SPECS[name], layers=1, experts=None).with_windows([150 if SPECS[name].caches[0].window else 0])
    check(spec, random_weights(spec, "float32"), "float32", [(200, 2), (1, 1), (7, 1)])


def test_splits_are_merged_block_by_block(monkeypatch):
    monkeypatch.setattr("trtkit.kernels.cuda.attention.kernel._FEW_MERGES", 0)
    monkeypatch.setattr("trtkit.kernels.cuda.attention.kernel._SPLIT_BLOCK", 2)
    spec = replace(SPECS["grouped"], layers=1)
    check(spec, random_weights(spec, "float32"), "float32", [(150,), (1,)])


def test_a_step_too_long_for_a_graph(monkeypatch):
    monkeypatch.setattr("trtkit.kernels.cuda.decoder.GRAPH_TOKENS", 16)
    spec = replace(BASE, layers=1)
    check(spec, random_weights(spec, "float32"), "float32", [(70, 0), (20, 1)])


WIDE = replace(BASE, hidden_size=512, ffn_width=1536, heads=8, head_size=128, attention_scale=0.1, rope=Rope(128))
WIDE_SPECS = {
    "grouped": WIDE,
    "window": replace(WIDE, head_size=256, heads=4, attention_softcap=5.0, qk_norm=True).with_windows((300, 0)),
    "mla": replace(WIDE, head_size=192, rope=Rope(64, interleaved=True), mla=Mla(0, 512, 128, 128)),
    "experts": replace(WIDE, head_size=64, rope=Rope(64), experts=Experts(16, 4, 256)),
}


@needs_gpu
@pytest.mark.parametrize("name", WIDE_SPECS)
def test_long_prompts_and_replayed_graphs(name):
    steps = [(1100, 0, 40), (30, 200, 1), (200, 1, 20), *[(1, 1, 1), (1, 0, 0), (0, 1, 1)] * 6]
    spec = with_experts_last(WIDE_SPECS[name])
    check(spec, random_weights(spec, "float16", "int8"), "float16", steps)


def test_graph_sizes_are_few_and_tight():
    sizes = [graph_size(requests) for requests in range(1, 1025)]
    assert all(requests <= size <= max(16, 1.5 * requests) for requests, size in enumerate(sizes, 1))
    assert sizes == sorted(sizes) and len(set(sizes)) <= 32
