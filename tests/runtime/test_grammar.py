import gc
import json
import re
import time
import tracemalloc
from contextlib import closing, suppress

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import schemas
from support.servers import wait_until
from support.tiny_chat import save_chat_model
from support.tiny_tokenizers import byte_level, save_tokenizer, sentencepiece
from trtkit import LLM, SamplingParams, TrtkitError
from trtkit.runtime.guided.grammar import Matchers
from trtkit.runtime.guided.reply_grammar import reply_grammar
from trtkit.runtime.guided.worker_pool import pool_of
from trtkit.runtime.text.tokenizer import Tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "size": {"enum": [1, 20, "你好"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(save_chat_model(tmp_path_factory.mktemp("chat")), quant="none", device="cpu") as llm:
        yield llm


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e300}, {"top_k": 100, "top_p": 0.9}, {"repetition_penalty": 1.5}]
)
def test_even_a_random_model_keeps_to_the_schema(llm, options):
    [result] = llm.generate("Hello", SamplingParams(json_schema=SCHEMA, n=8, seed=1, **options))
    for output in result.outputs:
        value = json.loads(output.text)
        assert (list(value), output.finish_reason) == (["name", "size"], "stop")
        assert len(value["name"]) <= 6
        assert value["size"] in (1, 20, "你好")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "wrong"},
        {"type": "array", "uniqueItems": True},
        {"$ref": "#/$defs/absent"},
        {"const": {1}},
        {"enum": [1, 2**53 + 1]},
        {"const": "\ud800"},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(llm, schema):
    with pytest.raises(TrtkitError, match="cannot be enforced"):
        llm.generate("Hello", SamplingParams(json_schema=schema))


@pytest.mark.parametrize("name", schemas.REFUSED)
def test_a_harmful_schema_is_refused_and_the_next_one_works(llm, name):
    schema, cause = schemas.REFUSED[name]
    with pytest.raises(TrtkitError, match=re.escape(cause)):
        llm.generate("Hello", SamplingParams(json_schema=schema, max_tokens=1))
    assert reply_to(llm, {"const": 1}) == 1


def reply_to(llm, schema):
    [result] = llm.generate("Hello", SamplingParams(json_schema=schema, seed=0))
    return json.loads(result.outputs[0].text)


def test_large_schemas_of_ordinary_kinds_work(llm):
    assert set(reply_to(llm, schemas.optional(520))) <= set(schemas.optional(520)["properties"])
    assert reply_to(llm, {"enum": schemas.words(10_000, 12)}) in schemas.words(10_000, 12)
    assert isinstance(reply_to(llm, schemas.chained(999)), int)
    assert reply_to(llm, {"const": 2**53, "maximum": 2**63 - 1}) == 2**53


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_fails_in_mid_reply_ends_no_other(llm, stream):
    params = [SamplingParams(json_schema=schemas.FAILS_LATER), SamplingParams(json_schema=SCHEMA, seed=0)]
    results = list(llm.generate(["a", "b"], params, stream=stream))
    ends = [(result.index, result.outputs[0].finish_reason) for result in results if result.outputs[0].finish_reason]
    assert ends == [(0, "error"), (1, "stop")]
    assert ["cannot be enforced" in result.error for result in results if result.error] == [True]


def test_a_mask_that_never_comes_holds_up_no_other_call(llm):
    others = descendants()
    with LLM(llm.folder, device="cpu", prompt_lookup=False) as own:
        stuck = own.generate("a", SamplingParams(json_schema={"const": "abcdef"}), stream=True)
        begun = [next(stuck), next(stuck)]
        [worker] = (process for process in descendants() - others if not process.children())
        worker.suspend()
        try:
            assert reply_to(own, {"const": "x" * 50}) == "x" * 50
            assert own.engine.busy
        finally:
            worker.resume()
        assert "".join(piece.outputs[0].text for piece in (*begun, *stuck)) == '"abcdef"'


def descendants():
    return set(psutil.Process().children(recursive=True))


def test_a_killed_worker_costs_one_reply_and_none_outlives_its_model(llm):
    others, text = descendants(), "abc" * 20
    with LLM(llm.folder, device="cpu", prompt_lookup=False) as own:
        pieces = own.generate("a", SamplingParams(json_schema={"const": text}, n=3), stream=True)
        found = [next(pieces) for _ in range(9)]
        for process in descendants() - others:
            process.kill()
            wait_until(lambda process=process: not is_alive(process))
        outputs = [piece.outputs[0] for piece in (*found, *pieces)]
        texts = ["".join(output.text for output in outputs if output.index == index) for index in range(3)]
        assert texts.count(f'"{text}"') >= 2
        started = descendants() - others
    del own, pieces
    gc.collect()
    assert started
    wait_until(lambda: not any(map(is_alive, started)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def test_only_running_requests_hold_a_matcher_or_a_mask(llm):
    params = [SamplingParams(json_schema={"const": number}) for number in range(400)]
    with LLM(llm.folder, device="cpu", max_batch_size=4) as own:
        reply_to(own, {"const": 0})
        before, resident = descendants(), psutil.Process().memory_info().rss
        tracemalloc.start()
        results = own.generate_each(["a"] * len(params), params)
        traced, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        first = next(results)
        waiting = [request for line in own.engine.scheduler.waiting.lines.values() for request in line]
        assert len(waiting) > 350
        assert all(request.sampling.allowed is None for request in waiting)
        assert descendants() <= before
        assert traced < 4096 * len(params)
        assert psutil.Process().memory_info().rss - resident < 20 * 2**20
        assert [int(result.outputs[0].text) for result in (first, *results)] == list(range(400))


def next_mask(constraint):
    constraint.ask()
    return constraint.mask(time.monotonic() + 30)


def masks_ahead(constraint, draft_tokens, seconds=30):
    constraint.ask_ahead(draft_tokens)
    return constraint.masks_ahead(time.monotonic() + seconds)


@pytest.fixture
def followed(llm):
    """A constraint that has seen one token of a reply, and the reply's next three."""
    reply = llm.generate("a", SamplingParams(json_schema=SCHEMA, seed=1))[0].outputs[0].token_ids
    matchers = Matchers(pool_of(llm.engine, llm.tokenizer))
    with closing(
        matchers.follow(matchers.grammar(reply_grammar(SamplingParams(json_schema=SCHEMA), None), "schema"), [])
    ) as constraint:
        constraint.tokens.append(reply[0])
        next_mask(constraint)
        yield constraint, reply[1:4]


def test_the_masks_of_draft_tokens_are_those_that_the_reply_would_get(followed):
    constraint, drafts = followed
    forbidden = int(next_mask(constraint).argmin())
    assert masks_ahead(constraint, [forbidden, *drafts]) == []
    ahead = max((masks_ahead(constraint, drafts) for _ in range(3)), key=len)  # the first may run out of time
    assert len(ahead) == 3
    masks_ahead(constraint, drafts[:1], seconds=0)  # a late answer is not taken for the next mask
    for token, mask in zip(drafts, ahead, strict=True):
        constraint.tokens.append(token)
        assert (next_mask(constraint) == mask).all()


def test_an_answer_that_a_reply_did_not_wait_for_is_not_taken_for_its_next_mask(llm):
    matchers = Matchers(pool_of(llm.engine, llm.tokenizer))
    grammar = matchers.grammar(reply_grammar(SamplingParams(regex="xyz"), None), "regex")
    x, y, z = map(llm.tokenizer.token_id, "xyz")
    with closing(matchers.follow(grammar, [])) as other, closing(matchers.follow(grammar, [])) as hasty:
        hasty.tokens.append(x)
        other.ask()
        hasty.ask()
        other.mask(time.monotonic() + 30)  # sends both questions, and reads only its own answer
        hasty.tokens.append(y)
        assert next_mask(hasty).nonzero()[0].tolist() == [z]


def test_a_worker_that_dies_on_draft_tokens_fails_no_reply(followed):
    constraint, drafts = followed
    expected = masks_ahead(constraint, drafts[:1])[0]
    assert masks_ahead(constraint, [2**70]) == []  # no token id, so the worker ends with an exception
    constraint.tokens.append(drafts[0])
    assert (next_mask(constraint) == expected).all()


numbers = st.sampled_from([0, 1, 3, -1, 0.5, 1e-300, 1e308, 2**31, 2**64, "1", None])
references = st.sampled_from(["#", "#/$defs/a", "#/$defs/b", "#/properties/a", "#/absent", ""])
leaves = st.booleans() | st.fixed_dictionaries(
    {},
    optional={
        "type": st.sampled_from(["object", "array", "string", "number", "integer", ["null", "string"], [], "wrong"]),
        "$ref": references,
    },
)
keywords = {
    **dict.fromkeys(["minimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "minItems"], numbers),
    **dict.fromkeys(["maxItems", "minProperties", "maxProperties"], numbers),
    "pattern": st.text("a.*+?|()[]^$\\{}19,é", max_size=8),
    "format": st.sampled_from(["date", "uuid", "email", "wrong"]),
    "enum": st.lists(numbers | st.text(max_size=3), max_size=3),
    "required": st.lists(st.sampled_from("abc"), max_size=3),
}


def grown(inner):
    named, listed = st.dictionaries(st.sampled_from("ab"), inner), st.lists(inner, max_size=3)
    values = keywords | dict.fromkeys(["properties", "patternProperties", "$defs"], named)
    values |= dict.fromkeys(["anyOf", "allOf", "oneOf", "prefixItems"], listed)
    values |= dict.fromkeys(["items", "additionalProperties"], inner)
    entries = st.one_of([st.tuples(st.just(name), value) for name, value in values.items()])
    return st.builds(
        lambda base, more: (base if isinstance(base, dict) else {}) | dict(more), leaves, st.lists(entries, max_size=3)
    )


any_schema = grown(st.recursive(leaves, grown, max_leaves=6))


@settings(max_examples=100)
@given(schema=any_schema)
def test_any_schema_is_refused_or_gives_json(llm, schema):
    try:
        [result] = llm.generate("a", SamplingParams(json_schema=schema, max_tokens=24, seed=0))
    except TrtkitError as error:
        assert "cannot be enforced" in str(error)
    else:
        assert not result.error or "cannot be enforced" in result.error
        if result.outputs[0].finish_reason == "stop":
            json.loads(result.outputs[0].text)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_the_bytes_of_tokens_join_to_the_text(tmp_path, make):
    tokenizer, text = Tokenizer(save_tokenizer(tmp_path, make)), "the 你好 \N{SLIGHTLY SMILING FACE} í"
    assert b"".join(map(tokenizer.piece_bytes, tokenizer.encode(text, False))).decode().lstrip() == text
