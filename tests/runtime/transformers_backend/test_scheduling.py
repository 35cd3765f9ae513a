"""Replies do not depend on what the scheduler does with a request, and the caches stay within the pool."""

import json
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.any_model_checks import logits_of
from support.any_models import sample_windows
from support.speculation import eager
from support.transformers_backend import check_replies, open_engine, reference_network, run
from trtkit import LLM, SamplingParams, TrtkitError
from trtkit.bench import bench
from trtkit.model.limits import Limits
from trtkit.quantize import quantize
from trtkit.runtime.transformers import findings
from trtkit.runtime.transformers.model_calls import ModelCalls

TEXTS = sample_windows(3, 80).tolist()
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
POOL_TOKENS = 160


@pytest.fixture(scope="module")
def opened(tiny):
    return cache(
        lambda kind: (
            open_engine(tiny(kind), Limits(4, 128, 48), kv_cache_tokens=POOL_TOKENS),
            reference_network(tiny(kind)),
        )
    )


@pytest.fixture
def passes():
    """The shape of the tokens of each forward pass so far."""
    with mock.patch.object(ModelCalls, "cached", autospec=True, side_effect=ModelCalls.cached) as cached:
        yield lambda: [np.shape(call.args[2]) for call in cached.call_args_list]


@pytest.mark.parametrize("kind", ["persimmon", "gemma2", "mamba"])
@settings(max_examples=5)
@given(st.lists(st.tuples(st.sampled_from(TEXTS), st.integers(1, 70), st.integers(1, 6)), min_size=3, max_size=5))
def test_any_traffic(opened, kind, traffic):
    engine, network = opened(kind)
    check_replies(network, run(engine, [text[:length] for text, length, _ in traffic], [x for *_, x in traffic]))


@pytest.mark.parametrize("kind", ["persimmon", "gemma2"])
def test_preemption_keeps_the_caches_within_the_pool(opened, kind):
    engine, network = opened(kind)
    params, executor = SamplingParams(max_tokens=40, temperature=0, ignore_eos=True, logprobs=1), engine.executor
    requests = [engine.prepare([*TEXTS[2][1:34], token], params) for token in (5, 6, 7)]  # with a block in common
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
        assert sum(x.state.length for x in executor._cached.values() if not x.is_idle) <= POOL_TOKENS
        assert sum(x.state.length for x in executor._idle) <= POOL_TOKENS
    assert any(request.preemptions for request in requests)
    check_replies(network, requests)


def test_requests_of_any_lengths_share_their_forward_passes(opened, passes):
    engine, _ = opened("persimmon")
    run(engine, [text[:length] for text, length in zip(TEXTS, (4, 9, 6), strict=True)], (3, 2, 3))
    assert passes()[-3:] == [(3, 9), (3, 1), (2, 1)]


def test_a_prefix_is_copied_only_under_the_same_salt(opened, passes):
    engine, network = opened("persimmon")
    for salt, end, hit in [("a", 5, 0), ("a", 6, 32), ("b", 7, 0), ("b", 8, 32)]:
        request = engine.prepare([*TEXTS[0][3:40], end], SamplingParams(max_tokens=1, temperature=0, logprobs=1))
        request.cache_salt, before = salt, len(passes())
        engine.add(request)
        engine.step()
        assert request.cached_tokens == hit and passes()[before:] == [(1, 38 - hit)]
        check_replies(network, [request])


@pytest.mark.parametrize("kind", ["persimmon", "mamba"])
def test_logits_and_scores_of_a_prompt_that_takes_two_steps(opened, kind):
    engine, network = opened(kind)
    expected = torch.from_numpy(logits_of(network, torch.tensor([TEXTS[1]]))[0])
    raw, scored = engine.prepare(TEXTS[1], None), engine.prepare(TEXTS[1], replace(GREEDY, prompt_logprobs=0))
    engine.add(raw)
    engine.add(scored)
    while engine.busy:
        engine.step()
    np.testing.assert_allclose(raw.logits, expected, atol=2e-5 * expected.abs().max().item())
    wanted = expected.log_softmax(-1)[range(79), TEXTS[1][1:]]
    np.testing.assert_allclose([own.chosen for own in scored.prompt_logprobs], wanted, atol=1e-4)


def test_a_step_that_is_interrupted_leaves_no_trace(opened):
    engine, network = opened("persimmon")
    request = engine.prepare(TEXTS[0][:5], SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=1))
    engine.add(request)
    engine.step()
    layer = engine.executor._calls.network.base_model.layers[2]
    with mock.patch.object(layer, "forward", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        engine.step()
    while engine.busy:
        engine.step()
    check_replies(network, [request])


def test_auto_takes_it_last_and_says_so(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path))
    with pytest.raises(TrtkitError, match=r"no family.*--backend transformers runs it"):
        LLM(tiny("persimmon"), backend="native")
    with pytest.raises(TrtkitError, match="no 8-bit KV cache"):
        LLM(tiny("persimmon"), kv_cache="fp8")
    with LLM(tiny("persimmon")) as llm:
        schema = SamplingParams(max_tokens=20, temperature=0, json_schema={"enum": ["yes", "no"]})
        assert llm.backend == "transformers" and json.loads(llm.generate("Well?", schema)[0].outputs[0].text)
        abilities = llm.engine.executor.abilities
    said = capsys.readouterr().err
    assert "Why transformers" in said and "no family for the model type persimmon" in said and "slow path" in said

    monkeypatch.setattr(findings, "check_model", lambda _: pytest.fail("the same engine was checked again"))
    with LLM(llm.folder) as llm:
        assert llm.engine.executor.abilities == abilities
    timed = bench(llm.folder, input_len=4, output_len=2, runs=1)
    assert (timed.backend, timed.decode_share_of_bandwidth) == ("transformers", None)
    with pytest.raises(TrtkitError, match="needs a model with a family"):
        bench(tiny("persimmon"), random_weights=True)


def test_speculation_changes_no_reply(tiny, tmp_path):
    prompts = [TEXTS[0][:6] * 3, TEXTS[1][:9]]
    draft = quantize(tiny("persimmon"), tmp_path / "draft", quant="int4", layers="all")  # which is sometimes wrong
    with eager(LLM(tiny("persimmon"), quant="none", draft=draft, prompt_lookup=True)) as llm:
        found, speculator = llm.generate(prompts, GREEDY), llm.engine.speculator
        assert 0 < speculator.num_accepted_tokens < speculator.num_draft_tokens
        llm.engine.speculator = None
        assert [x.outputs[0].token_ids for x in found] == [
            x.outputs[0].token_ids for x in llm.generate(prompts, GREEDY)
        ]
    with pytest.raises(TrtkitError, match="cannot drop a rejected draft token"):
        LLM(tiny("mamba"), quant="none", prompt_lookup=True)
