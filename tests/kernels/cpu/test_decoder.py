import threading
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import psutil
import pytest

from support.cpu_steps import decoder_for, relative_error, run_sequences
from support.plain_ops import plain_logits
from support.specs import BASE, SPECS, UNEVEN, UNEVEN_DENSE, coded, random_weights
from trtkit.errors import TrtkitError
from trtkit.kernels.batch import Paging
from trtkit.kernels.cpu import Precision
from trtkit.kernels.cpu.gemm.formats import kernels_for
from trtkit.kernels.cpu.jit.target import HostCpu, host
from trtkit.kernels.cpu.support import computes
from trtkit.kernels.cuda.support import CUDA_SETTINGS
from trtkit.kernels.panels import pack_weight
from trtkit.model.cache_spec import groups_by_window
from trtkit.model.formats import FLOAT8, FP8_W8A8, NVFP4_W4A4, Element, WeightFormat, float8_table
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.layers import Experts, Mla, Rope
from trtkit.model.limits import BLOCK_SIZE
from trtkit.model.spec import LAYER_SETTINGS, ModelSpec
from trtkit.model.weights import Weight, inventory
from trtkit.runtime.step import Chunk, pack

# The KV cache and the inputs of GEMMs are rounded to 16 bits.
TOLERANCE = 5e-4
FORMATS = {
    "bfloat16": {},
    "float16": {"float_format": "float16"},
    "float32": {"float_format": "float32"},
    "int8": {"code_format": "int8", "roles": ("ffn", "attention", "head")},
    "fp8": {"code_format": "fp8", "roles": ("ffn", "attention", "head")},
    "int8_ffn": {"code_format": "int8"},
}
ODD_SPECS = {
    "odd": replace(SPECS["learned"], hidden_size=131, ffn_width=515, head_size=7, vocab_size=33),
    "wide_heads": replace(SPECS["sandwich"], heads=2, kv_heads=1, head_size=272),
    "many_heads": replace(BASE, heads=37, kv_heads=1, head_size=10, rope=Rope(6)),
    "wide_mla": replace(SPECS["mla"], mla=Mla(0, 300, 24, 21)),
    "odd_mla": replace(SPECS["mla"], mla=Mla(0, 37, 24, 21), experts=None),
    "dense_mla": replace(SPECS["mla"], experts=None),
    "softmax_groups": replace(BASE, experts=Experts(21, 4, 9, groups=7, top_groups=2)),
}
LONG_SPECS = {
    name: replace(spec, max_positions=1024)
    for name, spec in {**SPECS, "sandwich": SPECS["sandwich"].with_windows((300, 24))}.items()
    if name in ("sandwich", "alibi", "mla")
}


def random_sequences(spec, lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(spec.vocab_size, size=length).tolist() for length in lengths]


def block_bytes(spec, kv_format=AUTO_KV):
    packed = {name: pack_weight(weight) for name, weight in random_weights(spec).items()}
    return Precision(spec, packed, kv_format).block_bytes()


def check(spec, weights, lengths, chunks, threads=2, tolerance=TOLERANCE, seed=0):
    """The sequences must have no near tie in a router, which rounding may tip. The same ones tip on any processor."""
    sequences = random_sequences(spec, lengths, seed)
    decoder = decoder_for(spec, weights, threads)
    for tokens, logits in zip(sequences, run_sequences(decoder, sequences, chunks), strict=True):
        assert relative_error(logits, plain_logits(spec, weights, tokens)) < tolerance


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("weight_format", FORMATS)
def test_matches_plain_ops(name, weight_format):
    spec = SPECS[name]
    check(spec, random_weights(spec, **FORMATS[weight_format]), lengths=[83, 1, 40, 7], chunks=[37, 1, 1, 5, 70])


@pytest.mark.parametrize("weight_format", ["bfloat16", "int8", "fp8"])
@pytest.mark.parametrize("name", ODD_SPECS)
def test_odd_sizes(name, weight_format):
    spec = ODD_SPECS[name]
    check(
        spec,
        random_weights(spec, **FORMATS[weight_format]),
        lengths=[45, 3],
        chunks=[19, 1],
        tolerance=2 * TOLERANCE,
        seed=2,
    )


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", LONG_SPECS)
def test_contexts_of_several_partitions(name, threads):
    spec = LONG_SPECS[name]
    check(spec, random_weights(spec), lengths=[700, 258], chunks=[250, 1, 1, 9, 1], threads=threads)


@pytest.mark.parametrize("weight_format", ["bfloat16", "int8", "fp8"])
@pytest.mark.parametrize("name", LONG_SPECS)
def test_a_result_depends_on_neither_batch_nor_chunks_nor_threads(name, weight_format):
    spec = LONG_SPECS[name]
    weights = random_weights(spec, **FORMATS[weight_format])
    sequences = random_sequences(spec, [600, 77, 300])
    (whole,) = run_sequences(decoder_for(spec, weights, threads=1), sequences[:1], [600])
    for threads, others, chunks in (2, 0, [1]), (5, 2, [1, 2, 3, 4, 5, 6, 7, 91]):
        found = run_sequences(decoder_for(spec, weights, threads), sequences[: 1 + others], chunks, seed=threads)
        np.testing.assert_array_equal(found[0], whole)


@pytest.mark.parametrize("weight_format", ["int8", "fp8"])
def test_outliers_beyond_float16(weight_format):
    weights = random_weights(BASE, "float32", FORMATS[weight_format]["code_format"], ("ffn", "attention"))
    for layer in range(BASE.layers):
        weights[f"layers.{layer}.ffn_norm"].values[[3, 70]] = 3000
        weights[f"layers.{layer}.qkv"].scales[-2 * BASE.head_size :] *= 1e6  # the values
    check(BASE, weights, lengths=[40], chunks=[33, 1])


@pytest.mark.parametrize("experts", [None, Experts(4, 2, 200)])
def test_reading_in_one_stream_or_in_several_gives_the_same(experts, monkeypatch):
    spec = replace(BASE, ffn_width=1100, vocab_size=1500, experts=experts)
    weights, sequences, found = random_weights(spec, **FORMATS["int8"]), random_sequences(spec, [30]), []
    for in_streams in False, True:
        monkeypatch.setattr(HostCpu, "gains_from_streams", in_streams)
        found += run_sequences(decoder_for(spec, weights, 3), sequences, [1, 3, 20])
    np.testing.assert_array_equal(*found)
    assert relative_error(found[0], plain_logits(spec, weights, sequences[0])) < TOLERANCE


def test_the_largest_codes_do_not_overflow_their_sums():
    spec = replace(BASE, hidden_size=1200, layers=1)
    weights = random_weights(spec, "float32", "int8", ("ffn", "attention", "head"))
    weights["embedding"].values[:] = 1e6
    weights["final_norm"].values[:] = 1
    weights["head"].values[:] = -128
    check(spec, weights, lengths=[9], chunks=[8])


@pytest.mark.parametrize("weight_format", ["bfloat16", "fp8"])
def test_the_largest_float_codes_do_not_overflow_their_sums(weight_format):
    spec = replace(BASE, hidden_size=1200, layers=0)
    weights = random_weights(spec, **FORMATS[weight_format])
    weights["embedding"].values[:] = weights["final_norm"].values[:] = 1
    weights["head"].values[:] = 448 if weight_format == "fp8" else 1 - 2**-8
    check(spec, weights, lengths=[18], chunks=[17])


def test_fp8_weights_far_below_their_range_keep_their_precision():
    weights = random_weights(BASE, **FORMATS["fp8"])
    weights["head"].values.view(np.uint8)[:] &= 0x9F
    check(BASE, weights, lengths=[9], chunks=[8])


@pytest.mark.parametrize("scales", [(), (0.02, 0.004)], ids=["dynamic", "calibrated"])
@pytest.mark.parametrize("dtype", ["int8", "fp8"])
@pytest.mark.parametrize("name", ["sandwich", "alibi", "mla", "odd", "odd_mla"])
def test_an_8_bit_cache_rounds_as_specified(name, dtype, scales):
    spec, kv_format = (LONG_SPECS | ODD_SPECS)[name], KvFormat(dtype, scales)
    weights, (tokens,) = random_weights(spec, "float32"), random_sequences(spec, [min(300, spec.max_positions)])
    (found,) = run_sequences(decoder_for(spec, weights, kv_format=kv_format), [tokens], [37, 1, 2])
    (whole,) = run_sequences(decoder_for(spec, weights, 1, kv_format=kv_format), [tokens], [300], seed=1)
    np.testing.assert_array_equal(found, whole)
    # A value near a tie may round the other way, so the bound is a fraction of what the rounding itself does.
    expected, unrounded = plain_logits(spec, weights, tokens, kv_format=kv_format), plain_logits(spec, weights, tokens)
    assert np.median(np.abs(found - expected)) < 0.2 * np.median(np.abs(unrounded - expected))


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_an_8_bit_cache_is_about_half_the_size(dtype):
    spec = replace(BASE, head_size=64)
    assert 0.5 < block_bytes(spec, KvFormat(dtype)) / block_bytes(spec) < 0.52


def test_layers_with_a_window_can_cycle_through_a_small_pool_of_their_own():
    spec = SPECS["sandwich"].with_windows((24, 0))
    weights, (tokens,) = random_weights(spec), random_sequences(spec, [200])
    pools = dict(zip(groups_by_window(spec.caches, spec.max_positions), (128, 3), strict=True))
    decoder, table, found = decoder_for(spec, weights, num_blocks=pools), list(range(7)), []
    for start in range(0, len(tokens), 20):
        batch = pack([Chunk.returning_logits(0, start, tokens[start : start + 20], table)])
        slots, tables = batch.cache_slots % (3 * BLOCK_SIZE), batch.block_tables % 3
        found.append(decoder.run(replace(batch, paging=(*batch.paging, Paging(slots, tables)))))
    np.testing.assert_array_equal(np.concatenate(found), run_sequences(decoder_for(spec, weights), [tokens], [200])[0])
    with pytest.raises(ValueError, match="block is outside 0 to 2"):
        decoder.run(replace(batch, paging=(*batch.paging, Paging(slots, batch.block_tables))))


@pytest.mark.parametrize("weight_format", ["bfloat16", "int8", "fp8"])
@pytest.mark.parametrize("spec", [UNEVEN, UNEVEN_DENSE], ids=["all", "dense"])
def test_layers_may_differ_in_every_setting(spec, weight_format):
    assert {override.setting for override in spec.overrides} == {x for x in LAYER_SETTINGS if x in CUDA_SETTINGS}
    spec = replace(spec, max_positions=512)  # two partitions, which a decode step splits among the threads
    weights = random_weights(spec, **FORMATS[weight_format])
    check(spec, weights, lengths=[262, 7], chunks=[129, 129, 1, 1], threads=3)


def test_unlike_layers_with_an_8_bit_cache_and_a_pool_for_each_window():
    kv_format, weights = KvFormat("int8"), random_weights(UNEVEN_DENSE, "float32")
    (tokens,) = random_sequences(UNEVEN_DENSE, [150])
    groups = groups_by_window(UNEVEN_DENSE.caches, UNEVEN_DENSE.max_positions)
    assert [group.window for group in groups] == [0, 70, 40, 24]
    pools = dict(zip(groups, (5, 4, 3, 3), strict=True))
    decoder, found = decoder_for(UNEVEN_DENSE, weights, num_blocks=pools, kv_format=kv_format), []
    for start in range(0, len(tokens), 15):
        batch = pack([Chunk.returning_logits(0, start, tokens[start : start + 15], list(range(5)))])
        paging = [Paging(batch.cache_slots % (size * BLOCK_SIZE), batch.block_tables % size) for size in pools.values()]
        found.append(decoder.run(replace(batch, paging=tuple(paging))))
    (in_one_pool,) = run_sequences(decoder_for(UNEVEN_DENSE, weights, kv_format=kv_format), [tokens], [150])
    np.testing.assert_array_equal(np.concatenate(found), in_one_pool)
    expected = plain_logits(UNEVEN_DENSE, weights, tokens, kv_format=kv_format)
    unrounded = plain_logits(UNEVEN_DENSE, weights, tokens)
    assert np.median(np.abs(in_one_pool - expected)) < 0.6 * np.median(np.abs(unrounded - expected))


def test_every_element_that_is_claimed_has_a_microkernel():
    for element in get_args(Element):
        weight_format = WeightFormat(element, "none" if "float" in element else "channel")
        assert not computes(weight_format) or kernels_for(weight_format).in_float32.pair_bytes >= 4 * weight_format.bits


def test_what_the_kernels_were_not_told_of_is_refused():
    @dataclass(frozen=True)
    class WithSinks(ModelSpec):
        sinks: bool = False

    weights = random_weights(BASE, code_format="int8")
    with pytest.raises(TrtkitError, match="sinks = True"):
        decoder_for(WithSinks(**vars(replace(BASE)), sinks=True), weights)
    with pytest.raises(TrtkitError, match="differ in activation"):
        decoder_for(BASE.overriding([1], activation="mish"), weights)
    weights["head"] = coded(weights["head"].dequantized(), replace(NVFP4_W4A4, has_group_index=True))
    with pytest.raises(TrtkitError, match="nvfp4-actorder-w4a4 weights"):
        decoder_for(BASE, weights)


def test_rows_of_zeros():
    weights = random_weights(BASE, **FORMATS["int8"])
    weights["embedding"].values[:] = 0
    (logits,) = run_sequences(decoder_for(BASE, weights), [[1, 2, 3]], [2])
    assert not logits.any()


@pytest.mark.parametrize(
    ("name", "kv_format"),
    [("grouped", KvFormat()), ("experts", KvFormat()), ("mla", KvFormat()), ("grouped", KvFormat("fp8", (1, 1)))],
)
def test_a_nan_reaches_its_own_logits_and_no_others(name, kv_format):
    spec = SPECS[name]
    weights = random_weights(spec, "float32", "int8", ("ffn", "attention", "head"))
    weights["embedding"].values[7, 5] = np.nan
    decoder = decoder_for(spec, weights, kv_format=kv_format)
    poisoned, beside = run_sequences(decoder, [[7] * 32, [1, 2, 3]], [32])
    (after,) = run_sequences(decoder, [[1, 2, 3]], [1])  # on the poisoned page
    assert np.isnan(poisoned).all()
    np.testing.assert_array_equal(
        beside, run_sequences(decoder_for(spec, weights, kv_format=kv_format), [[1, 2, 3]], [3])[0]
    )
    np.testing.assert_array_equal(after, beside)


def test_only_the_wanted_logits_are_returned():
    decoder = decoder_for(BASE, random_weights(BASE))
    batch = pack([Chunk.returning_logits(0, 0, [5, 6, 7, 8], [3])])
    everything = decoder.run(batch)
    for rows in [], [3], [0, 2]:
        found = decoder.run(replace(batch, logit_rows=np.array(rows, np.int32)))
        np.testing.assert_array_equal(found, everything[rows])


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("tokens", [1, BASE.vocab_size]),
        ("tokens", [-1, 1]),
        ("positions", [0, 40]),
        ("cache_slots", [0, 128 * 32]),
        ("cache_slots", [0]),
        ("block_tables", [[128]]),
        ("block_tables", [[]]),
        ("query_starts", [0, 3]),
        ("logit_rows", [2]),
        ("logit_rows", [1, 0]),
    ],
)
def test_indices_out_of_range_are_refused(field, values):
    batch, change = pack([Chunk(0, 0, [1, 2], [[0]])]), {field: np.array(values, np.int32)}
    batch = replace(batch, **{"paging": (batch.paging[0]._replace(**change),)} if field in Paging._fields else change)
    with pytest.raises(ValueError, match=r"outside|disagree|must"):
        decoder_for(BASE, random_weights(BASE)).run(batch)


def test_a_step_beyond_the_limits_is_refused():
    decoder = decoder_for(BASE, random_weights(BASE))
    with pytest.raises(ValueError, match="beyond"):
        decoder.run(pack([Chunk(slot, 0, [1], [[slot]]) for slot in range(17)]))
    with pytest.raises(ValueError, match="position"):
        decoder.run(pack([Chunk(0, BASE.max_positions, [1], [list(range(9))])]))


@pytest.mark.parametrize(
    "change", [{"vocab_size": 500}, {"ffn_width": 400}, {"layers": 3}, {"rope": Rope(64)}, {"sliding_window": -5}]
)
def test_weights_that_disagree_with_the_spec_are_refused(change):
    with pytest.raises(TrtkitError, match="manifest"):
        decoder_for(replace(BASE, **change), random_weights(BASE))


def test_the_cache_takes_memory_only_as_it_is_used():
    weights, process = random_weights(BASE), psutil.Process()
    run_sequences(decoder_for(BASE, weights), [[1]], [1])
    before = process.memory_info().rss
    decoder = decoder_for(BASE, weights, num_blocks=2**30 // block_bytes(BASE))
    decoder.run(pack([Chunk(0, 0, [1, 2], [[0]])]))
    assert process.memory_info().rss - before < 32 * 2**20


def test_closing_ends_the_threads():
    before = set(threading.enumerate())
    decoder = decoder_for(BASE, random_weights(BASE), threads=3)
    run_sequences(decoder, [[1, 2, 3]], [1])
    started = set(threading.enumerate()) - before
    decoder.close()
    for thread in started:
        thread.join(30)
    assert [thread.is_alive() for thread in started] == [False, False]
    with pytest.raises(TrtkitError, match="closed"):
        run_sequences(decoder, [[1]], [1])


@pytest.mark.parametrize("weight_format", ["bfloat16", "fp8"])
@pytest.mark.parametrize("name", ["experts", "mla"])
def test_nothing_is_rounded_to_16_bits_before_the_router_of_finer_experts(name, weight_format):
    spec = SPECS[name]
    check(spec, random_weights(spec, **FORMATS[weight_format]), lengths=[70], chunks=[50, 1], tolerance=5e-6)


@pytest.mark.parametrize("name", ["experts", "mla"])
def test_only_the_routers_of_int8_experts_multiply_in_float32(name):
    spec = SPECS[name]
    packed = {key: pack_weight(weight) for key, weight in random_weights(spec, **FORMATS["int8"]).items()}
    precision = Precision(spec, packed)
    in_floats = {key for key, mode in precision.gemms.items() if not mode.microkernel.takes_codes}
    routers = {key for key, info in inventory(spec).items() if info.role == "router"}
    assert in_floats == (routers if host().multiplies_pairs else set(precision.gemms))
    assert all(cache.dtype == np.int16 for cache in precision.caches)


def test_an_input_scale_rounds_as_torch_does():
    import torch

    # The final norm gives its bias, and the head copies that as it sees it.
    size, scale = 64, 2.0**-8
    spec = replace(BASE, hidden_size=size, vocab_size=size, layers=0, norm="layer")
    codes = np.sort(float8_table()[:127])
    inputs = np.concatenate([codes, (codes[1:] + codes[:-1]) / 2, codes * 1.01, [1e-9, 460, 465, 1e9]])
    inputs = np.concatenate([inputs, -inputs]).astype(np.float32)
    for values in inputs.reshape(-1, size):
        weights = random_weights(spec, "float32")
        weights["final_norm"].values[:] = 0
        weights["final_norm.bias"].values[:] = values * scale
        weights["head"] = Weight(np.eye(size, dtype=FLOAT8), FP8_W8A8, np.ones(size, np.float32), scale)
        (logits,) = run_sequences(decoder_for(spec, weights, threads=1), [[0]], [1])
        expected = torch.from_numpy(values).clamp(-448, 448).to(torch.float8_e4m3fn).float().numpy()
        np.testing.assert_array_equal(logits[0], expected * scale)
