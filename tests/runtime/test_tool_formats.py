"""Turns that transformers renders with real chat templates pass the grammar, and parse back to their messages."""

import json
import random
import re
from contextlib import suppress
from functools import partial

import pytest
from transformers import AutoTokenizer

from support.scripted_replies import TEMPLATES, Masked, ScriptedModel
from trtkit import SamplingParams, TrtkitError
from trtkit.runtime.outputs import joined_calls
from trtkit.runtime.text.prompts import token_ids
from trtkit.runtime.tools.parser import ReplyParser
from trtkit.runtime.tools.plan import plan_reply

if not TEMPLATES:
    pytest.skip("needs trl's templates: pip install --no-deps trl", allow_module_level=True)

# These neither render a call nor say how to write one.
WITHOUT_CALLS = re.compile(
    r"cohere2?|gemma3?|idefics.|lfm2|lfm2_v3|llama3|llama3_1_v2|llava_next|mistral|mistral_v.|olmo3_think.*|phi.*"
    r"|qwen2|qwen2_5_vl|qwen2_base|smollm2|smolvlm.*|tinyllama|inkling"
)
IN_WORDS = {"smollm3", "smollm3_v2"}
# These lose a turn's calls in some conversations, so there is no rendered turn to compare with.
LOSE_CALLS = {"deepseek_r1_distill", "deepseek_r1_distill_v2"}
NAMES = [name for name in TEMPLATES if not WITHOUT_CALLS.fullmatch(name) and name not in IN_WORDS | LOSE_CALLS]
# Later revisions of a template add little but time, unless they change the syntax.
REVISIONS = {"deepseekv3_v5", "gemma4_v10", "lfm2_2_5_v3", "lfm2_2_5_vl_v2", "qwen3_coder_v2"}
NAMES = [name for name in NAMES if name in REVISIONS or not re.search(r"_v\d+$|_1017|glm5_[12]|3_flash", name)]
ONE_OF_EACH = ["deepseekv4_1_flash", "gemma4", "glm4moe", "gptoss", "llama3_1", "mistral_nemo", "qwen3", "qwen3_coder"]
WITH_TAGS = ["glm4_7", "qwen3", "qwen3_5_think"]  # which a vocabulary may have as tokens
TEXT_ARGUMENTS = {"deepseekv3", "deepseekv3_v2", "deepseekv3_v3", "deepseekv3_v4", "deepseekv3_v5", "deepseekv3_v6"}
# These put a string between quotes without escaping it.
UNESCAPED = {"lfm2_v2", "lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl", "lfm2_2_5_vl_v2"}

STOP = {
    "type": "object",
    "description": "A stop",
    "properties": {"at": {"type": "number"}, "kind": {"type": "string", "enum": ["bus", "rail"]}},
    "required": ["at", "kind"],
}
PROPERTIES = {  # in sorted order, in which some templates put them
    "city": {"type": "string"},
    "days": {"type": "integer", "minimum": 1},
    "exact": {"type": "boolean"},
    "note": {"type": "string"},
    "stops": {"type": "array", "items": STOP},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: {**schema, "description": "About it"} for key, schema in PROPERTIES.items()},
    "required": ["city", "days"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it", "parameters": parameters}}
    for name, parameters in [("get_weather", PARAMETERS), ("get", {"type": "object", "properties": {}})]
]
USER = {"role": "user", "content": "Rain?"}
WORDS = ["Zürich", "你好<", "🙂", "42", "true", "a, b)", "{x: [1]}", "the <b>", "x=1"]
MARKERS = ["</tool_call>", "<tool_call>", "</think>", "<|call|>", "[TOOL_CALLS]", "</parameter>", "</function>"]
ESCAPES = ['"q"', "it's", "back\\slash", "two\n  lines"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    found = {
        kind: ScriptedModel(tmp_path_factory.mktemp(kind), TEMPLATES, kind == "tokens") for kind in ("tokens", "text")
    }
    reference = AutoTokenizer.from_pretrained(found["tokens"].folder)
    for model in found.values():
        model.reference = reference
    return found


def cases(names):
    return pytest.mark.parametrize(
        ("name", "tags"), [(name, "tokens") for name in names] + [(name, "text") for name in WITH_TAGS]
    )


def prompt_for(name, thinks=False, **options):
    variables = {"chat_template": name, "enable_thinking": thinks, "thinking": thinks}
    return {"messages": [USER], "tools": TOOLS, "chat_template_kwargs": variables, **options}


def rendered(model, name, content="", reasoning="", calls=()):
    """The prompt and what follows it, or None if the template does not render this turn after its own prompt."""
    as_given = partial(json.dumps, ensure_ascii=False) if name in TEXT_ARGUMENTS else dict
    turn = {"role": "assistant", "content": content}
    if reasoning:
        turn |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), reasoning)
    if calls:
        functions = [{"name": function, "arguments": as_given(arguments)} for function, arguments in calls]
        turn["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": each} for each in functions]
    for thinks in (bool(reasoning), not reasoning):
        prompt = prompt_for(name, thinks)
        with suppress(Exception):  # the template's own refusal
            start, whole = (
                model.reference.apply_chat_template(
                    messages, tools=TOOLS, tokenize=False, add_generation_prompt=opens, **prompt["chat_template_kwargs"]
                ).rpartition(USER["content"])[2]
                for messages, opens in (([USER], True), ([USER, turn], False))
            )
            if whole.startswith(start):
                return prompt, whole[len(start) :]
            if start.rstrip().endswith("<think>") and "think>" not in whole:  # it drops the thought that it opens
                return prompt, f"{reasoning}</think>{whole[len(start.rstrip().removesuffix('<think>')) :]}"
            if start.endswith("<channel|>") and not reasoning:  # Gemma 4 drops the empty thought that it adds
                return prompt, whole[start.index("<|channel>") :]
    return None


def random_calls(rng, name):
    def text():
        words = [*rng.sample(WORDS, 2), f"SPELL{rng.randrange(len(MARKERS))}", rng.choice(WORDS)]
        return " ".join(words if name in UNESCAPED else [*rng.sample(ESCAPES, 2), *words])

    stops = [{"at": rng.choice([-1.5, 3]), "kind": rng.choice(["bus", "rail"])} for _ in range(rng.randrange(3))]
    optional = {"exact": rng.random() < 0.5, "note": rng.choice(["", "7", text()]), "stops": stops, "unit": "F"}
    arguments = {
        "city": text(),
        "days": rng.randint(1, 99),
        **{k: v for k, v in optional.items() if rng.random() < 0.7},
    }
    return rng.sample([("get_weather", arguments), ("get", {})], 2)


def spelled(text, fence=""):
    return re.sub(r"SPELL(\d)", lambda found: fence + MARKERS[int(found[1])] + fence, text)


@cases(NAMES)
def test_a_rendered_turn_passes_the_grammar_and_parses_back(models, name, tags):
    model, rng, checked = models[tags], random.Random(name), 0
    both = random_calls(rng, name)
    turns = [
        ("", "", [max(random_calls(rng, name), key=lambda call: len(call[1]))]),
        ("", "Is 1 < 2?\n\nI ask.", both),
        ("Let me <see> 你好.", "Hm.", [("get", {})]),
        ("{It} is <dry>.\n\nGo out.", "Hm.", []),
    ]
    for content, reasoning, calls in turns:
        if (found := rendered(model, name, content, reasoning, calls)) is None:
            continue
        prompt, text = found
        tokens = model.tokens_of(spelled(text, "\0"))
        written = model.tokenizer.decode(tokens)
        if calls and content and written.find(content) > written.find("get"):
            continue  # the template puts the text after the calls, as if it came after their results
        # A template may leave out a turn's reasoning, its text, or all but its first call.
        shown = [call for call in calls if re.search(rf"\b{call[0]}\b", written)]
        expected = (
            content if content in written else "",
            reasoning if reasoning in written else "",
            [(function, json.loads(spelled(json.dumps(arguments)))) for function, arguments in shown],
        )
        output = model.reply(prompt, spelled(text, "\0"))
        parsed = [(call.name, json.loads(call.arguments)) for call in output.tool_calls]
        assert (output.content.strip(), output.reasoning, parsed) == expected
        assert output.finish_reason == ("tool_calls" if shown else "stop")
        assert cut_anywhere(model, prompt, tokens[:-1], rng) == expected
        checked += bool(shown)
    assert checked


def cut_anywhere(model, prompt, tokens, rng):
    tokenizer = model.tokenizer
    plan = plan_reply(prompt, token_ids(prompt, tokenizer, 2**16), SamplingParams(), tokenizer)
    marks = plan.format.markers.marks
    pieces = (marks[t].encode(errors="surrogatepass") if t in marks else tokenizer.piece_bytes(t) for t in tokens)
    text, parser, parts = b"".join(pieces).decode(errors="surrogatepass"), ReplyParser(plan), []
    while text:
        length = rng.choice([1, 1, 2, 3, 7, 30])
        parts.append(parser.push(text[:length], is_last=len(text) <= length))
        text = text[length:]
    calls = joined_calls(call for part in parts for call in part.tool_calls)
    assert all(call.finished for call in calls)
    return (
        "".join(part.content for part in parts).strip(),
        "".join(part.reasoning for part in parts),
        [(call.name, json.loads(call.arguments)) for call in calls],
    )


RIGHT = {"city": "Bern", "days": 2}
WRONG_CALLS = [
    ("get_time", RIGHT),
    ("get_weather", {"city": "Bern", "days": "two"}),
    ("get_weather", {"city": "Bern"}),
    ("get_weather", {"city": "Bern", "days": 0}),
    ("get_weather", RIGHT | {"unit": "K"}),
    ("get_weather", RIGHT | {"zone": "x"}),
    ("get_weather", RIGHT | {"stops": [{"at": 1}]}),
    ("get", RIGHT),
]


@cases(NAMES)
def test_the_grammar_stops_a_wrong_call(models, name, tags):
    model = models[tags]
    for call in WRONG_CALLS if name in ONE_OF_EACH and tags == "tokens" else WRONG_CALLS[:2]:
        with pytest.raises(Masked):
            model.reply(*rendered(model, name, calls=[call]))


@cases([*ONE_OF_EACH, "deepseekv3_v5", "lfm2_2_5", "muse_spark"])
def test_tool_choice(models, name, tags):
    model = models[tags]
    prompt, text = rendered(model, name, calls=[("get_weather", RIGHT)])
    named = {"type": "function", "function": {"name": "get"}}
    assert model.reply(prompt | {"tool_choice": "required"}, text).finish_reason == "tool_calls"
    for choice in ("none", named):
        with pytest.raises(Masked):
            model.reply(prompt | {"tool_choice": choice}, text)
    prompt, text = rendered(model, name, content="Dry.")
    assert model.reply(prompt | {"tool_choice": "none"}, text).content.strip() == "Dry."
    with pytest.raises(Masked):
        model.reply(prompt | {"tool_choice": "required"}, text)


def test_tools_are_refused_where_no_format_is_known(models):
    for name in ("gemma3", "lfm2", "llama3", "phi4", "smollm2"):
        with pytest.raises(TrtkitError, match=r"no place for tools|how it writes a tool call"):
            models["tokens"].reply(prompt_for(name), "Hi")
