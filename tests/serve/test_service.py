import math
import threading
from contextlib import closing

import pytest

from support.fake_executor import VOCAB_SIZE, FakeExecutor
from support.servers import wait_until
from support.tiny_chat import save_chat_model
from trtkit import LLM
from trtkit.errors import TrtkitError
from trtkit.model.limits import Limits
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.shared import SharedEngine
from trtkit.serve.service import Load, Overloaded, Service

LIMITS = Limits(2, 10**6, 64)
BLOCKS = 1000


@pytest.fixture(params=[False, True], ids=["in turn", "overlapping"])
def service(request):
    engine = Engine(FakeExecutor(LIMITS, [PoolConfig(BLOCKS)], request.param), LIMITS, vocab_size=VOCAB_SIZE)
    with closing(Service(SharedEngine(engine), None, max_queue=2)) as service:
        yield service


def start(service, prompts=([1, 2],), **options):
    call, over = service.prepare(prompts, SamplingParams(**options), streams=False), threading.Event()
    service.submit(call, over.set)
    return call, lambda: over.wait(30) and call.outcome


def alone(service, prompts, **options):
    """While the service is idle."""
    return [request.reply for request in service.engine.generate(prompts, SamplingParams(**options))]


def test_replies_are_numbered_across_prompts(service):
    replies = alone(service, [[1], [1], [2, 3], [2, 3]], max_tokens=5, temperature=0)
    call, outcome = start(service, [[1], [2, 3]], n=2, max_tokens=5, temperature=0)
    assert outcome() == "finished"
    assert [(piece.index, list(piece.token_ids)) for piece in call.take()] == list(enumerate(replies))
    assert (call.prompt_tokens, call.generated_tokens) == (3, 20)


@pytest.mark.parametrize(("interval", "sizes"), [(0, [1] * 6), (math.inf, [1, 5])])
def test_a_stream_begins_and_ends_at_once_and_grows_at_each_flush(service, monkeypatch, interval, sizes):
    monkeypatch.setattr("trtkit.serve.service._FLUSH_INTERVAL_PER_CALL", interval)
    monkeypatch.setattr("trtkit.serve.service._MAX_FLUSH_INTERVAL", interval)
    [reply] = alone(service, [[1, 2]], max_tokens=6, seed=1)
    call = service.prepare([[1, 2]], SamplingParams(max_tokens=6, seed=1), streams=True)
    pieces, over = [], threading.Event()

    def wake():
        pieces.extend(piece.token_ids for piece in call.take())
        if call.outcome:
            over.set()

    service.submit(call, wake)
    assert over.wait(30)
    assert list(map(len, pieces)) == sizes
    assert [token for piece in pieces for token in piece] == reply


def test_room_is_counted_in_replies_and_comes_back(service):
    with pytest.raises(TrtkitError, match="5 replies, and this server takes 4"):
        start(service, n=5)
    calls = [start(service, n=4), start(service, n=2)]  # the largest counts as one
    with pytest.raises(Overloaded):
        start(service, n=2)
    calls.append(start(service))
    with pytest.raises(Overloaded):
        start(service)
    for call, outcome in calls:
        service.cancel(call)
        assert outcome() == "cancelled"
    assert service.load() == Load(0, 0, 0, BLOCKS)
    assert start(service, n=4, max_tokens=1)[1]() == "finished"


@pytest.mark.parametrize(("streams", "cause"), [(False, "Stream it"), (True, "read so slowly")])
def test_output_that_nobody_takes_is_bounded(service, monkeypatch, streams, cause):
    monkeypatch.setattr("trtkit.serve.service.MAX_BACKLOG", 600)
    call = service.prepare([[1]], SamplingParams(n=2, logprobs=2), streams)
    service.submit(call, lambda: None)
    wait_until(lambda: call.outcome)
    assert (call.outcome, cause in call.error, call.generated_tokens) == ("refused", True, 202)


def test_a_call_leaves_slots_free_in_an_engine_that_cannot_make_way():
    class InOrder(BaseEngine):
        def add(self, request):
            self._unfinished[request] = None

        def step(self):
            for request in list(self._unfinished)[: self.limits.max_batch_size]:
                self._extend(request, 1)

        def release(self): ...
        def _remove(self, request): ...

    with closing(Service(SharedEngine(InOrder(Limits(8, 10**9, 64), 10**9, VOCAB_SIZE, [])), None)) as service:
        assert start(service, n=30, max_tokens=2)[1]() == "finished"
        start(service, n=1024)
        assert start(service, max_tokens=1)[1]() == "finished"
        assert (service.load().running, service.load().waiting) == (7, 1017)


def test_a_failed_step_fails_its_calls_and_the_next_ones_run(service, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(service.engine.executor, "submit", lambda chunks: 1 / 0)
        call, outcome = start(service)
        assert (outcome(), "ZeroDivisionError" in call.error) == ("failed", True)
    assert start(service, max_tokens=3)[1]() == "finished"
    assert service.failure is None


def test_an_engine_beyond_repair_is_reported(service, monkeypatch):
    monkeypatch.setattr(service.engine, "step", lambda: 1 / 0)
    assert start(service)[1]() == "failed"
    service.close()
    assert "ZeroDivisionError" in service.failure


def test_another_thread_shares_the_engine_with_the_clients(service):
    params, shared = SamplingParams(max_tokens=200, temperature=0), service._shared
    expected = alone(service, [[1, 2], [3]], max_tokens=200, temperature=0)
    own = service.engine.prepare([3], params)
    call, outcome = start(service, max_tokens=200, temperature=0)
    with shared.running([own]):
        shared.run_until(lambda: own.finish_reason)
    assert outcome() == "finished"
    assert [list(call.take()[0].token_ids), own.reply] == expected


def test_a_prompts_salt_narrows_its_callers_and_never_widens_it(service):
    def cached(caller_salt, own_salt):
        prompt = {"prompt_token_ids": [1] * 40, "cache_salt": own_salt}
        call, over = service.prepare([prompt], SamplingParams(max_tokens=1), False, caller_salt), threading.Event()
        service.submit(call, over.set)
        assert over.wait(30)
        return call.cached_tokens

    salts = [(None, None), ("a", None), ("b", None), ("a", "b"), ("b", "b"), ("a", "c"), (None, "c")]
    assert [cached(*pair) for pair in salts] == [0] * len(salts)
    assert [cached(*pair) for pair in salts] == [32] * len(salts)


def test_closing_leaves_nobody_waiting(service):
    _, outcome = start(service)
    service.close()
    assert outcome() == "failed"
    with pytest.raises(Overloaded, match="shutting down"):
        start(service)


def test_it_drives_tensorrt_llm_too(trtllm, tmp_path):
    with LLM(save_chat_model(tmp_path), quant="none", backend="trtllm") as llm:
        [expected] = llm.generate("Hello", SamplingParams(temperature=0, max_tokens=6))
        with closing(Service(SharedEngine(llm.engine), llm.tokenizer)) as service:
            call, outcome = start(service, ["Hello"], temperature=0, max_tokens=6)
            assert (outcome(), call.take()[0].text) == ("finished", expected.outputs[0].text)
            assert service.load() == Load(0, 0, None, None)
            with pytest.raises(TrtkitError, match="--backend native"):
                start(service, ["Hello"], json_schema={})
        with pytest.raises(TrtkitError, match="neither logits nor log-probabilities"):
            llm.engine.prepare([1, 2], SamplingParams(prompt_logprobs=0))


def test_no_reply_is_taken_before_its_prompt_is_scored(service):
    call = service.prepare([[1, 2]], SamplingParams(n=2, prompt_logprobs=0), streams=True)
    first, second = call.unstarted
    assert (first.prompt_top_k, second.prompt_top_k) == (0, None)
    second.listener(3, None)
    assert call.take() == []
    first.listener(4, None)
    assert [list(piece.token_ids) for piece in call.take()] == [[4], [3]]
