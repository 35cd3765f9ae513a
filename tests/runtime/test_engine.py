import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.fake_executor import VOCAB_SIZE, FakeExecutor, next_token, states
from trtkit.errors import TrtkitError
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.engine import Engine
from trtkit.runtime.params import SamplingParams

END_TOKEN = 7
both_modes = pytest.mark.parametrize("overlaps", [False, True])


def make_engine(overlaps=False, batch=16, length=2048, step_tokens=512, blocks=200, **options):
    limits = Limits(batch, length, step_tokens)
    executor = FakeExecutor(limits, blocks, overlaps)
    return Engine(executor, limits, vocab_size=VOCAB_SIZE, end_tokens=[END_TOKEN], **options)


def exactly(count, **options):
    return SamplingParams(max_tokens=count, ignore_eos=True, **{"temperature": 0} | options)


def text(length, kind=0):
    return [(position * position + kind * (position + 1)) % VOCAB_SIZE for position in range(length)]


class Rotating:
    """A constraint whose every mask depends on the token before."""

    def __init__(self, last):
        self.last = last

    def allowed(self):
        return np.arange(VOCAB_SIZE) % 5 == (self.last + 1) % 5

    def advance(self, token):
        self.last = token


def reply_alone(request):
    tokens = request.tokens[: request.prompt_length]
    while len(tokens) < request.max_length:
        uniform = request.uniform(len(tokens)) if request.is_random else 0.0
        allowed = None if request.draw.allowed is None else Rotating(tokens[-1]).allowed()
        tokens.append(next_token(states(tokens)[-1], uniform, allowed))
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
    ignore_eos=st.booleans(),
    logprobs=st.sampled_from([None, 0]),
)
additions = st.tuples(st.just("add"), st.lists(st.tuples(prompts, params | params | st.none()), min_size=1, max_size=4))
actions = st.one_of(
    additions,
    st.tuples(st.just("step"), st.integers(1, 40)),
    st.tuples(st.just("cancel"), st.integers(0, 20)),
    st.tuples(st.just("follow up"), st.integers(0, 20)),
)


@both_modes
@settings(max_examples=200)
@given(
    first=additions,
    script=st.lists(actions, min_size=3, max_size=12),
    batch=st.integers(1, 6),
    step_tokens=st.sampled_from([1, 3, 31, 32, 50, 512]),
    blocks=st.sampled_from([3, 4, 5, 6, 8, 30]),
    max_idle_blocks=st.sampled_from([None, 0, 2]),
)
def test_any_traffic_gives_each_request_its_own_reply(
    overlaps, first, script, batch, step_tokens, blocks, max_idle_blocks
):
    engine = make_engine(overlaps, batch, 130, step_tokens, blocks, max_idle_blocks=max_idle_blocks)
    requests = []

    def add(prompt, params):
        requests.append(engine.prepare(prompt, params))
        if params and params.seed == 2:
            requests[-1].constrain(Rotating(prompt[-1]))
        engine.add(requests[-1])

    for action, argument in [first, *script]:
        if action == "add":
            for prompt, params in argument:
                add(prompt, params)
        elif action == "step":
            for _ in range(argument):
                engine.step()
        elif action == "cancel":
            engine.cancel(requests[argument % len(requests)])
        else:
            add([*requests[argument % len(requests)].tokens, 1][: engine.max_length - 1], exactly(5))
    for _ in range(20_000):
        if not engine.busy:
            break
        engine.step()

    assert not engine.busy
    assert engine.scheduler.allocator.free_blocks == blocks
    for request in requests:
        if request.draw is None:
            if request.finish_reason != "cancelled":
                assert request.logits[:, 0].tolist() == [state % 1000 for state in states(request.tokens)]
            continue
        expected = reply_alone(request)
        if request.finish_reason == "cancelled":
            assert request.reply == expected[: len(request.reply)]
        else:
            assert request.reply == expected
            assert request.finish_reason == ("stop" if expected[-1] in request.end_tokens else "length")
        if request.draw.params.logprobs is not None:
            assert [-entry.chosen for entry in request.logprobs] == request.reply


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


@both_modes
@pytest.mark.parametrize("broken_step", [0, 1, 2, 5])
def test_requests_survive_an_interrupted_step(overlaps, broken_step):
    engine = make_engine(overlaps, step_tokens=64)
    requests = [engine.prepare(text(70), exactly(9, temperature=1, seed=seed)) for seed in range(3)]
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
