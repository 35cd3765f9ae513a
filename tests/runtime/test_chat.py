"""Conversations in OpenAI's spellings against transformers, on the real chat templates that trl ships."""

import copy
import json
import re
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import AutoTokenizer

from support.tiny_tokenizers import byte_level, save_tokenizer
from trtkit.errors import TrtkitError
from trtkit.runtime.text.prompts import token_ids
from trtkit.runtime.text.tokenizer import Tokenizer

if (TRL := find_spec("trl")) is None:
    pytest.skip("needs trl's templates: pip install --no-deps trl", allow_module_level=True)
# Its variants for training, and the later revisions of one template, add little but time.
PATHS = sorted((Path(TRL.origin).parent / "chat_templates").glob("*.jinja"))
TEMPLATES = {
    path.stem: path.read_text(encoding="utf-8") for path in PATHS if not re.search(r"training|_v\d+$", path.stem)
}
NEED_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
NEED_TEXT_ARGUMENTS = {"deepseek_r1_distill", "deepseekv3"}
SPECIAL = sorted(
    {token for text in TEMPLATES.values() for token in re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]>", text)}
)
SPECIAL += ["<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]

ARGUMENTS = {"city": "Zürich", "days": 2}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather", "parameters": PARAMETERS}}]
SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": " Rain?\n"}
ANSWER, AGAIN = {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}


def with_markers():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
    return tokenizer


class Pair:
    """One tokenizer with every template, as trtkit and as transformers read it."""

    def __init__(self, folder):
        templates = [{"name": name, "template": text} for name, text in TEMPLATES.items()]
        save_tokenizer(folder, with_markers, chat_template=templates)
        self.tokenizer, self.reference = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)

    def ours(self, name, messages, tools=None, **variables):
        prompt = {"messages": messages, "tools": tools, "chat_template_kwargs": {"chat_template": name, **variables}}
        before = copy.deepcopy(prompt)
        ids = token_ids(prompt, self.tokenizer, 2**17)
        assert prompt == before
        return ids

    def text(self, *arguments, **variables):
        return self.tokenizer.decode(self.ours(*arguments, **variables))

    def theirs(self, name, messages, tools=None, **variables):
        """The text, or None if the template fails."""
        if name in NEED_PARTS:
            messages = [message | {"content": parts(message.get("content") or "")} for message in messages]
        variables = {"add_generation_prompt": "continue_final_message" not in variables} | variables
        try:
            return self.reference.apply_chat_template(messages, tools, chat_template=name, tokenize=False, **variables)
        except Exception:
            return None

    def assert_same(self, name, spelling, standard, tools=None, shows=(), **variables):
        """Where transformers fails, or leaves out one of `shows`, trtkit must refuse."""
        expected = self.theirs(name, standard, tools, **variables)
        if expected is None or not all(text in expected for text in shows):
            with pytest.raises(TrtkitError, match="chat template"):
                self.ours(name, spelling, tools, **variables)
        else:
            assert self.text(name, spelling, tools, **variables) == expected
            assert self.ours(name, spelling, tools, **variables) == self.reference.encode(
                expected, add_special_tokens=False
            )


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("templates"))


def parts(text):
    return [{"type": "text", "text": text}]


def call(arguments=ARGUMENTS, call_id="a1b2c3d4e"):
    return {"id": call_id, "type": "function", "function": {"name": "forecast", "arguments": arguments}}


def calling(*calls, **fields):
    return {"role": "assistant", **fields, "tool_calls": list(calls)}


def result(content="Sleet", call_id="a1b2c3d4e"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize("name", TEMPLATES)
def test_plain_conversations(name, pair):
    nulls = dict.fromkeys(["tool_calls", "function_call", "refusal", "audio", "reasoning", "name"])
    for answer in (
        ANSWER,
        ANSWER | nulls | {"annotations": []},
        ANSWER | {"content": parts("Yes."), "tool_calls": []},
        ANSWER | {"content": None, "refusal": "Yes."},
        ANSWER | {"content": [{"type": "refusal", "refusal": "Yes."}]},
    ):
        pair.assert_same(name, [USER | {"content": parts(USER["content"])}, answer, AGAIN], [USER, ANSWER, AGAIN])
    pair.assert_same(name, [SYSTEM | {"role": "developer"}, USER], [SYSTEM, USER], shows=["Be brief."])
    pair.assert_same(name, [USER, ANSWER, SYSTEM, AGAIN], [USER, ANSWER, SYSTEM, AGAIN], shows=["Be brief."])
    if name in NEED_TEXT_ARGUMENTS:  # these render calls but not tools, which trtkit lists itself
        assert f"Be brief.\n\nYou can call these tools:\n{json.dumps(TOOLS[0])}" in pair.text(
            name, [SYSTEM, USER], TOOLS
        )
    else:
        pair.assert_same(name, [USER], [USER], TOOLS, shows=["forecast"])
        pair.assert_same(name, [SYSTEM, USER], [SYSTEM, USER], TOOLS, shows=["Be brief.", "forecast"])
    assert pair.ours(name, [USER], tools=[]) == pair.ours(name, [USER])

    thought = ANSWER | {"reasoning_content": "Clouds.", "thinking": "Clouds.", "reasoning": "Clouds."}
    pair.assert_same(name, [USER, ANSWER | {"reasoning": "Clouds."}], [USER, thought], add_generation_prompt=False)
    thought = ANSWER | {"content": "<think>\nClouds.\n</think>\nYes."}
    pair.assert_same(name, [USER, thought, AGAIN], [USER, thought, AGAIN])
    for text in ("It is", "It is "):
        begun = [USER, ANSWER | {"content": text}]
        pair.assert_same(name, begun, begun, continue_final_message=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_tool_calls_in_each_spelling(name, pair):
    tools = TOOLS if "forecast" in (pair.theirs(name, [USER], TOOLS) or "") else None
    wire = json.dumps(ARGUMENTS, ensure_ascii=False)
    if name in NEED_TEXT_ARGUMENTS:
        # transformers 5 drops the null that these templates need, so they have a test of their own.
        assert pair.ours(name, [USER, calling(call()), result()]) == pair.ours(
            name, [USER, calling(call(wire), content=None), result()]
        )
        assert f"```json\n{wire}\n```" in pair.text(name, [USER, calling(call(wire), content="Wait."), result()])
        return
    standard = [USER, calling(call()), result()]
    if name == "smollm3":  # which says how to write a call, and renders none
        text = f'<tool_call>\n{{"name": "forecast", "arguments": {wire}}}\n</tool_call>'
        standard[1] = ANSWER | {"content": text}
    streamed = {"index": 0, "function": {"arguments": json.dumps(ARGUMENTS), "name": "forecast"}, "id": "a1b2c3d4e"}
    for turn in (calling(call()), calling(call(wire), content=None), calling(streamed, refusal=None)):
        pair.assert_same(name, [USER, turn, result(parts("Sleet"))], standard, tools, shows=["Zürich", "Sleet"])
    if "Zürich" not in (pair.theirs(name, standard, tools) or ""):
        return

    assert pair.ours(name, [USER, calling(call("")), result()]) == pair.ours(name, [USER, calling(call({})), result()])
    legacy = {"role": "assistant", "content": None, "function_call": {"name": "forecast", "arguments": wire}}
    text = pair.text(name, [USER, legacy, {"role": "function", "name": "forecast", "content": "Sleet"}], tools)
    assert text.index("Zürich") < text.index("Sleet")

    ids = ["call_" + letter * 24 for letter in "ab"]
    both = calling(call(wire, ids[0]), call('{"city": "Oslo"}', ids[1]), content=None)
    text = pair.text(name, [USER, both, result("Sleet", ids[0]), result("Snow", ids[1])], tools)
    assert text.index("Zürich") < text.index("Sleet") and text.index("Oslo") < text.index("Snow")
    if tools:
        assert "ping" in pair.text(name, [USER], [{"type": "function", "function": {"name": "ping"}}])


def test_ids_that_mistral_would_refuse_are_shortened_alike(pair):
    text = pair.text(
        "mistral_nemo", [USER, calling(call(call_id="call_long_identifier")), result(call_id="call_long_identifier")]
    )
    first, second = re.findall(r'id": "(\w+)"', text)
    assert first == second and len(first) == 9


def test_parallel_calls_become_turns_for_a_template_that_takes_one(pair):
    first, second = call(call_id="a"), call({"city": "Oslo"}, "b")
    turns = [USER, calling(first), result("Sleet", "a"), calling(second), result("Snow", "b")]
    pair.assert_same("llama3_1", [USER, calling(first, second), turns[4], turns[2]], turns, TOOLS)


def test_two_opening_system_messages_become_one_where_they_must(pair):
    second = {"role": "developer", "content": "Be kind."}
    pair.assert_same("gemma3", [SYSTEM, second, USER], [SYSTEM | {"content": "Be brief.\n\nBe kind."}, USER])
    pair.assert_same("qwen3", [SYSTEM, second, USER], [SYSTEM, second | {"role": "system"}, USER])


def test_arguments_that_are_not_json_are_passed_on_or_named(pair):
    broken = [USER, calling(call('{"city": '), content=""), result()]
    pair.assert_same("qwen3", broken, broken)
    with pytest.raises(TrtkitError, match='"arguments" of forecast to be a JSON object'):
        pair.ours("olmo3_instruct", broken)


def test_a_reply_of_the_openai_package_is_a_message(pair):
    from openai.types.chat import ChatCompletionMessage

    reply = ChatCompletionMessage(**calling(call(json.dumps(ARGUMENTS))))
    pair.assert_same("qwen2_5", [USER, reply, result()], [USER, calling(call()), result()])


@pytest.mark.parametrize("name", TEMPLATES)
def test_typed_control_tokens_stay_text(name, pair):
    def conversation(text):
        tools = copy.deepcopy(TOOLS)
        tools[0]["function"]["description"] = text
        tools[0]["function"]["parameters"]["properties"][text] = {"type": "string", "description": text}
        messages = [USER | {"content": text}]
        if "Zürich" in (pair.theirs(name, [USER, calling(call()), result()]) or ""):
            messages += [calling(call({text: text})), result(text)]
        return messages, tools if "forecast" in (pair.theirs(name, [USER], TOOLS) or "") else None

    # Some templates refuse the token that stands for an image.
    tokens = [token for token in [*SPECIAL, *MARKERS] if token in TEMPLATES[name] and "image" not in token]
    typed = f"a{''.join(tokens)}</s><s> b"
    ids, harmless = pair.ours(name, *conversation(typed)), pair.ours(name, *conversation("a b"))

    added = pair.reference.added_tokens_decoder
    assert [token for token in ids if token in added] == [token for token in harmless if token in added]
    if name not in ("lfm3", "muse_spark"):  # these look for such text themselves, and find none
        assert pair.tokenizer.decode(ids) == pair.theirs(name, *conversation(typed))


def test_a_key_cannot_complete_a_tag_that_the_template_begins(pair):
    def turns(key):
        tool = {"type": "function", "function": TOOLS[0]["function"] | {key: "a"}}
        ids = pair.ours("qwen3_coder", [USER], [tool])
        assert f"<{key}>" in pair.tokenizer.decode(ids)
        return ids.count(pair.tokenizer.token_id("<|im_end|>"))

    assert turns("|im_end|") == turns("x<|im_end|") == turns("other")


KEYS = [
    "role",
    "content",
    "tool_calls",
    "function_call",
    "function",
    "custom",
    "name",
    "arguments",
    "id",
    "type",
    "text",
]
KEYS += ["tool_call_id", "reasoning", "refusal", "parameters", "properties", "description"]
WORDS = ["user", "assistant", "tool", "function", "system", "text", "{}", "[1]", "", "<|im_end|>", "\ud83d"]
values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=200)
@given(name=st.sampled_from(["qwen3", "mistral_nemo", "llama3_1", "deepseekv3", "gptoss"]), data=st.data())
def test_any_value_anywhere_is_rendered_or_refused(pair, name, data):
    messages, tools = copy.deepcopy([[SYSTEM, USER, calling(call(), call(call_id="b")), result(), AGAIN], TOOLS])
    first_call = messages[2]["tool_calls"][0]
    places = [*messages, first_call, first_call["function"], tools[0], tools[0]["function"]]
    for _ in range(2):
        data.draw(st.sampled_from(places))[data.draw(st.sampled_from(KEYS))] = data.draw(values)
    with suppress(TrtkitError):
        assert pair.ours(name, messages, None if name == "deepseekv3" else tools)
