"""Which prefixes a model with recurrent layers reuses. `test_engine.py` checks its replies under random traffic."""

from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake_executor import VOCAB_SIZE, FakeExecutor, text
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.config import SAVED_PER_REQUEST, PoolConfig, StatePoolConfig
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import RequestGroup
from trtkit.runtime.speculative.draft_model import DraftModel
from trtkit.runtime.speculative.planner import Speculator

STATES = StatePoolConfig(num_running=8, num_saved=100, max_idle=16)


def make_engine(states=STATES, blocks=2000, errs=False):
    limits = Limits(8, 4096, 512)
    return Engine(FakeExecutor(limits, [PoolConfig(blocks, states=states)], errs=errs), limits, vocab_size=VOCAB_SIZE)


def greedy(count):
    return SamplingParams(max_tokens=count, ignore_eos=True, temperature=0)


def run(engine, prompts, count=1, salt=None):
    """Each prompt is a call of its own."""
    requests = [engine.prepare(list(prompt), greedy(count)) for prompt in prompts]
    for request in requests:
        request.cache_salt, request.group = salt, RequestGroup()
        engine.add(request)
    while engine.busy:
        engine.step()
    return requests


def cached(engine, prompt, salt=None):
    return run(engine, [prompt], salt=salt)[0].cached_tokens


def test_the_next_turn_of_a_chat_reuses_the_reply():
    engine = make_engine()
    [first] = run(engine, [text(40)], 300)
    assert cached(engine, [*first.tokens, 1, 2]) == 320
    assert len(engine.executor.recurrent) == 3  # its own, the prompt's, and one for the whole reply


def test_a_turn_whose_template_drops_the_thinking_reuses_all_that_came_before():
    for length in range(200, 200 + BLOCK_SIZE):
        engine, history, opens_thinking = make_engine(), text(length), [49] * 4
        run(engine, [history + opens_thinking], 100)
        assert cached(engine, history + text(50, 1)) >= length - 4 - BLOCK_SIZE


def test_a_prompt_outlasts_the_other_requests_that_come_and_go_during_its_reply():
    engine = make_engine()
    engine.add(engine.prepare(text(110), greedy(1000)))
    for kind in range(1, 45):
        engine.add(engine.prepare(text(50, kind), greedy(2)))
        for _ in range(10):
            engine.step()
    run(engine, [])
    assert cached(engine, text(100) + text(30, 1)) == 96


def test_samples_of_one_prompt_compute_it_once():
    engine = make_engine()
    requests = engine.generate([text(1000)] * 4, greedy(1))
    assert [request.cached_tokens for request in requests] == [0, 992, 992, 992]
    assert engine.executor.tokens_computed == 1000 + 3 * 8


def test_requests_that_arrive_together_compute_their_system_prompt_once():
    prompts = [text(700) + text(150, kind) for kind in range(1, 6)]
    for requests in make_engine().generate(prompts, greedy(1)), run(make_engine(), prompts):
        assert [request.cached_tokens for request in requests] == [0] + [672] * 4


def test_requests_in_turn_reuse_most_of_a_shared_text_and_then_all_of_it():
    engine = make_engine()
    assert [cached(engine, text(2000) + text(100, kind)) for kind in range(1, 5)] == [0, 1824, 1984, 1984]


def test_blocks_that_were_computed_again_for_want_of_a_state_last_as_long_as_those_after_them():
    engine, longer = make_engine(blocks=13), text(70) + text(130, 1)
    prompts = text(110), text(110, 2), longer, text(200, 3), longer
    assert [cached(engine, prompt) for prompt in prompts] == [0, 0, 0, 0, 192]


def test_a_state_is_shared_only_under_one_salt():
    engine = make_engine()
    assert [cached(engine, text(100), salt) for salt in ("a", "b", None, "a")] == [0, 0, 0, 96]


def test_the_least_recently_used_state_goes_first():
    engine = make_engine(StatePoolConfig(1, 3, 3))
    assert [cached(engine, text(50, kind)) for kind in (0, 1, 2, 0, 3, 0, 2, 1)] == [0, 0, 0, 32, 0, 32, 32, 0]


def test_a_preempted_request_resumes_from_its_latest_block():
    engine = make_engine()
    request = engine.prepare(text(20), greedy(200))
    engine.add(request)
    while request.computed < 140:
        engine.step()
    engine.scheduler._preempt(request)
    engine.step()
    assert engine.executor.steps[-1] == [(128, 13)]


def test_no_more_requests_run_than_have_room_for_a_state():
    engine = make_engine(StatePoolConfig(3, 0, 0))
    engine.generate([text(10, kind) for kind in range(8)], greedy(5))
    assert max(map(len, engine.executor.steps)) == 3


def test_rejected_draft_tokens_cost_no_recomputation_in_either_model():
    engine, draft = make_engine(), make_engine(errs=True)
    engine.speculator = speculator = Speculator(False, DraftModel(draft, VOCAB_SIZE, clock=float), clock=float)
    [request] = run(engine, [text(600)], 300)
    assert request.reply == run(make_engine(), [text(600)], 300)[0].reply
    assert 100 < speculator.num_accepted_tokens < speculator.num_draft_tokens
    assert engine.executor.tokens_computed == 899 + speculator.num_draft_tokens - speculator.num_accepted_tokens
    assert 0 < engine.executor.replayed <= speculator.num_accepted_tokens
    assert draft.executor.tokens_computed < 600 + 2 * 300

    before = draft.executor.tokens_computed
    assert run(engine, [[*request.tokens, 1]], 10)[0].cached_tokens >= 864
    assert draft.executor.tokens_computed < before + 100


@settings(max_examples=25)
@given(
    calls=st.lists(st.lists(st.tuples(st.integers(1, 600), st.integers(0, 2)), min_size=1, max_size=4), max_size=5),
    num_saved=st.sampled_from([4, 5, 9, 100]),
    blocks=st.sampled_from([25, 2000]),
)
def test_long_prompts_reply_the_same_in_bounded_memory(calls, num_saved, blocks):
    engine = make_engine(StatePoolConfig(3, num_saved, max_idle=8), blocks)
    for call in calls:
        prompts = [text(length) + text(20, kind) for length, kind in call]
        expected = run(make_engine(None), prompts, 35)
        assert [request.reply for request in run(engine, prompts, 35)] == [request.reply for request in expected]
    assert len(engine.executor.recurrent) <= 3 + 8 + 3 * SAVED_PER_REQUEST
