"""Tool calls and reasoning on the wire, read by OpenAI's client and checked against its types."""

import json
import math
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from support.scripted_server import scripted_server
from support.servers import HOST, events
from support.tiny_tokenizers import save_tokenizer
from trtkit.runtime.text.tokenizer import Tokenizer

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
MESSAGES = [{"role": "user", "content": "Hi"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTIONS = [{"name": "weather", "description": "Now.", "parameters": CITY}, {"name": "time", "parameters": CITY}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
CALLS = [("weather", {"city": '北京 "x"'}), ("time", {"city": "Rome"})]
THOUGHT = "<think>\nTwo places.\n</think>\n\n"
WRITTEN = [
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    for name, arguments in CALLS
]
TURN = THOUGHT + "Let me look.\n" + "\n".join(WRITTEN)
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    if (trl := find_spec("trl")) is None:
        pytest.skip("needs trl's templates: pip install --no-deps trl")
    template = (Path(trl.origin).parent / "chat_templates/qwen3.jinja").read_text(encoding="utf-8")
    tokens = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    folder = save_tokenizer(tmp_path_factory.mktemp("qwen"), chat_template=template, **tokens)
    with scripted_server(Tokenizer(folder)) as served:
        yield served


@pytest.fixture
def server(served):
    return served[0]


@pytest.fixture
def model(served):
    served[1].write(TURN)
    return served[1]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://{HOST}:{server.ports['http']}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(params=[True, False], ids=["token by token", "all at once"])
def in_lockstep(request, model, monkeypatch):
    for name in ("_FLUSH_INTERVAL_PER_CALL", "_MAX_FLUSH_INTERVAL"):
        monkeypatch.setattr(f"trtkit.serve.service.{name}", 0 if request.param else math.inf)
    monkeypatch.setattr(model, "in_lockstep", request.param)
    return request.param


def chat(server, **fields):
    status, text = server.ask(CHAT, {"messages": MESSAGES, "tools": TOOLS} | fields)
    assert status == 200, text
    return ChatCompletion.model_validate_json(text)


def respond(server, **fields):
    status, text = server.ask(RESPONSES, {"input": "Hi", "tools": FLAT_TOOLS} | fields)
    assert status == 200, text
    return Response.model_validate_json(text)


def streamed_response(server, **fields):
    _, text = server.ask(RESPONSES, {"input": "Hi", "tools": FLAT_TOOLS, "stream": True} | fields)
    found = list(map(EVENT.validate_python, events(text)))
    assert [event.sequence_number for event in found] == list(range(len(found)))
    assert [line for line in text.split("\n") if line.startswith("event")] == [f"event: {x.type}" for x in found]
    return found


def calls_of(functions):
    return [(function.name, json.loads(function.arguments)) for function in functions]


def test_a_chat_completion_has_its_reasoning_content_and_calls_apart(server, model):
    answer = chat(server, n=2)
    for choice in answer.choices:
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("Two places.",) * 2
        assert (message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
        assert calls_of(call.function for call in message.tool_calls) == CALLS
    assert len({call.id for choice in answer.choices for call in choice.message.tool_calls}) == 4
    thought = len(model.tokenizer.encode(THOUGHT.partition("\n</think>")[0], add_special_tokens=False))
    assert answer.usage.completion_tokens_details.reasoning_tokens == 2 * thought


def test_a_chat_stream_joins_to_the_same(server, client, in_lockstep):
    with client.chat.completions.stream(model="scripted", messages=MESSAGES, extra_body={"tools": TOOLS}) as stream:
        [choice] = stream.get_final_completion().choices
    message = choice.message
    assert (message.reasoning, message.content, choice.finish_reason) == ("Two places.", "Let me look.", "tool_calls")
    assert calls_of(call.function for call in message.tool_calls) == CALLS

    _, text = server.ask(CHAT, {"messages": MESSAGES, "tools": TOOLS, "stream": True})
    choices = [ChatCompletionChunk.model_validate(chunk).choices[0] for chunk in events(text)]
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["tool_calls"]
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    deltas = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert [(call.index, call.function.name) for call in deltas if call.id] == [(0, "weather"), (1, "time")]
    assert len(deltas) > 10 if in_lockstep else len(deltas) == 2


@pytest.mark.parametrize(
    ("fields", "flat_choice", "names"),
    [
        ({"parallel_tool_calls": False}, None, ["weather"]),
        ({"tool_choice": "required"}, "required", ["weather", "time"]),
        ({"tool_choice": {"type": "function", "function": {"name": "time"}}}, FLAT_TOOLS[1], ["time"]),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}},
            {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "time"}]},
            ["time"],
        ),
    ],
)
def test_each_tool_choice_reaches_the_model(server, model, fields, flat_choice, names):
    model.write(WRITTEN[1] if names == ["time"] else "\n".join(WRITTEN))
    [choice] = chat(server, **fields, max_tokens=300).choices
    assert (choice.message.content, [call.function.name for call in choice.message.tool_calls]) == (None, names)
    response = respond(server, **fields | {"tool_choice": flat_choice}, max_output_tokens=300)
    assert [item.name for item in response.output] == names


def test_no_call_is_made_with_a_choice_of_none(server, model):
    [choice] = chat(server, tool_choice="none", max_tokens=300).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")


def test_a_call_that_is_cut_short_is_never_passed_off_as_whole(server, model):
    model.write(WRITTEN[0])
    limit = len(model.script) - len('"}}\n</tool_call>') - 2
    [choice] = chat(server, max_tokens=limit).choices
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "length")
    for response in (
        respond(server, max_output_tokens=limit),
        streamed_response(server, max_output_tokens=limit)[-1].response,
    ):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [(item.type, item.status) for item in response.output] == [("function_call", "incomplete")]


def test_a_response_has_an_item_for_each_part(server, model):
    response = respond(server, metadata={"a": "b"}, store=True, temperature=0.5)
    reasoning, message, *calls = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Two places.", "Let me look.")
    assert calls_of(calls) == CALLS
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert (response.metadata, response.store, response.temperature) == ({"a": "b"}, False, 0.5)
    assert response.usage.output_tokens == len(model.script) + 1


def test_a_response_stream_has_every_event_in_order(server, client, in_lockstep):
    found = streamed_response(server)

    def text_item(name):
        return ["output_item.added", "content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]

    call = ["output_item.added", "function_call_arguments.delta", "function_call_arguments.done"]
    items = [text_item("reasoning_text"), text_item("output_text"), call, call]
    expected = [
        "created",
        "in_progress",
        *(kind for item in items for kind in [*item, "output_item.done"]),
        "completed",
    ]
    assert [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in found)] == expected
    for index, item in enumerate(found[-1].response.output):
        own = [event for event in found if getattr(event, "output_index", None) == index]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith("delta")) == text
        assert ({event.item_id for event in own[1:-1]}, own[0].item.id, own[-1].item) == ({item.id}, item.id, item)

    with client.responses.stream(model="scripted", input="Hi", tools=FLAT_TOOLS) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
        assert stream.get_final_response().output_text == "Let me look."
    assert json.loads(snapshots[-1]) == CALLS[-1][1]


def test_a_responses_output_as_input_gives_the_prompt_of_the_same_chat(server, client, model):
    message = chat(server).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": call.function.name} for call in message.tool_calls]
    system = {"role": "system", "content": "Be brief."}
    client.chat.completions.create(model="scripted", messages=[system, *MESSAGES, message, *results], tools=TOOLS)
    expected = model.prompt
    assert TURN in expected

    output = respond(server).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": call.name} for call in output[2:]]
    user = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    client.responses.create(
        model="scripted", instructions="Be brief.", input=[user, *output, *results], tools=FLAT_TOOLS
    )
    assert model.prompt == expected


def test_structured_output_follows_the_reasoning(client, model):
    class Place(BaseModel):
        city: str

    model.write(THOUGHT + '{"city": "Rome"} and more')
    with client.responses.stream(model="scripted", input="Hi", text_format=Place) as stream:
        response = stream.get_final_response()
    assert (response.output[0].content[0].text, response.output_parsed) == ("Two places.", Place(city="Rome"))


def test_the_effort_reaches_the_template(server, model):
    model.write("")
    chat(server, reasoning_effort="none")
    assert model.prompt.endswith("<think>\n\n</think>\n\n")
    model.prompt = ""
    assert respond(server, reasoning={"effort": "none", "summary": "auto"}).output_text == ""
    assert model.prompt.endswith("<think>\n\n</think>\n\n")


def test_a_failure_ends_a_response_stream_with_its_cause(server, model):
    model.write("So far", then_fails=True)
    last = streamed_response(server)[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "The script has run out.")
    assert [item.status for item in last.response.output] == ["incomplete"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no state"),
        ({"conversation": "conv_1"}, "conversation", "keeps no state"),
        ({"background": True}, "background", "keeps no state"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0", "keeps no state"),
        ({"truncation": "auto"}, "truncation", "Nothing is cut"),
        ({"n": 2}, "n", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "chat/completions"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "medium"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "no tools of its own"),
        ({"tools": TOOLS}, "tools.0.function", "in the tool itself"),
        ({"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "other"),
        ({"input": [{"type": "computer_call"}]}, "input.0.type", "not supported"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": "{}"}]}, "input.0.call_id", "needs text"),
        ({"input": [{"type": "reasoning", "content": "a"}]}, "input.0", "text parts"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, None, "must be text"),
        ({"input": [1]}, "input", "list of items"),
        ({"input": "a" * 9000}, "input", "maximum context length"),
    ],
)
def test_what_a_response_cannot_do_is_refused(server, fields, param, cause):
    status, text = server.ask(RESPONSES, {"input": "Hi"} | fields)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param)
    assert cause in error["message"]


def test_no_response_is_stored(client):
    with pytest.raises(openai.NotFoundError, match="keeps no state"):
        client.responses.retrieve("resp_1")
