"""Tools, reasoning, regexes and choices: on scripted replies, and on a random model that the masks keep in line."""

import json
import re
from contextlib import closing

import pytest

from support import schemas
from support.scripted_replies import TEMPLATES, Masked, ScriptedModel
from support.tiny_chat import save_chat_model
from support.tiny_tokenizers import TEMPLATE
from trtkit import LLM, SamplingParams, TrtkitError
from trtkit.runtime.guided import lark
from trtkit.runtime.outputs import joined_calls
from trtkit.runtime.text.prompts import ChatOptionError, token_ids
from trtkit.runtime.text.reply import Preparer

if not TEMPLATES:
    pytest.skip("needs trl's templates: pip install --no-deps trl", allow_module_level=True)

LISTS_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
OWN = {
    "default": TEMPLATE,
    "in_words": "Respond with <|tool_call|> followed by a JSON list of tools used." + LISTS_TOOLS + TEMPLATE,
    "always_thinks": TEMPLATE + "<think>\n",
    "thinks_in_words": TEMPLATE.replace(
        "{{ message.content }}", "{{ message.reasoning }} ANSWER {{ message.content }}"
    ),
    "levels": "Reasoning: {{ reasoning_effort }}" + TEMPLATE,
}
USER = {"role": "user", "content": "Rain?"}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Bern"}}\n</tool_call>'
BERN = [("weather", {"city": "Bern"})]
ANSWER = schemas.record({"name": {"type": "string"}})


def tool(parameters, name="weather", **more):
    return {"type": "function", "function": {"name": name, "description": "A", "parameters": parameters, **more}}


WEATHER = tool(schemas.record({"city": {"type": "string", "description": "B"}}))


def chat(name, tools=(WEATHER,), messages=(USER,), **options):
    return {
        "messages": list(messages),
        "tools": list(tools),
        "chat_template_kwargs": {"chat_template": name},
        **options,
    }


def calls(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ScriptedModel(tmp_path_factory.mktemp("scripted"), TEMPLATES | OWN)


def test_a_stream_adds_up_to_the_whole_reply(model):
    text = f"<think>\nHm, 你好.\n</think>\n\nI look.\n{CALL}\n{CALL}"
    whole, pieces = model.reply(chat("qwen3"), text), model.reply(chat("qwen3"), text, streams=True)
    assert (whole.text, whole.reasoning, whole.content, calls(whole)) == (text, "Hm, 你好.", "I look.", BERN * 2)
    for field in ("text", "reasoning", "content"):
        assert "".join(getattr(piece, field) for piece in pieces) == getattr(whole, field)
    deltas = [call for piece in pieces for call in piece.tool_calls]
    assert len(deltas) > 10
    assert [call.arguments for call in joined_calls(deltas)] == [call.arguments for call in whole.tool_calls]
    assert len({call.id for call in deltas}) == 2
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["tool_calls"]
    with pytest.raises(Masked):
        model.reply(chat("qwen3", parallel_tool_calls=False), text)


def test_a_call_that_is_cut_short_is_not_finished(model):
    length = len(model.tokens_of(CALL)) - 1
    for limit in (1, length // 2, length - 4):
        output = model.reply(chat("qwen3"), CALL, max_tokens=limit)
        assert (output.finish_reason, output.tool_calls, output.content) == ("length", [], "")
    output = model.reply(chat("qwen3"), CALL, stop="Bern")
    assert (output.finish_reason, output.tool_calls) == ("stop", [])
    output = model.reply(chat("qwen3"), f"So.\n{CALL}", stop="<tool_call>")
    assert (output.finish_reason, output.text, output.content) == ("stop", "So.\n", "So.\n")


def test_a_stop_string_counts_only_after_min_tokens(model):
    assert model.reply(chat("default", ()), "a.b.c.d", stop=".", min_tokens=2).text == "a.b"
    assert model.reply(chat("default", ()), "a.b.c.d", stop=[".", "long"], min_tokens=4).text == "a.b.c"


def test_free_text_needs_no_masks(model):
    prose = "It may well rain. " * 10
    assert model.reply(chat("qwen3"), f"<think>{prose}</think>{prose}").content == prose
    assert model.masks <= 3


def test_draft_tokens_in_free_text_stop_at_a_marker(model):
    [reply] = Preparer(model, model.tokenizer).replies(chat("qwen3"), SamplingParams())
    with closing(reply.request.constraint) as constraint:
        reply.request.tokens += model.tokens_of("So")[:-1]
        constraint.ask()
        constraint.ask_ahead(model.tokens_of("ab<tool_call>c"))
        assert constraint.masks_ahead(0) == [None, None]


def test_a_turn_with_text_reasoning_and_calls_can_be_sent_back(model):
    turn = model.reply(chat("qwen3"), f"<think>Hm.</think>So.{CALL}").message
    for name in ("qwen3", "gptoss"):
        text = model.tokenizer.render_chat([USER, turn, {"role": "tool", "content": "Dry"}], {"chat_template": name})
        assert re.search(r"Hm\..*So\..*Bern.*Dry", text, re.DOTALL)


def test_a_marker_that_the_model_spells_out_is_text(model):
    output = model.reply(chat("qwen3"), "Write \0<tool_call>\0 or \0</think>\0.")
    assert (output.content, output.finish_reason) == ("Write <tool_call> or </think>.", "stop")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\n{}"),
        ("qwen3_thinking_2507", "Hm.\n</think>\n\n{}"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{}"),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>{}"),
        ("mistral_medium_3_5", "[THINK]Hm.[/THINK]{}"),
    ],
)
def test_a_schema_applies_after_the_reasoning(model, name, text):
    output = model.reply(chat(name, ()), text.format("Dry."))
    assert (output.reasoning, output.content, model.masks) == ("Hm.", "Dry.", 0)
    for options, value in [({"json_schema": ANSWER}, '{"name": "x"}'), ({"choices": ["yes", "no"]}, "no")]:
        output = model.reply(chat(name, ()), text.format(value), **options)
        assert (output.reasoning, output.content, output.text) == ("Hm.", value, value)
        for wrong in (text.format("Dry."), text.partition("Hm.")[0] + "Hm."):
            with pytest.raises(Masked):
                model.reply(chat(name, ()), wrong, **options)


def test_a_turns_header_is_not_taken_for_the_start_of_reasoning(model):
    assert model.reply(chat("thinks_in_words", ()), "Dry.").content == "Dry."


def test_a_continued_message_is_reasoning_only_if_that_is_open(model):
    for begun, parts in [("It is", ("", "<think>a</think>b")), ("<think>It is", ("<think>a", "b"))]:
        messages = [USER, {"role": "assistant", "content": begun}]
        output = model.reply(chat("smollm3", (), messages, continue_final_message=True), "<think>a</think>b")
        assert (output.reasoning, output.content) == parts
    assert model.reply(chat("smollm3", (), messages, continue_final_message=True), " wet</think>").reasoning == " wet"


@pytest.mark.parametrize(
    ("name", "call"), [("qwen2_5", CALL), ("llama3_1", '{"name": "weather", "parameters": {"city": "Bern"}}')]
)
def test_tools_beside_a_schema(model, name, call):
    assert calls(model.reply(chat(name), call, json_schema=ANSWER)) == BERN
    output = model.reply(chat(name), '{"name": "weather"}', json_schema=ANSWER)
    assert (output.content, output.tool_calls) == ('{"name": "weather"}', [])
    with pytest.raises(Masked):
        model.reply(chat(name), "Dry.", json_schema=ANSWER)


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Bern"}}', ""),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Bern"}}]', ""),
        (
            "qwen3_coder",
            "<tool_call>\n<function=weather>\n<parameter=city>\nBern</parameter>\n</function>\n</tool_call>",
            "",
        ),
        ("smollm3", f"So.\n{CALL}", "So."),
        ("in_words", '<|tool_call|>[{"name": "weather", "arguments": {"city": "Bern"}}]', ""),
        ("in_words", '<tool_call>[{"name": "weather", "arguments": {"city": "Bern"}}]', ""),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|><|start|>"
            'assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Bern"}<|call|>',
            "So.",
        ),
    ],
)
def test_calls_that_no_template_renders(model, name, text, content):
    output = model.reply(chat(name), text)
    assert (output.content, calls(output), output.finish_reason) == (content, BERN, "tool_calls")


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_text_that_the_grammar_left_free_is_never_read_as_a_call(model, choice):
    text = '\t{"name": "weather", "parameters": {"town": oops}}'
    output = model.reply(chat("llama3_1", tool_choice=choice), text)
    assert (output.content, output.tool_calls) == (text, [])


def test_calls_and_tools_are_written_for_a_template_that_has_no_place_for_them(model):
    tokenizer, marker = model.tokenizer, model.tokenizer.token_id("<|tool_call|>")
    text = '<|tool_call|>[{"name": "weather", "arguments": {"city": "\0<|tool_call|></s>\0"}}]'
    history = [USER, model.reply(chat("in_words"), text).message, {"role": "tool", "content": "<|tool_call|>"}]
    tokens = token_ids(chat("in_words", messages=history), tokenizer, 2**16)
    assert "assistant: " + text.replace("\0", "") + "</s>" in tokenizer.decode(tokens)
    assert (tokens.count(marker), tokens.count(tokenizer.token_id("</s>"))) == (2, 3)  # one is the instruction's

    typed = tool(WEATHER["function"]["parameters"], description="Typed </s>")
    tokens = token_ids(chat("deepseekv3_v5", [typed]), tokenizer, 2**16)
    assert json.dumps(typed) in tokenizer.decode(tokens)
    assert tokenizer.token_id("</s>") not in tokens


def xml(**values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=weather>\n{parameters}</function>\n</tool_call>"


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}}}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string"}, {"5": "5", " a\n": " a\n", "</parameter>\nb": "</parameter>\nb"}, []),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, {"None": None, "5": "5", "null x": "null x"}, []),
        ({"type": ["integer", "null"]}, {"5": 5, "null": None}, ["x"]),
        ({}, {"[1, true]": [1, True], "[1,": "[1,", "NaN": "NaN"}, []),
        ({"type": "string", "pattern": "^a/[0-9]+$", "maxLength": 4}, {"a/12": "a/12"}, ["a/123", "b"]),
        ({"type": "string", "pattern": "^(?!x)", "format": "path"}, {"a": "a"}, []),
        ({"enum": [1, "1x", [2]]}, {"1": 1, "1x": "1x", "[2]": [2]}, ["2", "[1]"]),
        ({"allOf": [{"$ref": "#/$defs/tree"}]}, {'{"kids": [{}], "x": 1}': {"kids": [{}], "x": 1}}, ['{"kids": [1]}']),
    ],
)
def test_a_value_without_quotes_gets_its_type_from_the_schema(model, schema, right, wrong):
    prompt = chat("qwen3_coder", [tool(schemas.record({"a": schema}) | {"$defs": {"tree": TREE}})])
    for text, value in right.items():
        assert calls(model.reply(prompt, xml(a=text))) == [("weather", {"a": value})]
    for text in wrong:
        with pytest.raises(Masked):
            model.reply(prompt, xml(a=text))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder"])
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(model, name):
    parameters = schemas.record({"a": {"type": "array", "uniqueItems": True}})
    assert model.reply(chat(name, [tool(parameters, strict=None)]), "Hi").content == "Hi"
    with pytest.raises(TrtkitError, match="uniqueItems"):
        model.reply(chat(name, [tool(parameters, strict=True)]), "Hi")


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [
        (chat("qwen3", [WEATHER, WEATHER]), "Two tools"),
        (chat("qwen3", [tool({}, 'a"b')]), "needs a name"),
        (chat("qwen3", [{"type": "web_search"}]), 'type "function"'),
        (chat("qwen3", [tool({"type": "array"})]), 'must be "object"'),
        (chat("qwen3", [tool(schemas.chained(1001) | {"type": "object"})]), "the limit is 1,000"),
        (chat("qwen3", [tool(schemas.record({"a": {"type": "word"}}))]), "schema of a tool cannot be enforced"),
        (chat("glm4moe", [tool(schemas.record({"a": {"$ref": "#/properties/a"}}))]), "refers to itself"),
        (chat("glm4moe", [tool(schemas.record({"a": {"$ref": "#/nowhere"}}))]), "leads to no part"),
        (chat("qwen3_coder", [tool(schemas.record({"a>": {}}))]), "cannot be written"),
        (chat("qwen3", tool_choice="any"), "tool_choice must be"),
        (chat("qwen3", tool_choice={"type": "function", "function": {"name": "x"}}), "not among the tools"),
        (chat("default", (), tool_choice="required"), "there are no tools"),
        (chat("qwen3", parallel_tool_calls="no"), "true or false"),
        (chat("lfm2"), "how it writes a tool call"),
    ],
)
def test_refusals(model, prompt, problem):
    with pytest.raises(TrtkitError, match=problem):
        model.reply(prompt, "Hi")


def test_a_small_schema_that_unfolds_into_much_work_is_refused(model, monkeypatch):
    """Each of the 4,096 alternatives is the same rule, so the grammar stays short."""
    monkeypatch.setattr(lark, "MAX_WRITING_SECONDS", 0.2)
    number = {"type": "number", "examples": [0] * 4000, "anyOf": [{}] * 4096}
    with pytest.raises(TrtkitError, match=r"takes over 0\.2 s to write"):
        model.reply(chat("qwen3_coder", [tool(schemas.record({"a": number}))]), "Hi")


def test_tools_among_the_template_variables_only_reach_the_prompt(model):
    prompt = {"messages": [USER], "chat_template_kwargs": {"chat_template": "lfm2", "tools": [WEATHER]}}
    assert model.reply(prompt, CALL).content == CALL


@pytest.mark.parametrize(
    ("name", "taken"),
    [("default", ["none"]), ("always_thinks", []), ("qwen3", ["none", "low"]), ("levels", ["none", "low"])],
)
def test_a_reasoning_effort_is_taken_only_if_the_template_heeds_it(model, name, taken):
    prompts = set()
    for effort in ("none", "low", "much"):
        if effort in taken:
            prompts.add(tuple(token_ids(chat(name, (), reasoning_effort=effort), model.tokenizer, 2**16)))
        else:
            with pytest.raises(ChatOptionError, match="reasoning_effort"):
                token_ids(chat(name, (), reasoning_effort=effort), model.tokenizer, 2**16)
    assert len(prompts) == len(taken)


NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
RESPONSE_FIELDS = [
    (
        {"open": "<call>", "close_pattern": r"</call>\s*", "content": "json", "transform": {"function": "{content}"}},
        '<call>{"name": "weather", "arguments": {"city": "Bern"}}</call>',
    ),
    (
        {
            "open_pattern": r"(?:\n)?<use (?P<name>\w+)>",
            "close": "</use>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<arg (?P<key>[^>]+)>\s*(?P<value>.*?)</arg>"},
            "transform": NAMED,
        },
        "<use weather><arg city>\nBern</arg></use>",
    ),
]


@pytest.mark.parametrize(("field", "call"), RESPONSE_FIELDS)
def test_a_response_template_tells_what_the_chat_template_does_not(tmp_path, field, call):
    fields = {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": field | {"repeats": True},
        "content": {},
    }
    spec = {"start_anchor": "assistant:", "fields": fields}
    model = ScriptedModel(tmp_path, {"default": LISTS_TOOLS + TEMPLATE}, response_template=spec)
    assert model.tokenizer.describe_replies().endswith("reasoning: <muse> (from the response_template)")
    output = model.reply(chat("default"), f"<muse>Hm.</muse>So.{call}{call}")
    assert (output.reasoning, output.content, calls(output)) == ("Hm.", "So.", BERN * 2)
    assert f"So.{call}{call}" in model.tokenizer.render_chat([USER, output.message])


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(
        save_chat_model(tmp_path_factory.mktemp("chat"), max_position_embeddings=4096), quant="none", device="cpu"
    ) as llm:
        yield llm


SHORT = {"type": "string", "maxLength": 3, "description": "A"}
SMALL = {"type": "integer", "minimum": 0, "maximum": 9, "description": "B"}
PAIR = {"type": "array", "items": schemas.record({"c": SHORT, "d": SMALL}), "maxItems": 2, "description": "C"}
FORM = schemas.record({"a": SHORT, "b": PAIR, "e": {"type": "boolean", "description": "D"}})


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "gemma4", "lfm2_v2"])
def test_even_a_random_model_makes_calls_that_match(llm, name):
    llm.tokenizer.set_chat_template(TEMPLATES[name])
    choice = {"type": "function", "function": {"name": "weather"}}
    [result] = llm.chat([USER], SamplingParams(n=6, seed=1, max_tokens=300), tools=[tool(FORM)], tool_choice=choice)
    finished = [output for output in result.outputs if output.finish_reason == "tool_calls"]
    assert result.error is None and finished
    for output in finished:
        [(_, arguments)] = calls(output)
        assert list(arguments) == ["a", "b", "e"] and len(arguments["b"]) <= 2 and type(arguments["e"]) is bool
        assert all(list(item) == ["c", "d"] and item["d"] in range(10) for item in arguments["b"])
        assert all(len(text) <= 3 for text in [arguments["a"], *(item["c"] for item in arguments["b"])])


def test_broken_characters_beside_the_start_of_a_marker_do_not_fail_a_reply(llm):
    llm.tokenizer.set_chat_template(TEMPLATES["qwen3"])
    params = SamplingParams(n=8, seed=2, max_tokens=150, logit_bias={llm.tokenizer.token_id("<"): 3})
    [result] = llm.chat([USER], params, tools=[WEATHER])
    assert result.error is None
    assert all(output.content == output.text for output in result.outputs)
    assert any("<" in output.text for output in result.outputs)


@pytest.mark.parametrize("pattern", [r"^[a-c]{2}/\d$", 'a"\\/|\n|你+好', ""])
def test_a_regex(llm, pattern):
    [result] = llm.generate("Hello", SamplingParams(regex=pattern, n=6, seed=1))
    assert all(re.fullmatch(pattern, output.text) for output in result.outputs)


def test_choices(llm):
    choices = ["a", 'a"/\\', "你\x7f\n", ""]
    [result] = llm.generate("Hello", SamplingParams(choices=choices, n=64, seed=1, temperature=100))
    assert {output.text for output in result.outputs} == set(choices)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"regex": "(a"}, "regex cannot be enforced: unclosed group"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"choices": ["a" * 2**20]}, "list of choices cannot be enforced: it is over the limit"),
    ],
)
def test_a_regex_or_choices_that_cannot_be_enforced(llm, options, problem):
    with pytest.raises(TrtkitError, match=problem):
        llm.generate("Hello", SamplingParams(**options))
