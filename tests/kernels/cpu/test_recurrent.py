"""Gated DeltaNet and Mamba-2 on the CPU kernels, alone and under the scheduler."""

from dataclasses import replace

import numpy as np
import pytest

from support.cpu_steps import decoder_for, relative_error, run_sequences
from support.plain_ops import plain_logits
from support.specs import BASE, RECURRENT_SPECS, random_weights
from trtkit.errors import TrtkitError
from trtkit.kernels.batch import MAX_TENTATIVE_TOKENS, StateStep
from trtkit.kernels.cpu.recurrent import ops
from trtkit.kernels.cpu.recurrent.state_memory import StateSlots, reserve_states, slot_bytes, tentative_bytes
from trtkit.kernels.panels import pack_weight
from trtkit.model.cache_spec import state_bytes
from trtkit.model.layers import GatedDeltaNet, Mamba2
from trtkit.model.limits import Limits
from trtkit.runtime.device import open_engine
from trtkit.runtime.executors import cpu
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.speculative.draft_model import DraftModel
from trtkit.runtime.speculative.planner import Speculator
from trtkit.runtime.step import Chunk, pack

BOTH = replace(BASE, layers=3).overriding([0], delta_net=GatedDeltaNet(2, 4, 16, 24))
BOTH = BOTH.overriding([2], mamba=Mamba2(6, 24, 2, 16))
NO_ATTENTION = BOTH.overriding([1], mamba=Mamba2(2, 16, 1, 16, conv_size=2))
SPECS = RECURRENT_SPECS | {
    "no_attention": NO_ATTENTION,
    "odd": replace(BASE, layers=3)
    .overriding([0], delta_net=GatedDeltaNet(1, 19, 7, 5, conv_size=1))
    .overriding([1], delta_net=GatedDeltaNet(3, 3, 33, 17, conv_size=6))
    .overriding([2], mamba=Mamba2(21, 3, 7, 5, norm_groups=3)),
    "released_sizes": BASE.overriding([0], delta_net=GatedDeltaNet(2, 18, 128, 128)).overriding(
        [1], mamba=Mamba2(32, 80, 8, 128, norm_groups=8)
    ),
}
LIMITS = Limits(4, 256, 64)


def long_memory_weights(spec):
    """Most heads forget slowly, so that a fault in a state still shows many tokens later."""
    weights = random_weights(spec, "float32")
    for name, weight in weights.items():
        if name.endswith("a_log"):
            weight.values[:] = np.linspace(-6, 1, len(weight.values))
    return weights


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(BASE.vocab_size, size=length).tolist()


def engine_for(spec, weights, **options):
    packed = {name: pack_weight(weight) for name, weight in weights.items()}
    return open_engine(spec, packed, LIMITS, "cpu", threads=2, **options)


def replies(engine, prompts, count=70):
    params = SamplingParams(max_tokens=count, temperature=0, logprobs=2)
    requests = engine.generate([list(prompt) for prompt in prompts], params)
    return [(request.reply, request.logprobs) for request in requests], requests


@pytest.mark.parametrize("name", SPECS)
def test_matches_plain_ops(name):
    spec = SPECS[name]
    weights, sequences = long_memory_weights(spec), [random_tokens(length, length) for length in (83, 1, 40, 7)]
    found = run_sequences(decoder_for(spec, weights), sequences, [2, 37, 1, 1, 5, 70])
    tolerance = 5e-4 if spec.attentions else 2e-5  # keys and values are rounded to 16 bits
    for tokens, logits in zip(sequences, found, strict=True):
        assert relative_error(logits, plain_logits(spec, weights, tokens)) < tolerance


def test_a_result_depends_on_neither_batch_nor_chunks_nor_threads_nor_the_slots_past():
    weights, sequences = long_memory_weights(BOTH), [random_tokens(length, length) for length in (200, 77, 130)]
    (whole,) = run_sequences(decoder_for(BOTH, weights, threads=1), sequences[:1], [200])
    decoder = decoder_for(BOTH, weights, threads=3)
    for others, chunks in (0, [1]), (2, [1, 2, 3, 4, 5, 6, 7, 91]):
        np.testing.assert_array_equal(run_sequences(decoder, sequences[: 1 + others], chunks)[0], whole)


@pytest.mark.parametrize("accepted", [0, 1, 3, MAX_TENTATIVE_TOKENS])
def test_rejected_tokens_leave_no_trace_and_a_state_is_saved_among_replayed_ones(accepted):
    weights, tokens = long_memory_weights(NO_ATTENTION), random_tokens(60)
    decoder = decoder_for(NO_ATTENTION, weights, state_slots=StateSlots(2, saved=2))
    (expected,) = run_sequences(decoder, [tokens], [60])

    def run(start, own, state):
        return decoder.run(pack([Chunk(state.slot, start, own, [[0, 1]], wants_logits=True, state=state)]))

    start, saved_at = 21 + accepted, 22 + accepted // 2
    run(0, tokens[:start] + [0] * (MAX_TENTATIVE_TOKENS - accepted), StateStep(0, 0, 0, [(21, 0)]))
    found = run(start, tokens[start:], StateStep(0, 0, 21, [(saved_at, 2), (saved_at, 3), (60, 0)]))
    np.testing.assert_array_equal(found, expected[start:])
    for slot in 2, 3:
        found = run(saved_at, tokens[saved_at:], StateStep(1, slot, saved_at, [(60, 1)]))
        np.testing.assert_array_equal(found, expected[saved_at:])


@pytest.mark.parametrize("spec", [BOTH, NO_ATTENTION], ids=["hybrid", "no_attention"])
def test_replies_are_the_same_bits_from_saved_states_after_preemption_and_with_a_draft(spec):
    weights, prompts = long_memory_weights(spec), [random_tokens(70) + random_tokens(n, n) for n in (3, 30, 45)]
    expected = [replies(engine_for(spec, weights), [prompt])[0][0] for prompt in prompts]

    engine = engine_for(spec, weights, kv_cache_tokens=320)
    found, requests = replies(engine, prompts)
    assert found == expected
    assert [request.cached_tokens for request in requests] == [0, 64, 64]
    assert any(request.preemptions for request in requests)

    engine, flawed = engine_for(spec, weights), long_memory_weights(spec)
    flawed["final_norm"].values[::5] *= 1.5
    draft = DraftModel(engine_for(spec, flawed), spec.vocab_size, clock=float)
    engine.speculator = speculator = Speculator(False, draft, clock=float)
    assert replies(engine, prompts[:1])[0] + replies(engine, prompts[1:])[0] == expected
    assert 20 < speculator.num_accepted_tokens < speculator.num_draft_tokens


def test_a_state_without_input_decays_to_zero_and_never_holds_a_subnormal(monkeypatch):
    spec, layers = replace(BASE, layers=1, mamba=Mamba2(4, 16, 1, 16, conv_bias=False)), {}
    monkeypatch.setattr(ops, "reserve_states", lambda *given: layers.update(reserve_states(*given)) or layers)
    weights = random_weights(spec, "float32")
    weights["embedding"].values[0] = weights["layers.0.mamba.dt_bias"].values[:] = 0
    weights["layers.0.mamba.a_log"].values[:] = -0.2  # a decay above 0.5, which leaves the least subnormal as it is
    decoder, matrices = decoder_for(spec, weights, threads=1), layers[0].matrices[: 4 * 16 * 16]
    run_sequences(decoder, [[5, 6] + [0] * 20], [256])
    assert matrices.all()
    run_sequences(decoder, [[5, 6] + [0] * 250], [256])
    assert not matrices.any()
    assert np.float32(1e-30) * np.float32(1e-10) > 0  # the caller's own arithmetic is as it was


@pytest.mark.parametrize(
    "state",
    [
        None,
        StateStep(2, 0, 20, [(22, 0)]),
        StateStep(0, 3, 20, [(22, 0)]),
        StateStep(0, 0, 20, [(22, -1)]),
        StateStep(0, 0, 21, [(22, 0)]),
        StateStep(0, 0, 20, [(23, 0)]),
        StateStep(0, 0, 20, [(22, 2), (21, 0)]),
        StateStep(0, 0, 20, [(21, 0), (22, 0)]),
        StateStep(0, 0, 3, [(22, 0)]),
        StateStep(0, 0, 4, []),
    ],
)
def test_a_step_that_would_leave_the_states_memory_is_refused(state):
    decoder = decoder_for(BOTH, long_memory_weights(BOTH), threads=1, state_slots=StateSlots(2, saved=1))
    with pytest.raises(ValueError, match=r"[sS]tate|tentative"):
        decoder.run(pack([Chunk(0, 20, [1, 2], [[0]], state=state)]))


def test_states_and_blocks_share_the_memory_that_there_is(monkeypatch):
    spec = SPECS["released_sizes"]
    spec = replace(spec, layers=3)
    assert slot_bytes(spec) == state_bytes(spec.states)
    limits, block = Limits(64, 4096, 512), 2**16
    for available, all_run in (2**34, True), (2**27, False), (2**25, False):
        monkeypatch.setattr(cpu, "available_memory", lambda held=0, available=available: available)
        pool = cpu._whole_pool(spec, block, 0, limits, None)
        running, saved = pool.states.num_running, pool.states.num_saved
        taken = pool.num_blocks * block + (running + saved) * slot_bytes(spec) + running * tentative_bytes(spec)
        assert taken <= available // 2
        assert (running == 64) == all_run
        assert saved >= running
    with pytest.raises(TrtkitError, match="Lower --kv-cache-tokens"):
        cpu._whole_pool(spec, block, 0, limits, tokens=available // block * 32)
