"""One group of requests, however large, holds up no other."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake_executor import VOCAB_SIZE, FakeExecutor, text
from trtkit.model.limits import Limits
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import RequestGroup
from trtkit.runtime.speculative.draft_model import DraftModel
from trtkit.runtime.speculative.planner import Speculator


def make_engine(overlaps=False, batch=8, step_tokens=512, blocks=400, errs=False, **options):
    limits, pools = Limits(batch, 4096, step_tokens), [PoolConfig(blocks)]
    return Engine(FakeExecutor(limits, pools, overlaps, errs), limits, vocab_size=VOCAB_SIZE, **options)


def call(engine, prompts, max_tokens, priority=0, salt=None):
    requests = [engine.prepare(prompt, SamplingParams(max_tokens=max_tokens, temperature=0)) for prompt in prompts]
    group = RequestGroup(priority)
    for request in requests:
        request.group, request.cache_salt = group, salt
        engine.add(request)
    return requests


def run(engine, steps):
    for _ in range(steps):
        engine.step()


def steps_until(engine, condition):
    for steps in range(1000):
        if condition():
            return steps
        engine.step()
    raise AssertionError("It never happened.")


@settings(max_examples=60)
@given(
    overlaps=st.booleans(),
    batch=st.integers(2, 12),
    blocks=st.sampled_from([12, 20, 400]),
    length=st.sampled_from([1, 31, 40, 100]),
    kinds=st.sampled_from([1, 40]),
    step_tokens=st.sampled_from([16, 512]),
    head_start=st.integers(0, 50),
)
def test_a_short_request_starts_at_once_behind_any_crowd(
    overlaps, batch, blocks, length, kinds, step_tokens, head_start
):
    engine = make_engine(overlaps, batch, step_tokens, blocks)
    call(engine, [text(length, number % kinds) for number in range(100)], max_tokens=200)
    run(engine, head_start)
    [short] = call(engine, [[1, 2]], max_tokens=1)
    # One step may go to a prompt that is nearly done, and one to finding that the pool is full.
    assert steps_until(engine, lambda: short.reply) <= 3 + overlaps


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_request_behind_1024_replies_is_in_the_next_step(overlaps):
    engine = make_engine(overlaps)
    call(engine, [text(5)] * 1024, max_tokens=1000)
    run(engine, 5)
    [short] = call(engine, [[1, 2]], max_tokens=1)
    assert steps_until(engine, lambda: short.reply) == 1 + overlaps


def test_groups_even_out_and_then_stay():
    engine = make_engine(batch=9)
    groups = []
    for kind, size in enumerate([50, 50, 1]):
        groups.append(call(engine, [text(5, kind)] * size, max_tokens=1000))
        run(engine, 6)
    assert [sum(request in engine.scheduler.running for request in group) for group in groups] == [4, 4, 1]
    preemptions = sum(request.preemptions for group in groups for request in group)
    run(engine, 50)
    assert sum(request.preemptions for group in groups for request in group) == preemptions == 5


def test_with_one_slot_groups_take_turns():
    engine = make_engine(batch=1)
    many, few = call(engine, [[1]] * 50, max_tokens=2, priority=-1), call(engine, [[2]] * 2, max_tokens=2)
    steps_until(engine, lambda: few[1].finish_reason)
    assert sum(bool(request.reply) for request in many) == 2


def test_the_lowest_priority_starts_first():
    engine = make_engine(batch=1)
    first, second, urgent = (call(engine, [[1]], max_tokens=1, priority=priority)[0] for priority in (0, 0, -1))
    assert [steps_until(engine, lambda r=request: r.reply) for request in (urgent, first, second)] == [1, 1, 1]


@pytest.mark.parametrize("share", [None, lambda position: 32])
def test_shorter_prompts_overtake_a_long_one_which_keeps_half_of_each_step(share):
    engine = make_engine(step_tokens=64, prompt_share=share)
    call(engine, [[3]], max_tokens=1000)
    [longest] = call(engine, [text(3000)], max_tokens=1)
    run(engine, 2)
    [middle] = call(engine, [text(1000, 1)], max_tokens=1)
    run(engine, 2)
    [short], before = call(engine, [text(10, 2)], max_tokens=1), longest.computed
    assert steps_until(engine, lambda: short.reply) == 1
    steps = 1 + steps_until(engine, lambda: middle.reply)
    assert not longest.reply
    assert longest.computed - before >= steps * (16 if share else 32)


def test_prompts_of_one_length_go_in_order():
    engine = make_engine(step_tokens=64)
    requests = [call(engine, [text(640, kind)], max_tokens=1)[0] for kind in range(3)]
    assert [steps_until(engine, lambda r=request: r.reply) for request in requests] == [10, 10, 10]


def test_a_prompt_that_waits_for_the_whole_pool_neither_blocks_others_nor_starves():
    engine = make_engine(blocks=10)
    [oldest] = call(engine, [[1]], max_tokens=20)
    engine.step()
    [huge] = call(engine, [text(310)], max_tokens=1)
    [small] = call(engine, [[2]], max_tokens=300)
    assert steps_until(engine, lambda: small.reply) == 1
    steps_until(engine, lambda: oldest.finish_reason)
    assert steps_until(engine, lambda: huge.reply) <= 2
    assert small.preemptions == 1


def test_only_equal_salts_share_blocks_even_in_the_draft():
    engine, draft = make_engine(), make_engine(errs=True)
    engine.speculator = Speculator(False, DraftModel(draft, VOCAB_SIZE, clock=float), clock=float)
    cached, drafted = [], []
    for salt in ["a", "b", None, "a", None]:
        before = draft.executor.tokens_computed
        [request] = call(engine, [text(321)], max_tokens=6, salt=salt)
        steps_until(engine, lambda: not engine.busy)
        cached.append(request.cached_tokens)
        drafted.append(draft.executor.tokens_computed - before > 320)
    assert (cached, drafted) == ([0, 0, 0, 320, 320], [True, True, True, False, False])
