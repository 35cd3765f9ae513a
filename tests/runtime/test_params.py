"""Settings at the edges of their ranges, on the CPU's own sampler."""

import multiprocessing
import random

import numpy as np
import pytest
from scipy.special import log_softmax

from support.tiny_chat import save_chat_model
from trtkit import LLM, SamplingParams, TrtkitError
from trtkit.runtime.sampling import is_plain, sample
from trtkit.runtime.step import SamplingMetadata


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(save_chat_model(tmp_path_factory.mktemp("chat")), quant="none", device="cpu", threads=1) as llm:
        yield llm


def replies(llm, **options):
    [result] = llm.generate("Hello", SamplingParams(max_tokens=12, ignore_eos=True, **options))
    return [tuple(output.token_ids) for output in result.outputs]


@pytest.mark.parametrize(
    "options",
    [{"top_p": 0}, {"top_p": 1e-50}, {"top_p": 1e-40}, {"top_p": 0, "temperature": 1e300}, {"temperature": 1e-50}],
)
def test_what_vanishes_in_float32_is_greedy(llm, options):
    assert replies(llm, **options) == replies(llm, temperature=0)


@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({"min_p": 1e-50}, {}),
        ({"top_p": 1 - 1e-12}, {}),
        ({"top_k": 10**400}, {}),
        ({"presence_penalty": 1e-50}, {}),
        ({"temperature": 10**400}, {"temperature": 1e9}),
    ],
    ids=lambda options: ",".join(options),
)
def test_other_extremes_act_as_their_limits(llm, options, same):
    assert replies(llm, seed=1, **options) == replies(llm, seed=1, **same)


def test_a_seed_of_minus_one_is_no_seed_and_no_other_becomes_it(llm):
    assert replies(llm, seed=-1) != replies(llm, seed=-1)
    assert replies(llm, seed=-2, n=3) == replies(llm, seed=-2, n=3)


def _reply_of_worker(folder, found):
    random.seed(0)
    with LLM(folder, device="cpu", threads=1) as llm:
        found.put(replies(llm)[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_give_different_replies(llm):
    forking = multiprocessing.get_context("fork")
    found = forking.Queue()
    workers = [forking.Process(target=_reply_of_worker, args=(llm.folder, found), daemon=True) for _ in range(4)]
    for worker in workers:
        worker.start()
    assert len({found.get(timeout=120) for _ in workers}) == 4


def test_logit_bias_moves_the_choice_and_leaves_the_logprobs(llm):
    logits = llm.logits("Hello")[-1]
    second, best = logits.argsort()[-2:].tolist()
    gap = float(logits[best] - logits[second])
    for bias, expected in [({second: gap * 0.9}, best), ({str(second): gap * 1.1}, second), ({best: -100}, second)]:
        [result] = llm.generate("Hello", SamplingParams(max_tokens=1, temperature=0, logit_bias=bias, logprobs=0))
        assert result.outputs[0].token_ids == [expected]
        assert result.outputs[0].logprobs[0].chosen == pytest.approx(log_softmax(logits)[expected], abs=1e-4)


@pytest.mark.parametrize("min_tokens", [0, 1, 30])
@pytest.mark.parametrize("temperature", [0, 1])
def test_min_tokens_holds_back_every_end_token(llm, min_tokens, temperature):
    end = min(llm.engine.end_tokens)
    bias = {end: 100, 41: 80, 40: 50}  # the run of 40s is one that prompt lookup drafts
    params = SamplingParams(min_tokens=min_tokens, temperature=temperature, logit_bias=bias, stop_token_ids=[41, 10**9])
    [output] = llm.generate([[40] * 9], params)[0].outputs
    assert (output.token_ids, output.finish_reason) == ([40] * min_tokens + [end], "stop")


def test_min_tokens_counts_draft_tokens_and_yields_to_a_mask_that_allows_only_the_end():
    logits, params = np.array([0, 2, 1], np.float32), SamplingParams(temperature=0, min_tokens=3, stop_token_ids=[1])
    rows = [SamplingMetadata(params, 0.0, [0, 0, 0], 2, None, [0] * drafts) for drafts in range(3)]
    assert [(sample(logits, row), is_plain(row)) for row in rows] == [(2, False), (2, False), (1, True)]
    assert sample(logits, SamplingMetadata(params, 0.0, [0], 1, np.array([False, True, False]))) == 1


@pytest.mark.parametrize("length", [1, 70])
def test_a_prompt_is_scored_without_a_reply_whatever_the_cache_holds(llm, length):
    prompt = random.Random(length).choices(range(200), k=length)
    expected = log_softmax(llm.logits(prompt), axis=1)[range(length - 1), prompt[1:]]
    for _ in range(2):
        [request] = llm.engine.generate([prompt], SamplingParams(max_tokens=0, prompt_logprobs=1, logprobs=1))
        assert (request.tokens, request.logprobs, request.finish_reason) == (prompt, [], "length")
        assert [entry.chosen for entry in request.prompt_logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_prompt_without_a_reply_may_fill_the_engine(llm):
    prompt = [7] * llm.engine.max_length
    assert llm.generate(prompt, SamplingParams(max_tokens=0))[0].outputs[0].token_ids == []
    assert [
        piece.outputs[0].finish_reason for piece in llm.generate("a", SamplingParams(max_tokens=0), stream=True)
    ] == ["length"]
    with pytest.raises(TrtkitError, match="min_tokens is 3"):
        llm.generate(prompt[2:], SamplingParams(min_tokens=3))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logit_bias": {"a": 1}}, "must be token ids"),
        ({"logit_bias": {-1: 1}}, "must be token ids"),
        ({"logit_bias": {1: 101}}, "from -100 to 100"),
        ({"logit_bias": {1: float("nan")}}, "from -100 to 100"),
        ({"logit_bias": {10**8: 1}}, "outside the vocabulary"),
        ({"logit_bias": [1]}, "must map"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"choices": "yes"}, "a list"),
        ({"choices": []}, "a list"),
        ({"choices": [1]}, "strings"),
        ({"regex": "a", "choices": ["a"]}, "both regex and choices"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_bad_settings_are_refused(llm, options, cause):
    with pytest.raises(TrtkitError, match=cause):
        llm.generate("Hello", SamplingParams(**options))
