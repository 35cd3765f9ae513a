import gc
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from support.tiny_chat import save_chat_model
from support.tiny_models import save_tiny_model
from trtkit import LLM, SamplingParams, TrtkitError

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=1, seed=5)
PROMPTS = ["the sea", "你好", "a much longer prompt, " * 3, "END!"]
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(save_chat_model(tmp_path_factory.mktemp("model")), device="cpu") as llm:
        yield llm


def replies(results):
    return [result.outputs[0].token_ids for result in results]


def all_blocks_are_free(llm):
    return not llm.engine.busy and llm.engine.kv_cache_usage()[0] == 0


def test_a_greedy_reply_follows_the_logits(llm):
    [result] = llm.generate("the sea", replace(GREEDY, logprobs=2))
    [output] = result.outputs
    logits = llm.logits(result.prompt_token_ids + output.token_ids)[len(result.prompt_token_ids) - 1 : -1]
    assert logits.dtype == np.float32
    assert output.token_ids == logits.argmax(-1).tolist()
    assert output.finish_reason == "length"
    expected = logits.max(-1) - np.log(np.exp(logits).sum(-1))
    assert [entry.chosen for entry in output.logprobs] == pytest.approx(expected, abs=1e-2)
    assert [next(iter(entry.top)) for entry in output.logprobs] == output.token_ids


def test_prompt_logprobs_follow_the_logits_and_come_once(llm):
    params = replace(GREEDY, max_tokens=2, n=2, prompt_logprobs=0)
    [result] = llm.generate("the sea is wide", params)
    tokens, logits = result.prompt_token_ids, llm.logits(result.prompt_token_ids)
    expected = (logits - np.log(np.exp(logits).sum(-1, keepdims=True)))[range(len(tokens) - 1), tokens[1:]]
    first, *others = result.prompt_logprobs
    assert first is None and [entry.chosen for entry in others] == pytest.approx(expected, abs=1e-4)
    streamed = [piece.prompt_logprobs for piece in llm.generate(tokens, params, stream=True)]
    assert list(filter(None, streamed)) == [result.prompt_logprobs]


def test_every_form_of_a_prompt(llm):
    tokens = llm.tokenizer.encode("the sea")
    [expected] = replies(llm.generate("the sea", GREEDY))
    for prompt in (tokens, [tokens], np.array(tokens), np.array([tokens]), {"prompt": "the sea"}, iter(["the sea"])):
        assert replies(llm.generate(prompt, GREEDY)) == [expected]
    assert llm.generate([]) == []


def test_chat_takes_one_conversation_or_many(llm):
    [one] = llm.chat(CHAT, GREEDY)
    assert llm.tokenizer.decode(one.prompt_token_ids) == "<s><turn>user: Hello</s>\n<turn>assistant:"
    assert replies(llm.chat([CHAT, CHAT], GREEDY)) == replies([one, one])


def test_a_seeded_reply_does_not_depend_on_its_company(llm):
    alone = [replies(llm.generate(prompt, SEEDED))[0] for prompt in PROMPTS]
    assert replies(llm.generate(PROMPTS, SEEDED)) == alone
    [several] = llm.generate(PROMPTS[0], replace(SEEDED, n=3))
    assert several.outputs[0].token_ids == alone[0]
    assert len({tuple(output.token_ids) for output in several.outputs}) == 3


def test_unseeded_replies_differ(llm):
    first, second = replies(llm.generate(["a", "a"], replace(SEEDED, seed=None)))
    assert first != second


def test_streams_join_to_the_whole_results(llm):
    params = [SEEDED, replace(SEEDED, stop="a", max_tokens=400), replace(SEEDED, logprobs=1), GREEDY]
    pieces = list(llm.generate(PROMPTS, params, stream=True))
    for result in llm.generate(PROMPTS, params):
        own, [whole] = [piece.outputs[0] for piece in pieces if piece.index == result.index], result.outputs
        assert "".join(piece.text for piece in own) == whole.text
        assert [token for piece in own for token in piece.token_ids] == whole.token_ids
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + [whole.finish_reason]


def test_a_stop_string_across_tokens_ends_the_reply_before_it(llm):
    text = llm.generate("a", SEEDED)[0].outputs[0].text
    [output] = llm.generate("a", replace(SEEDED, stop=text[10:16]))[0].outputs
    assert (output.text, output.finish_reason) == (text[:10], "stop")
    assert len(output.token_ids) < SEEDED.max_tokens


def test_any_end_token_of_the_generation_config_ends_the_reply(llm, tmp_path):
    first, second = replies(llm.generate(PROMPTS[:2], SEEDED))
    ends = [first[3], second[5]]
    shutil.copytree(llm.folder, tmp_path / "moved")
    (tmp_path / "moved" / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    with LLM(tmp_path / "moved", device="cpu") as moved:
        outputs = [result.outputs[0] for result in moved.generate(PROMPTS[:2], replace(SEEDED, ignore_eos=False))]
    assert [output.token_ids for output in outputs] == [first[:4], second[:6]]
    assert [output.finish_reason for output in outputs] == ["stop", "stop"]
    assert outputs[0].text == llm.tokenizer.decode(first[:3])


def test_the_pool_is_no_larger_than_the_limits_can_use(llm):
    with LLM(llm.folder, device="cpu", max_batch_size=1, max_seq_len=128, kv_cache_tokens=10**6) as small:
        assert small.engine.kv_cache_usage()[1] == 4
        [reply] = replies(small.generate([1] * 100, replace(GREEDY, max_tokens=None)))
        assert len(reply) == 28


def test_more_requests_than_the_pool_holds_get_the_replies_of_a_roomy_pool(llm):
    with LLM(llm.folder, device="cpu", kv_cache_tokens=160, max_num_tokens=16) as tight:
        assert replies(tight.generate(PROMPTS * 2, GREEDY)) == replies(llm.generate(PROMPTS * 2, GREEDY))
        assert all_blocks_are_free(tight)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_limit_gets_an_error_and_the_others_go_on(llm, caplog, stream):
    results = llm.generate(["a", [1] * 600, "b"], replace(GREEDY, max_tokens=1), stream=stream)
    results = sorted(results, key=lambda result: result.index)
    assert [result.outputs[0].finish_reason for result in results] == ["length", "error", "length"]
    assert "600 tokens" in results[1].error
    assert "limit is 512" in caplog.text
    with pytest.raises(TrtkitError, match=r"600 tokens.*512"):
        llm.generate([1] * 600, stream=stream)


def test_an_abandoned_stream_stops_and_frees_its_blocks(llm):
    stream = llm.generate(PROMPTS, replace(GREEDY, max_tokens=400), stream=True)
    next(stream)
    del stream
    llm.generate("a", replace(GREEDY, max_tokens=1))
    assert all_blocks_are_free(llm)


def test_a_paused_stream_does_not_block_other_calls(llm):
    stream = llm.generate("a", GREEDY, stream=True)
    first = next(stream)
    [whole] = replies(llm.generate("a", GREEDY))
    assert [token for [token] in replies([first, *stream])] == whole


def test_threads_share_the_engine(llm):
    def work(number):
        if number % 3 == 0:
            next(llm.generate("abandoned", GREEDY, stream=True))
        pieces = llm.generate(PROMPTS[number % 4], GREEDY, stream=number % 2 == 0)
        return [token for tokens in replies(pieces) for token in tokens]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(48))) == replies(llm.generate(PROMPTS, GREEDY)) * 12
    assert all_blocks_are_free(llm)


def test_closing_fails_a_waiting_stream_and_later_calls(llm):
    with LLM(llm.folder, device="cpu") as other:
        stream = other.generate("a", GREEDY, stream=True)
        next(stream)
    for call in (lambda: next(stream), lambda: other.generate("a"), lambda: other.logits([1])):
        with pytest.raises(TrtkitError, match="closed"):
            call()


def test_a_model_that_is_dropped_ends_its_threads(llm):
    before = set(threading.enumerate())
    LLM(llm.folder, device="cpu", threads=2).generate("a", GREEDY)
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(timeout=10)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize("kv_cache", ["int8", "fp8"])
def test_one_engine_opens_with_any_kv_cache(llm, kv_cache):
    with LLM(llm.folder, device="cpu", kv_cache=kv_cache) as rounded:
        found, expected = rounded.logits(PROMPTS[2]), llm.logits(PROMPTS[2])
    assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)


def test_a_model_without_a_tokenizer_works_with_token_ids(tmp_path):
    with LLM(save_tiny_model("llama", tmp_path), quant="none", device="cpu") as llm:
        [output] = llm.generate([1, 2, 3], GREEDY)[0].outputs
        assert (output.text, len(output.token_ids)) == ("", 40)
        for prompt, params in [("text", GREEDY), ([1], replace(GREEDY, stop="x"))]:
            with pytest.raises(TrtkitError, match="no tokenizer"):
                llm.generate(prompt, params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_seq_len": 513}, "max_seq_len of 512, and 513"),
        ({"max_batch_size": 0}, "max_batch_size must be"),
        ({"quant": "fp8"}, "keeps the format"),
        ({"quant": "int3"}, "Unknown format"),
        ({"kv_cache": "int4"}, "Unknown KV cache format"),
        ({"draft": "no such folder"}, "There is no folder"),
        ({"device": "tpu"}, "Unknown device"),
    ],
)
def test_bad_options(llm, options, message):
    with pytest.raises(TrtkitError, match=message):
        LLM(llm.folder, **options)


def test_a_salt_keeps_prompts_from_sharing_blocks(llm):
    prompts = [{"prompt_token_ids": [9, 8] * 20, "cache_salt": salt} for salt in ("a", "b", None, "a")]
    params = SamplingParams(max_tokens=1)
    assert [llm.generate(prompt, params)[0].cached_tokens for prompt in prompts] == [0, 0, 0, 32]
    with pytest.raises(TrtkitError, match="cache_salt must be text"):
        llm.generate({"prompt": "a", "cache_salt": 1}, params)
