"""Agent frameworks call a real model's tools through `trtkit serve`. Those that are not installed are skipped."""

import asyncio
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from support.servers import HOST, openai_server

pytestmark = pytest.mark.real_models

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "What is the weather in Paris?"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
WEATHER = "It is 23 degrees and sunny."
LONGEST = 48


@pytest.fixture(scope="module")
def url():
    with openai_server(MODEL, "--name", "granite", "--layers", "all", "--max-seq-len", 1024) as server:
        yield f"http://{HOST}:{server.ports['http']}/v1"
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(autouse=True)
def nothing_but_the_server(monkeypatch):
    """No traces, telemetry or price lists."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("LANGCHAIN_TRACING_V2", "false")
    for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES"):
        monkeypatch.setenv(f"LITELLM_LOCAL_{name}", "True")


@pytest.fixture
def client(url):
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield client


def test_the_openai_sdks_tool_loop(client):
    messages = [{"role": "user", "content": QUESTION}]
    options = {"model": "granite", "tools": TOOLS, "temperature": 0, "max_tokens": LONGEST}
    [choice] = client.chat.completions.create(messages=messages, **options).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]
    chunks = client.chat.completions.create(messages=messages, stream=True, **options)
    assert "23" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def test_the_openai_sdks_responses(client):
    class Capital(BaseModel):
        city: Literal["Rome", "Paris"]

    items = [{"role": "user", "content": QUESTION}]
    options = {"model": "granite", "temperature": 0, "max_output_tokens": LONGEST}
    tools = [{"type": "function", **FUNCTION}]
    with client.responses.stream(input=items, tools=tools, **options) as stream:
        [call] = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": WEATHER}]
    assert "23" in client.responses.create(input=items, tools=tools, **options).output_text
    parsed = client.responses.parse(input="The capital of France, in JSON.", text_format=Capital, **options)
    assert parsed.output_parsed == Capital(city="Paris")


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
@pytest.mark.parametrize("streams", [False, True])
def test_the_openai_agents_sdk(url, api, streams):
    agents, asked = pytest.importorskip("agents"), []
    agents.set_tracing_disabled(True)

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return WEATHER

    async def run():
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            model, settings = getattr(agents, api)("granite", client), agents.ModelSettings(temperature=0)
            agent = agents.Agent(name="forecaster", model=model, model_settings=settings, tools=[get_weather])
            if not streams:
                return await agents.Runner.run(agent, QUESTION, max_turns=2)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=2)
            async for _ in result.stream_events():
                pass
            return result

    assert "23" in asyncio.run(run()).final_output
    assert asked == ["Paris"]


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchains_bind_tools(url, use_responses_api):
    langchain = pytest.importorskip("langchain_openai")
    options = {"temperature": 0, "max_tokens": LONGEST, "max_retries": 0, "use_responses_api": use_responses_api}
    model = langchain.ChatOpenAI(model="granite", base_url=url, api_key="none", **options).bind_tools(TOOLS)
    first, *others = model.stream(QUESTION)
    turn = sum(others, first)
    [call] = turn.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"})
    result = {"role": "tool", "tool_call_id": call["id"], "content": WEATHER}
    assert "23" in model.invoke([("user", QUESTION), turn, result]).text


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm"])
def test_litellm(url, provider):
    litellm = pytest.importorskip("litellm")
    litellm.telemetry, litellm.disable_hf_tokenizer_download = False, True
    messages = [{"role": "user", "content": QUESTION}]
    options = {
        "model": f"{provider}/granite",
        "api_base": url,
        "api_key": "none",
        "temperature": 0,
        "max_tokens": LONGEST,
    }
    chunks = list(litellm.completion(messages=messages, tools=TOOLS, stream=True, **options))
    [choice] = litellm.stream_chunk_builder(chunks).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": WEATHER}]
    assert "23" in litellm.completion(messages=messages, tools=TOOLS, **options).choices[0].message.content
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(messages=[{"role": "user", "content": "a b " * 1000}], **options)
