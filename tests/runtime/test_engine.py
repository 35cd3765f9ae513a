from dataclasses import replace
from itertools import pairwise, takewhile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake_executor import VOCAB_SIZE, FakeExecutor, logits_of, states, text
from trtkit.errors import TrtkitError
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.config import PoolConfig, StatePoolConfig
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import RequestGroup
from trtkit.runtime.sampling import logprobs_of, sample
from trtkit.runtime.scheduler import MAX_SCORING_TOKENS
from trtkit.runtime.speculative.draft_model import DraftModel
from trtkit.runtime.speculative.planner import Speculator

END_TOKEN = 7
both_modes = pytest.mark.parametrize("overlaps", [False, True])


def make_engine(overlaps=False, batch=16, length=2048, step_tokens=512, blocks=200, pools=(), errs=False, **options):
    limits, pools = Limits(batch, length, step_tokens), pools or [PoolConfig(blocks)]
    executor = FakeExecutor(limits, pools, overlaps, errs)
    return Engine(executor, limits, vocab_size=VOCAB_SIZE, end_tokens=[END_TOKEN], **options)


def with_draft(engine, lookup=False, **options):
    """The clock stands still, so the assumed costs hold."""
    draft = DraftModel(make_engine(errs=True, **options), VOCAB_SIZE, clock=float)
    engine.speculator = Speculator(lookup, draft, clock=float)
    return engine


def holds_no_block(kv_cache):
    if kv_cache.states and (kv_cache.states._progress or kv_cache.states._replaceable):
        return False
    return all(block_pool.free_blocks == config.num_blocks for config, block_pool in kv_cache.pools)


def prompt_logprobs_alone(request):
    prompt = request.tokens[: request.prompt_length]
    rows = zip(logits_of(states(prompt)), prompt[1:], strict=False)
    return [logprobs_of(row, token, request.prompt_top_k) for row, token in rows]


def run(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    return requests


def exactly(count, **options):
    return SamplingParams(max_tokens=count, ignore_eos=True, **{"temperature": 0} | options)


def mask_after(token):
    return np.arange(VOCAB_SIZE) % 5 == (token + 1) % 5


class Rotating:
    """A constraint whose every mask depends on the token before, and may come only when asked for several times."""

    def __init__(self, request, delay=0):
        self.tokens, self.delay, self.is_closed = request.tokens, delay, False
        request.constraint = request.rotating = self

    def first_mask(self):
        return mask_after(self.tokens[-1])

    def ask(self):
        self.next, self.tries_left = mask_after(self.tokens[-1]), self.delay * (len(self.tokens) % 3)

    def mask(self, deadline):
        self.tries_left -= 1
        return self.next if self.tries_left < 0 else None

    def ask_ahead(self, draft_tokens):
        pairs = pairwise([self.tokens[-1], *draft_tokens])
        self.ahead = [mask_after(token) for _, token in takewhile(lambda pair: mask_after(pair[0])[pair[1]], pairs)]

    def masks_ahead(self, deadline):
        return self.ahead[: len(self.tokens) % 3] if self.delay else self.ahead

    def restart(self):
        self.next = None

    def close(self):
        self.is_closed = True


def reply_alone(request):
    tokens = request.tokens[: request.prompt_length]
    state = states(tokens)[-1]
    while len(tokens) < request.max_length:
        uniform = request.uniform(len(tokens)) if request.is_random else 0.0
        allowed = mask_after(tokens[-1]) if hasattr(request, "rotating") else None
        tokens.append(
            sample(logits_of([state])[0], replace(request.sampling, uniform=uniform, history=tokens, allowed=allowed))
        )
        [state] = states(tokens[-1:], state)
        if tokens[-1] in request.end_tokens:
            break
    return tokens[request.prompt_length :]


# Few kinds of text, and lengths near a block's edge, so that prefixes are shared and blocks fill exactly.
lengths = st.one_of(st.integers(1, 90), st.sampled_from([30, 31, 32, 33, 63, 64, 65]))
prompts = st.builds(text, lengths, st.integers(0, 2))
params = st.builds(
    SamplingParams,
    max_tokens=st.sampled_from([1, 2, 3, 33, 40, None]),
    temperature=st.sampled_from([0, 1]),
    seed=st.integers(0, 2),
    frequency_penalty=st.sampled_from([0, 0, 0, 1]),
    ignore_eos=st.booleans(),
    logprobs=st.sampled_from([None, 0]),
)
salts = st.sampled_from([None, None, "a", "b"])
prompt_top_ks = st.sampled_from([None, None, None, 0, 2])
calls = st.lists(st.tuples(prompts, params | params | st.none(), salts, prompt_top_ks), min_size=1, max_size=4)
additions = st.tuples(st.just("add"), calls)
actions = st.one_of(
    additions,
    st.tuples(st.just("step"), st.integers(1, 40)),
    st.tuples(st.just("cancel"), st.integers(0, 20)),
    st.tuples(st.just("follow up"), st.integers(0, 20)),
)


state_pools = st.builds(StatePoolConfig, st.integers(1, 6), st.sampled_from([0, 1, 2, 4, 30]), st.sampled_from([0, 4]))


@pytest.mark.parametrize("mode", ["plain", "overlaps", "speculates"])
@settings(max_examples=260)
@given(
    first=additions,
    script=st.lists(actions, min_size=3, max_size=12),
    batch=st.integers(1, 6),
    step_tokens=st.sampled_from([1, 3, 31, 32, 50, 512]),
    blocks=st.sampled_from([3, 4, 5, 6, 8, 30]),
    max_idle_blocks=st.sampled_from([None, 0, 2]),
    window=st.sampled_from([0, 2, 20, 33, 40]),
    window_blocks=st.sampled_from([None, 2, 3, 4, 30]),
    third_pool=st.sampled_from([None, None, PoolConfig(3, 9), PoolConfig(30, 64), PoolConfig(30, can_rewind=False)]),
    share=st.sampled_from([None, lambda position: 5]),
    draft_pool=st.sampled_from([PoolConfig(2), PoolConfig(30), PoolConfig(30), PoolConfig(3, window=20)]),
    state_pool=st.none() | state_pools,
    draft_state_pool=st.none() | state_pools,
)
def test_any_traffic_gives_each_request_its_own_reply(
    mode,
    first,
    script,
    batch,
    step_tokens,
    blocks,
    max_idle_blocks,
    window,
    window_blocks,
    third_pool,
    share,
    draft_pool,
    state_pool,
    draft_state_pool,
):
    pools = [PoolConfig(blocks, window, max_idle_blocks)]
    if window and window_blocks:
        pools = [PoolConfig(blocks, 0, max_idle_blocks), PoolConfig(window_blocks, window, max_idle_blocks)]
    if third_pool:
        pools.append(third_pool)
    pools[0], draft_pool = replace(pools[0], states=state_pool), replace(draft_pool, states=draft_state_pool)
    engine = make_engine(mode == "overlaps", batch, 130, step_tokens, pools=pools, prompt_share=share)
    if mode == "speculates":
        with_draft(engine, lookup=batch % 2, length=120, step_tokens=50, pools=[draft_pool])
    requests = []

    def add(prompt, params, salt, group, top_k=None):
        requests.append(
            engine.prepare(prompt[: engine.max_length - 1], params and replace(params, prompt_logprobs=top_k))
        )
        requests[-1].cache_salt, requests[-1].group = salt, group
        if params and params.seed == 2:
            Rotating(requests[-1], delay=len(requests) % 2 * 3)
        engine.add(requests[-1])

    for action, argument in [first, *script]:
        if action == "add":
            group = RequestGroup(priority=len(requests) % 2)
            for prompt, params, salt, top_k in argument:
                add(prompt, params, salt, group, top_k)
        elif action == "step":
            for _ in range(argument):
                engine.step()
        elif action == "cancel":
            engine.cancel(requests[argument % len(requests)])
        else:
            earlier = requests[argument % len(requests)]
            add([*earlier.tokens, 1], exactly(5), earlier.cache_salt if argument % 3 else "c", RequestGroup())
    for _ in range(20_000):
        if not engine.busy:
            break
        engine.step()

    assert not engine.busy
    assert holds_no_block(engine.scheduler.kv_cache)
    assert not engine.speculator or holds_no_block(engine.speculator.draft._kv_cache)
    for request in requests:
        kin = [other.tokens for other in requests if other is not request and other.cache_salt == request.cache_salt]
        reused = request.tokens[: request.cached_tokens]
        assert not reused or any(other[: len(reused)] == reused for other in kin)
        assert not hasattr(request, "rotating") or (request.rotating.is_closed and request.sampling.allowed is None)
        if request.sampling is None:
            if request.finish_reason != "cancelled":
                assert np.array_equal(request.logits, logits_of(states(request.tokens)))
            continue
        if request.prompt_top_k is not None:
            scores = prompt_logprobs_alone(request)
            assert request.prompt_logprobs == (scores if request.reply else scores[: len(request.prompt_logprobs)])
        expected = reply_alone(request)
        if request.finish_reason == "cancelled":
            assert request.reply == expected[: len(request.reply)]
        else:
            assert request.reply == expected
            assert request.finish_reason == ("stop" if expected[-1] in request.end_tokens else "length")
        if request.sampling.params.logprobs is not None:
            rows = logits_of(states(request.tokens))[request.prompt_length - 1 :]
            assert request.logprobs == [logprobs_of(*pair, 0) for pair in zip(rows, request.reply, strict=False)]


@both_modes
def test_more_requests_than_the_pool_holds_are_preempted_and_reply_the_same(overlaps):
    prompts, params = [text(20, kind) for kind in range(8)], exactly(100, temperature=1, seed=3)
    tight = make_engine(overlaps, blocks=7).generate(prompts, params)
    roomy = make_engine(overlaps).generate(prompts, params)
    assert any(request.preemptions for request in tight)
    assert not any(request.preemptions for request in roomy)
    assert [request.reply for request in tight] == [request.reply for request in roomy]


@both_modes
def test_no_token_is_computed_past_max_tokens_and_a_freed_slot_idles_no_step(overlaps):
    engine = make_engine(overlaps, batch=1)
    engine.generate([text(10), text(10, 1)], exactly(3))
    assert engine.executor.steps == [[(0, 10)], [(10, 1)], [(11, 1)]] * 2


def test_the_next_step_is_submitted_before_the_last_is_awaited():
    engine, events = make_engine(overlaps=True), []
    submit = engine.executor.submit

    def recorded(chunks):
        wait, number = submit(chunks), len(engine.executor.steps)
        events.append(f"submit {number}")
        return lambda: events.append(f"wait {number}") or wait()

    engine.executor.submit = recorded
    engine.generate([text(5)], exactly(3))
    assert events == ["submit 1", "submit 2", "wait 1", "submit 3", "wait 2", "wait 3"]


@both_modes
def test_requests_that_arrive_together_compute_their_prefix_once(overlaps):
    engine = make_engine(overlaps)
    requests = engine.generate([[*text(992), kind, kind] for kind in range(16)], exactly(1))
    assert engine.executor.tokens_computed == 992 + 16 * 2
    assert [request.cached_tokens for request in requests] == [0] + [992] * 15


@both_modes
def test_the_next_turn_of_a_chat_reuses_the_reply_too(overlaps):
    engine = make_engine(overlaps)
    [first] = engine.generate([text(40)], exactly(57))
    [second] = engine.generate([[*first.tokens, 1, 2]], exactly(1))
    assert second.cached_tokens == 3 * BLOCK_SIZE


@both_modes
def test_a_long_prompt_does_not_hold_up_decoding(overlaps):
    engine = make_engine(overlaps, step_tokens=64)
    engine.generate([text(4), text(1000, 1)], exactly(30))
    assert [step[0] for step in engine.executor.steps[1:30]] == [(position, 1) for position in range(4, 33)]


def test_a_pool_that_fits_the_limits_exactly_runs_a_full_batch():
    engine = make_engine(batch=4, length=64, blocks=8)
    engine.generate([text(40, kind) for kind in range(4)], exactly(None))
    assert all(len(step) == 4 for step in engine.executor.steps)


@both_modes
def test_a_listener_hears_every_token_and_can_end_the_reply(overlaps):
    engine, heard = make_engine(overlaps), []
    request = engine.prepare(text(5), exactly(50))
    request.listener = lambda token, reason: heard.append(token) or len(heard) == 4
    engine.add(request)
    while engine.busy:
        engine.step()
    assert (request.reply, request.finish_reason) == (heard, "stop")
    assert len(heard) == 4


@pytest.mark.parametrize("mode", ["plain", "overlaps", "speculates"])
@pytest.mark.parametrize("broken_step", [0, 1, 2, 3, 9])
@pytest.mark.parametrize("state_pool", [None, StatePoolConfig(3, 8, 8)], ids=["attention", "recurrent"])
def test_requests_survive_an_interrupted_step(mode, broken_step, state_pool):
    pools = [PoolConfig(200, states=state_pool)]
    engine = make_engine(mode == "overlaps", step_tokens=64, pools=pools)
    if mode == "speculates":
        with_draft(engine, pools=pools)
    requests = [engine.prepare(text(70), exactly(40, temperature=1, seed=seed, prompt_logprobs=1)) for seed in range(3)]
    Rotating(requests[0], delay=1)
    for request in requests:
        engine.add(request)
    for _ in range(broken_step):
        engine.step()

    def interrupt(chunks):
        del engine.executor.submit
        raise KeyboardInterrupt

    engine.executor.submit = interrupt
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    while engine.busy:
        engine.step()
    assert [request.reply for request in requests] == [reply_alone(request) for request in requests]
    assert all(request.prompt_logprobs == prompt_logprobs_alone(request) for request in requests)


def test_seeds_give_unrelated_uniform_numbers():
    engine = make_engine()
    requests = [engine.prepare([1], SamplingParams(seed=seed)) for seed in range(-20, 20)]
    numbers = [request.uniform(position) for request in requests for position in range(250)]
    assert len(set(numbers)) == len(numbers)
    assert all(900 < sum(int(number * 10) == tenth for number in numbers) < 1100 for tenth in range(10))


@pytest.mark.parametrize(
    ("prompt", "blocks", "message"),
    [
        (text(200), 99, "200 tokens.*limit is 128"),
        (text(128), 99, "128 tokens.*limit is 128"),
        (text(100), 2, "100 tokens.*KV cache holds 64"),
        ([], 99, "empty"),
        ([1, 50], 99, "Token id 50"),
        ([-1, 3], 99, "Token id -1"),
        ([1.5], 99, "integers"),
    ],
)
def test_bad_prompts_are_refused(prompt, blocks, message):
    with pytest.raises(TrtkitError, match=message):
        make_engine(length=128, blocks=blocks).prepare(prompt, exactly(1))


def test_a_block_is_reused_only_after_the_prefix_that_it_followed():
    engine, start, rest = make_engine(), text(BLOCK_SIZE), text(40, 1)
    requests = [engine.generate([prompt], exactly(2))[0] for prompt in ([*start, 1], start + rest, rest, start + rest)]
    assert [request.cached_tokens for request in requests] == [0, 32, 0, 64]


def run_beside(engine, prompts, steps):
    """The chunks of some steps, after `prompts` have joined a request that is decoding."""
    engine.add(engine.prepare(text(4), exactly(500)))
    engine.step()
    for prompt in prompts:
        engine.add(engine.prepare(prompt, exactly(1)))
    for _ in range(steps):
        engine.step()
    return engine.executor.steps[1:]


def test_prompts_take_only_their_share_of_a_step_while_others_decode():
    engine = make_engine(prompt_share=lambda position: 64 if position < 100 else 16)
    steps = run_beside(engine, [text(150, 1), text(100, 2)], 5)
    assert [step[1:] for step in steps] == [[(0, 64)], [(64, 64)], [(128, 16)], [(144, 6), (0, 10)], [(10, 64)]]


def test_prompts_that_arrive_together_fill_their_steps_unless_they_are_long():
    engine = make_engine(prompt_share=lambda position: 64)
    engine.generate([*(text(256, kind) for kind in range(4)), text(1000, 4)], exactly(50))
    assert [sum(count for _, count in step) for step in engine.executor.steps[:4]] == [512, 512, 3 + 2 + 64, 4 + 64]


@both_modes
@pytest.mark.parametrize("pools", [[PoolConfig(3, 64)], [PoolConfig(64), PoolConfig(3, 64)]], ids=["windowed", "mixed"])
def test_a_request_far_longer_than_its_windowed_pool_runs(overlaps, pools):
    engine = make_engine(overlaps, pools=pools)
    [request] = engine.generate([text(1500)], exactly(200))
    assert (request.reply, request.preemptions) == (reply_alone(request), 0)
    assert engine.executor.tokens_computed == 1699


@pytest.mark.parametrize("pools", [[PoolConfig(8, 64)], [PoolConfig(64), PoolConfig(8, 64)]], ids=["windowed", "mixed"])
def test_a_prefix_is_reused_where_its_last_window_is_cached(pools):
    engine = make_engine(pools=pools)
    [first] = engine.generate([text(1000)], exactly(30))
    [longer] = engine.generate([[*first.tokens, 1]], exactly(3))
    [shorter] = engine.generate([text(500)], exactly(3))
    assert (longer.cached_tokens, shorter.cached_tokens) == (1024, 0)
    assert [longer.reply, shorter.reply] == [reply_alone(longer), reply_alone(shorter)]


@both_modes
def test_a_draft_saves_steps_and_computes_its_prompt_once(overlaps):
    engine = with_draft(make_engine(overlaps))
    [request] = engine.generate([text(600)], exactly(300))
    assert request.reply == reply_alone(request)
    assert len(engine.executor.steps) == 2 + 299 - engine.speculator.num_accepted_tokens < 200
    assert engine.speculator.num_accepted_tokens < engine.speculator.num_draft_tokens
    assert engine.speculator.draft._engine.executor.tokens_computed < 600 + 2 * 300


def test_a_listener_ends_a_reply_among_accepted_draft_tokens():
    for count in range(1, 12):
        engine, heard = with_draft(make_engine()), []
        request = engine.prepare(text(5), exactly(50))
        request.listener = lambda token, reason, heard=heard, count=count: heard.append(token) or len(heard) == count
        engine.add(request)
        while engine.busy:
            engine.step()
        assert request.reply == heard == reply_alone(request)[:count]


@both_modes
def test_a_scored_prompt_is_computed_once_in_bounded_steps_and_serves_later_requests(overlaps):
    engine, prompt = make_engine(overlaps, step_tokens=2048), text(1500)
    engine.generate([prompt], exactly(1))
    [scored] = run(engine, engine.prepare(prompt, exactly(4, prompt_logprobs=3)))
    assert (scored.prompt_logprobs, scored.reply) == (prompt_logprobs_alone(scored), reply_alone(scored))
    assert (scored.cached_tokens, scored.logits) == (0, None)
    assert (engine.executor.tokens_computed, engine.executor.most_logit_rows) == (1500 + 1503, MAX_SCORING_TOKENS)
    assert engine.generate([prompt], exactly(1))[0].cached_tokens == 1472


@both_modes
def test_a_request_that_is_preempted_while_scoring_resumes_from_its_cached_blocks(overlaps):
    engine = make_engine(overlaps, step_tokens=50)
    request = engine.prepare(text(200), exactly(2, prompt_logprobs=1))
    engine.add(request)
    engine.step()
    engine.step()
    engine.scheduler._preempt(request)
    run(engine)
    assert engine.executor.steps[2] == [(96, 50)]
    assert (request.prompt_logprobs, request.reply) == (prompt_logprobs_alone(request), reply_alone(request))


@pytest.mark.parametrize("top_k", [21, -1, "2"])
def test_bad_prompt_logprobs_are_refused(top_k):
    with pytest.raises(TrtkitError, match="prompt_logprobs"):
        exactly(1, prompt_logprobs=top_k)


@pytest.mark.parametrize("kind", ["in turn", "overlapping", "drafting"])
def test_min_tokens_and_replies_of_no_tokens_however_steps_run(kind):
    engine = with_draft(make_engine(), lookup=True) if kind == "drafting" else make_engine(kind == "overlapping")
    bias = {END_TOKEN: 100, END_TOKEN + 1: 50}
    lengths = range(12)
    held = [engine.prepare(text(33), SamplingParams(min_tokens=n, logit_bias=bias, temperature=0)) for n in lengths]
    scored = [engine.prepare(text(n), SamplingParams(max_tokens=0, prompt_logprobs=1)) for n in (1, 32, 33, 600, 600)]
    for requests in ([*held[:6], *scored], *([request] for request in held[6:])):  # a steady batch gets draft tokens
        run(engine, *requests)
    assert [request.reply for request in held] == [[END_TOKEN + 1] * n + [END_TOKEN] for n in lengths]
    assert all((request.reply, request.finish_reason) == ([], "length") for request in scored)
    assert all(request.prompt_logprobs == prompt_logprobs_alone(request) for request in scored)
    assert holds_no_block(engine.scheduler.kv_cache)
    assert kind != "drafting" or engine.speculator.num_draft_tokens


def test_draft_tokens_are_verified_under_penalties_and_masks_without_returning_logits():
    engine = with_draft(make_engine())
    request = engine.prepare(text(5), exactly(300, temperature=0.5, seed=1, frequency_penalty=0.1))
    Rotating(request)
    submit = engine.executor.submit
    engine.executor.submit = lambda chunks: None if chunks[0].wants_logits else submit(chunks)
    run(engine, request)
    assert request.reply == reply_alone(request)
    assert engine.speculator.num_accepted_tokens > 0


def test_a_cache_that_cannot_rewind_gets_no_prefix_reuse_and_no_draft_tokens():
    pools = [PoolConfig(50), PoolConfig(50, 40, can_rewind=False)]
    engine = with_draft(make_engine(pools=pools), lookup=True)
    for _ in range(2):
        [request] = engine.generate([text(100)], exactly(50))
        assert (request.cached_tokens, request.reply) == (0, reply_alone(request))
    assert (engine.can_speculate, engine.speculator.num_draft_tokens) == (False, 0)
    with pytest.raises(TrtkitError, match="cannot be a draft model"):
        with_draft(make_engine(), pools=pools)
