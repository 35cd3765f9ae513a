import json
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from support.fake_executor import VOCAB_SIZE, text
from support.speculation import eager
from support.tiny_chat import save_chat_model
from support.tiny_models import save_tiny_model
from trtkit import LLM, SamplingParams, TrtkitError
from trtkit.model.limits import Limits
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.sampling import reduce_logits
from trtkit.runtime.speculative.ngram import NgramProposer
from trtkit.runtime.speculative.plan import MAX_DRAFT_TOKENS
from trtkit.runtime.speculative.planner import Speculator
from trtkit.runtime.step import pack

GREEDY = SamplingParams(temperature=0, max_tokens=60, ignore_eos=True)


def proposed(lookup, count):
    return [token for token, _ in islice(lookup.propose(), count)]


def test_the_longest_match_is_continued_and_a_loop_goes_round():
    assert proposed(NgramProposer([1, 2, 3, 4, 5, 9, 3, 7, 2, 3]), 3) == [4, 5, 9]
    assert proposed(NgramProposer([5, 1, 2, 1, 2]), 5) == [1, 2, 1, 2, 1]
    assert proposed(NgramProposer([1, 2, 3]), 5) == proposed(NgramProposer([1]), 5) == []
    assert proposed(NgramProposer([0xD800, 2_000_000, 0xD800]), 1) == [2_000_000]


def test_after_an_edit_the_match_goes_on_where_it_was():
    tokens = [1, 2, 3, 4, 5, 6, 0, 7, 8, 0, 9, 20]
    lookup = NgramProposer(tokens)
    tokens += [1, 2, 3, 4, 5, 30, 0]
    assert proposed(lookup, 2) == [7, 8]


class Scripted:
    """A model whose next token depends on the position alone, on a device with a clock."""

    pools, overlaps = (PoolConfig(10_000),), False

    def __init__(self, script, row_seconds):
        self.script, self.row_seconds, self.now, self.rows = np.array(script), row_seconds, 0.0, []

    def submit(self, chunks):
        batch = pack(chunks)
        self.rows.append(len(batch.tokens))
        self.now += 1 + self.row_seconds * (len(batch.tokens) - 1) * (chunks[0].start > 0)
        logits = np.eye(VOCAB_SIZE, dtype=np.float32)[self.script[batch.positions[batch.logit_rows] + 1]]
        return lambda: reduce_logits(logits, chunks)


def speedup(script, row_seconds, requests=1):
    """Of continuing the first 200 tokens of `script`. Also returns the rows of each step."""
    seconds = []
    for speculates in (False, True):
        executor = Scripted(script, row_seconds)
        engine = Engine(executor, Limits(requests, 2048, 8192), vocab_size=VOCAB_SIZE)
        engine.speculator = Speculator(True, clock=lambda executor=executor: executor.now) if speculates else None
        for request in engine.generate([script[:200]] * requests, replace(GREEDY, max_tokens=len(script) - 200)):
            assert request.tokens == script
        seconds.append(executor.now)
    return seconds[0] / seconds[1], executor.rows[1:]


def random_text(length, kinds=VOCAB_SIZE):
    return np.random.default_rng(0).integers(kinds, size=length).tolist()


def test_a_long_match_gets_the_most_draft_tokens():
    gain, rows = speedup(random_text(200) * 2, row_seconds=0.05)
    assert gain > 5
    assert max(rows) == 1 + MAX_DRAFT_TOKENS


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("row_seconds", [0.02, 0.3, 1])
@pytest.mark.parametrize("kinds", [3, VOCAB_SIZE])
def test_speculation_backs_off_where_it_does_not_pay(requests, row_seconds, kinds):
    assert speedup(random_text(1000, kinds), row_seconds, requests)[0] > 0.97


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with LLM(save_chat_model(tmp_path_factory.mktemp("model")), device="cpu", prompt_lookup=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def drafted(plain):
    with LLM(plain.folder, device="cpu", draft=plain.folder) as llm:
        yield eager(llm)


def test_lookup_is_the_default_on_a_cpu(plain):
    assert plain.engine.speculator is None
    with LLM(plain.folder, device="cpu") as llm:
        params = replace(GREEDY, max_tokens=300)
        assert eager(llm).generate("the sea", params)[0].outputs == plain.generate("the sea", params)[0].outputs
        assert llm.engine.speculator.num_accepted_tokens > 0


SCHEMA = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 6, "maxItems": 6}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_tokens": None},
        {"temperature": 0.1, "seed": 1, "top_p": 0.9, "n": 2},
        {"repetition_penalty": 1.02, "frequency_penalty": 0.01, "logprobs": 2},
        {"json_schema": SCHEMA, "ignore_eos": False},
    ],
    ids=str,
)
def test_replies_and_their_pieces_are_those_of_plain_decoding(plain, drafted, options):
    params, speculator = replace(GREEDY, **options), drafted.engine.speculator
    before = speculator.num_draft_tokens
    for prompt in ("the sea", "north, south, " * 4):
        pieces = [
            sorted((piece.outputs[0] for piece in llm.generate(prompt, params, stream=True)), key=lambda own: own.index)
            for llm in (plain, drafted)
        ]
        assert pieces[0] == pieces[1]
    assert speculator.num_draft_tokens > before


def test_a_stop_string_ends_the_reply_at_the_same_token(plain, drafted):
    whole = plain.generate("the sea", GREEDY)[0].outputs[0].text
    for start in range(0, 12):
        params = replace(GREEDY, stop=whole[start : start + 3])
        assert drafted.generate("the sea", params)[0].outputs == plain.generate("the sea", params)[0].outputs


def test_unseeded_replies_have_the_models_own_distribution(plain, drafted):
    prompt, count = text(8), 1000
    params = SamplingParams(max_tokens=5, top_k=2, temperature=0.5, ignore_eos=True)
    before = drafted.engine.speculator.num_draft_tokens
    found = Counter(tuple(drafted.generate(prompt, params)[0].outputs[0].token_ids) for _ in range(count))
    assert drafted.engine.speculator.num_draft_tokens - before > count / 2

    expected = {(): float(count)}
    for _ in range(params.max_tokens):
        shorter, expected = expected, {}
        for reply, number in shorter.items():
            logits = plain.logits([*prompt, *reply])[-1] / params.temperature
            best = np.argsort(-logits)[:2]
            for token, weight in zip(best.tolist(), np.exp(logits[best]), strict=True):
                expected[(*reply, token)] = number * weight / np.exp(logits[best]).sum()
    assert found.keys() <= expected.keys()
    # Chi-squared with 31 degrees of freedom passes 90 less than once in a million.
    assert sum((found[reply] - number) ** 2 / number for reply, number in expected.items()) < 90


def test_a_draft_with_another_vocabulary_is_refused(plain, tmp_path):
    with pytest.raises(TrtkitError, match="vocabularies differ: one has"):
        LLM(plain.folder, device="cpu", draft=save_tiny_model("llama", tmp_path / "ids", vocab_size=100))

    path = save_chat_model(tmp_path / "swapped") / "tokenizer.json"
    tokenizer = json.loads(path.read_text(encoding="utf-8"))
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer), encoding="utf-8")
    with pytest.raises(TrtkitError, match="is 'b' in one and 'a' in the other"):
        LLM(plain.folder, device="cpu", draft=path.parent)
