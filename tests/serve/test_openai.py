"""`trtkit serve` in a process of its own, mostly through OpenAI's client."""

import json
import random
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import psutil
import pytest
from pydantic import BaseModel, Field
from scipy.special import log_softmax

from support.servers import HOST, events, openai_server, wait_until
from trtkit import SamplingParams, TrtkitError
from trtkit.serve import serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as OpenAI's client calls /v1/completions


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "你好, the END!"}]
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True}
BODY_LIMIT = 200_000
BAD_BODIES = [
    (CHAT, b"", "not valid JSON"),
    (CHAT, b'{"messages": [', "not valid JSON"),
    (CHAT, b"[" * 100_000, "not valid JSON"),
    (CHAT, b"[]", "JSON object"),
    (COMPLETIONS, b'{"prompt": "\xff"}', "UTF-8"),
    (COMPLETIONS, b'{"prompt": "\\ud800"}', "not valid JSON"),
    (COMPLETIONS, b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
    (CHAT, {}, "messages"),
    (CHAT, {"messages": []}, "at least one"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "of text"),
    (CHAT, {"messages": MESSAGES, "tools": [{"type": "function", "function": {"name": "f"}}]}, "tool"),
    (CHAT, {"messages": MESSAGES, "functions": [{"name": "f"}]}, "Use tools"),
    (CHAT, {"messages": MESSAGES, "echo": True}, "echo is not supported"),
    (CHAT, {"messages": MESSAGES, "guided_regex": "a", "structured_outputs": {"choice": ["a"]}}, "only one"),
    (CHAT, {"messages": MESSAGES, "structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar is not"),
    (CHAT, {"messages": MESSAGES, "guided_json": "{"}, "cannot be read"),
    (CHAT, {"messages": MESSAGES, "prompt_logprobs": 1, "stream": True}, "no place for prompt_logprobs"),
    (CHAT, {"messages": MESSAGES, "logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1,024"),
    ("/tokenize", {}, "either prompt or messages"),
    ("/detokenize", {"tokens": [1, 10**6]}, "list of token ids"),
    ("/detokenize", {"tokens": "ab"}, "tokens must be a list"),
    (CHAT, {"messages": MESSAGES, "logit_bias": {"5000": 1}}, "logit_bias names token 5000"),
    (CHAT, {"messages": MESSAGES, "temprature": 0}, "temprature is not supported"),
    (CHAT, {"messages": MESSAGES, "reasoning_effort": "high"}, "no levels of reasoning_effort"),
    (CHAT, {"messages": MESSAGES, "cache_salt": ""}, "cache_salt"),
    (CHAT, {"messages": MESSAGES, "top_logprobs": 2}, "needs logprobs"),
    (CHAT, {"messages": MESSAGES, "response_format": {"type": "json_schema"}}, "go together"),
    (CHAT, {"messages": MESSAGES, "response_format": json_format({"type": 1})}, "cannot be enforced"),
    (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix is not supported"),
    (COMPLETIONS, {"prompt": "a", "echo": True, "logprobs": 1, "prompt_logprobs": -1}, "prompt_logprobs must"),
    (COMPLETIONS, {"prompt": "a", "temperature": -1, "stream": True}, "temperature"),
    (COMPLETIONS, {"prompt": "a", "max_tokens": "many"}, "max_tokens"),
    (COMPLETIONS, {"prompt": "a", "n": 1000}, "1000 replies"),
    (COMPLETIONS, {"prompt": "a", "stop": ["a"] * 65}, "at most 64"),
    (COMPLETIONS, {"prompt": []}, "empty"),
    (COMPLETIONS, {"prompt": {"messages": MESSAGES}}, "must be text"),
    (COMPLETIONS, {"prompt": [[1], [10**30]]}, "outside the vocabulary"),
    (COMPLETIONS, {"prompt": [1] * 2**16}, "65536 tokens"),
]


@pytest.fixture(scope="module")
def server(llm):
    options = ["--name", "owner/tiny", "--max-queue", 24, "--max-body-bytes", BODY_LIMIT, "--threads", 1]
    with openai_server(llm.folder, *options, "--kv-cache-tokens", 2**16) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://{HOST}:{server.ports['http']}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(client, **options):
    return client.chat.completions.create(model="owner/tiny", messages=MESSAGES, **options)


def test_it_listens_only_on_loopback(server):
    listening = [found for found in psutil.Process(server.process.pid).net_connections() if found.status == "LISTEN"]
    assert {found.laddr.ip for found in listening} == {HOST}


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("owner/tiny").id]
    with pytest.raises(openai.NotFoundError, match="owner/tiny") as refusal:
        client.completions.create(model="other", prompt="a")
    assert refusal.value.code == "model_not_found"


def test_chat_equals_the_library(client, llm):
    [expected] = llm.chat(MESSAGES, SamplingParams(n=3, seed=5, max_tokens=30, top_p=0.9, logprobs=2))
    answer = chat(client, n=3, seed=5, max_completion_tokens=30, top_p=0.9, logprobs=True, top_logprobs=2, user="me")
    for choice, output in zip(answer.choices, expected.outputs, strict=True):
        assert (choice.index, choice.message.role) == (output.index, "assistant")
        assert (choice.message.content, choice.finish_reason) == (output.text, output.finish_reason)
        entries = choice.logprobs.content
        assert [entry.logprob for entry in entries] == pytest.approx([x.chosen for x in output.logprobs], abs=1e-3)
        assert [bytes(entry.bytes) for entry in entries] == list(map(llm.tokenizer.piece_bytes, output.token_ids))
        assert {len(entry.top_logprobs) for entry in entries} == {2}
    generated = sum(len(output.token_ids) for output in expected.outputs)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(expected.prompt_token_ids), generated)


def test_a_stream_joins_to_the_whole_answer(client):
    options = {"n": 2, "seed": 1, "max_tokens": 40, "logprobs": True}
    whole = chat(client, **options)
    with client.chat.completions.stream(
        model="owner/tiny", messages=MESSAGES, stream_options={"include_usage": True}, **options
    ) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot
    assert joined.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.finish_reason == theirs.finish_reason


@pytest.mark.parametrize("prompt", ["the", ["the", "END"], [5, 6], [[5, 6], [7]]])
def test_completions_take_every_form_of_prompt(client, llm, prompt):
    expected = [
        output
        for result in llm.generate(prompt, SamplingParams(n=2, seed=0, max_tokens=16, logprobs=3))
        for output in result.outputs
    ]
    answer = client.completions.create(model="owner/tiny", prompt=prompt, n=2, seed=0, logprobs=3, echo=False)
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(x.text for x in expected))
    logprobs = answer.choices[0].logprobs
    assert logprobs.token_logprobs == pytest.approx([entry.chosen for entry in expected[0].logprobs], abs=1e-3)
    for token, logprob, top in zip(logprobs.tokens, logprobs.token_logprobs, logprobs.top_logprobs, strict=True):
        assert (top[token], len(top)) == (logprob, 3 if logprob in sorted(top.values())[-3:] else 4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_each_prompt_for_all_its_replies(server, llm, stream, max_tokens):
    prompts = ["the 你好 END" * 60, "<turn>a"]  # the first takes several steps, and its second reply finds it cached
    body = {"prompt": prompts, "echo": True, "logprobs": 2, "n": 2, "max_tokens": max_tokens, "temperature": 0}
    _, text = server.ask(COMPLETIONS, body | {"stream": stream, "ignore_eos": True})
    parts = [choice for chunk in (events(text) if stream else [json.loads(text)]) for choice in chunk["choices"]]
    for index in range(4):
        own, prompt = [part for part in parts if part["index"] == index], prompts[index // 2]
        columns = {name: [x for part in own for x in part["logprobs"][name]] for name in own[0]["logprobs"]}
        [result] = llm.generate(prompt, SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True))
        assert "".join(part["text"] for part in own) == prompt + result.outputs[0].text
        assert own[-1]["finish_reason"] == "length"

        tokens = result.prompt_token_ids + result.outputs[0].token_ids
        expected = log_softmax(llm.logits(tokens), axis=1)[:-1]
        assert {len(column) for column in columns.values()} == {len(tokens)}
        assert columns["token_logprobs"][0] is columns["top_logprobs"][0] is None
        assert columns["token_logprobs"][1:] == pytest.approx(expected[range(len(expected)), tokens[1:]], abs=1e-3)
        assert [max(top.values()) for top in columns["top_logprobs"][1:]] == pytest.approx(expected.max(1), abs=1e-3)
        placed = list(zip(columns["tokens"], columns["text_offset"], strict=True))[1 : len(result.prompt_token_ids)]
        assert all(prompt.startswith(token, offset) for token, offset in placed if not token.startswith("bytes:"))
        assert not max_tokens or columns["text_offset"][-max_tokens] == len(prompt)


def test_echo_spells_out_token_ids(client, llm):
    tokens = llm.tokenizer.encode("the END")
    answer = client.completions.create(model="owner/tiny", prompt=tokens, echo=True, max_tokens=0)
    assert (answer.choices[0].text, answer.choices[0].logprobs, answer.usage.completion_tokens) == (
        "<s>the END",
        None,
        0,
    )


def test_prompt_logprobs_have_vllms_form(server, llm):
    fields = {"max_tokens": 0, "prompt_logprobs": 2}
    found = json.loads(server.ask(CHAT, {"messages": MESSAGES} | fields)[1])["prompt_logprobs"]
    tokens = json.loads(server.ask("/tokenize", {"messages": MESSAGES})[1])["tokens"]
    completed = json.loads(server.ask(COMPLETIONS, {"prompt": tokens, "echo": True, "logprobs": 5} | fields)[1])
    for first, *entries in (found, completed["choices"][0]["prompt_logprobs"]):
        assert first is None
        for entry, token, row in zip(entries, tokens[1:], log_softmax(llm.logits(tokens), axis=1)[:-1], strict=True):
            second, best = row.argsort()[-2:].tolist()
            assert {int(key): own["rank"] for key, own in entry.items()} == {token: None, best: 1, second: 2}
            assert entry[str(token)]["logprob"] == pytest.approx(row[token], abs=1e-3)


def test_too_many_prompt_logprobs_are_refused_at_once(server):
    status, text = server.ask(COMPLETIONS, {"prompt": [1] * 50_000, "prompt_logprobs": 20})
    assert (status, "1,048,576 tokens and alternatives" in text) == (400, True)


def test_logit_bias_and_min_tokens(client, llm):
    bias = {str(llm.tokenizer.token_id("</s>")): 100, str(llm.tokenizer.token_id("a")): 50}
    [choice] = chat(client, logit_bias=bias, extra_body={"min_tokens": 4}).choices
    assert (choice.message.content, choice.finish_reason) == ("aaaa", "stop")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": "[0-9]{3}-x"}}, "[0-9]{3}-x"),
        ({"guided_regex": "[0-9]{3}-x"}, "[0-9]{3}-x"),
        ({"structured_outputs": {"choice": ["a.b", "你"]}}, r"a\.b|你"),
        ({"guided_choice": ["a.b", "你"]}, r"a\.b|你"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
    ],
)
def test_vllms_guides(client, fields, pattern):
    texts = [choice.message.content for choice in chat(client, n=3, extra_body=fields).choices]
    texts.append(client.completions.create(model="owner/tiny", prompt="a", extra_body=fields).choices[0].text)
    assert all(re.fullmatch(pattern, text) for text in texts), texts


def test_tokenize_and_detokenize(server, client, llm):
    def ask(path, **body):
        return json.loads(server.ask(path, body)[1])

    tokens = llm.tokenizer.encode("a the 你")
    assert ask("/tokenize", prompt="a the 你") == {
        "count": len(tokens),
        "max_model_len": 2**16,
        "tokens": tokens,
        "token_strs": None,
    }
    assert ask("/detokenize", model="owner/tiny", tokens=tokens) == {"prompt": "<s>a the 你"}
    spelled = ask("/tokenize", prompt="a the", add_special_tokens=False, return_token_strs=True)
    assert spelled["token_strs"] == ["a", "Ġthe"]
    assert ask("/tokenize", messages=MESSAGES)["count"] == chat(client, max_tokens=0).usage.prompt_tokens
    assert ask("/tokenize", prompt="a" * 70_000)["count"] == 70_001  # more than the engine takes
    assert ask("/tokenize", prompt="a", model="other")["error"]["code"] == "model_not_found"


def test_no_part_of_a_stop_string_is_sent(client):
    options = {"model": "owner/tiny", "prompt": "the", "seed": 3, "max_tokens": 60, "extra_body": {"ignore_eos": True}}
    text = client.completions.create(**options).choices[0].text
    stop = text[20:23]
    chunks = [chunk.choices[0] for chunk in client.completions.create(**options, stop=stop, stream=True)]
    assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == (text.partition(stop)[0], "stop")


def test_structured_output(client):
    class Pet(BaseModel):
        name: str = Field(max_length=5)
        kind: Literal["cat", "dog"]

    answer = client.chat.completions.parse(model="owner/tiny", messages=MESSAGES, response_format=Pet, n=3, seed=0)
    assert all(isinstance(choice.message.parsed, Pet) for choice in answer.choices)
    assert chat(client, response_format={"type": "json_object"}, max_tokens=2).choices[0].message.content[0] == "{"


@pytest.mark.parametrize(("path", "body", "cause"), BAD_BODIES, ids=[cause for *_, cause in BAD_BODIES])
def test_a_bad_body_is_refused_with_its_cause(server, path, body, cause):
    status, text = server.ask(path, body)
    error = json.loads(text)["error"]
    assert (status, error["type"], set(error)) == (400, "invalid_request_error", {"message", "type", "param", "code"})
    assert cause in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1, "top_p": 0},
        {"temperature": 1, "top_p": 1e-50},
        {"reasoning_effort": "none", "function_call": "none", "prompt_cache_retention": "24h", "priority": -3},
        {
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": False,
            "logit_bias": {},
            "min_tokens": 0,
            "store": True,
        },
        {"add_generation_prompt": True, "add_special_tokens": False, "continue_final_message": False},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}], "name": None}]},
    ],
    ids=",".join,
)
def test_fields_that_leave_the_greedy_reply_as_it_is(client, fields):
    plain, other = (chat(client, temperature=0, max_tokens=8, extra_body=extra) for extra in ({}, fields))
    assert (other.choices, other.usage.prompt_tokens) == (plain.choices, plain.usage.prompt_tokens)


def test_fields_that_change_the_prompt(client):
    def length(**fields):
        return chat(client, max_tokens=1, extra_body=fields).usage.prompt_tokens

    def raw_length(prompt, **fields):
        return client.completions.create(model="owner/tiny", prompt=prompt, max_tokens=1, extra_body=fields).usage

    assert length(add_generation_prompt=False) == length() - len(["<turn>", *"assistant:"])
    assert length(add_special_tokens=True) == length() + 1
    assert raw_length("<s>a", add_special_tokens=False).prompt_tokens == raw_length("a").prompt_tokens == 2
    roles = [[{"role": role, "content": "a"}, *MESSAGES] for role in ("system", "developer")]
    assert length(messages=roles[0]) == length(messages=roles[1])


def test_a_seed_of_minus_one_is_none(client):
    first, second = (chat(client, seed=-1, max_tokens=20, extra_body={"ignore_eos": True}) for _ in range(2))
    assert first.choices != second.choices


def test_a_format_without_a_schema_asks_for_any_object(client):
    answer = chat(client, response_format={"type": "json_schema", "json_schema": {"name": "any"}}, max_tokens=2)
    assert answer.choices[0].message.content[0] == "{"


def test_obfuscation_hides_the_sizes_of_chunks(server):
    body = {"messages": MESSAGES, "max_tokens": 9, "stream": True, "stream_options": {"include_obfuscation": True}}
    *chunks, _ = server.ask(CHAT, body)[1].removesuffix("\n\n").split("\n\n")
    assert {len(chunk.removeprefix("data: ").encode()) % 64 for chunk in chunks} == {0}


@pytest.mark.parametrize("length", [2**16, 150_000])
def test_a_long_prompt_gets_openais_error(client, length):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="owner/tiny", messages=[{"role": "user", "content": "a" * length}])
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")
    assert "This model's maximum context length is 65536 tokens" in refusal.value.message  # LiteLLM goes by these words


def test_other_errors_have_the_same_shape(server):
    for path, body, expected in [("/v1/embeddings", {}, 404), (CHAT, None, 405)]:
        status, text = server.ask(path, body)
        assert (status, list(json.loads(text))) == (expected, ["error"])


def test_a_large_body_is_refused_before_it_is_read(server):
    assert server.ask(CHAT, b"", headers={"Content-Length": str(10**12)})[0] == 413
    assert server.ask(CHAT, b" " * 2**25)[0] == 413  # a client that sends it all still gets to read why
    assert server.ask(CHAT, iter([b" " * (BODY_LIMIT + 1)]))[0] == 413  # in chunks, with no length given


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_room(server, client, stream):
    cancelled = server.metric("trtkit_requests_cancelled_total")
    with server.opened(COMPLETIONS, ENDLESS | {"n": 32, "stream": stream}):
        server.wait_for(replies_running=8, replies_waiting=24)
        assert server.metric("trtkit_kv_blocks_used") >= 8
        assert (
            chat(client, max_tokens=1).usage.completion_tokens == 1
        )  # one request alone fills neither queue nor batch
        with server.opened(COMPLETIONS, ENDLESS | {"n": 31, "stream": stream}):
            server.wait_for(replies_running=12, replies_waiting=51)
            with pytest.raises(openai.RateLimitError):
                chat(client, stream=stream)
    server.wait_for(requests_cancelled_total=cancelled + 2, replies_running=0, replies_waiting=0, kv_blocks_used=0)


def test_metrics_count_tokens(server, client):
    names = ["prompt_tokens_total", "generated_tokens_total", "time_to_first_token_seconds_count"]
    before = [server.metric(f"trtkit_{name}") for name in names]
    usage = chat(client, max_tokens=7).usage
    gains = [usage.prompt_tokens, usage.completion_tokens, 1]
    server.wait_for(**{name: value + gain for name, value, gain in zip(names, before, gains, strict=True)})


def test_a_key_guards_all_but_health_and_a_shutdown_drains(llm):
    key = {"Authorization": "Bearer secret"}
    posted = (CHAT, "/v1/responses", "/v1/responses/x", "/tokenize", "/detokenize")
    with openai_server(llm.folder, "--api-key", "secret", "--threads", 1) as server:
        for path, body in [
            ("/v1/models", None),
            ("/v1/models/x", None),
            ("/metrics", None),
            *((x, {}) for x in posted),
        ]:
            assert server.ask(path, body)[0] == server.ask(path, body, headers={"Authorization": "Bearer é"})[0] == 401
        body = ENDLESS | {"max_tokens": 3000, "stream": True, "stream_options": {"include_usage": True}}
        with server.opened(COMPLETIONS, body, key) as connection:
            response = connection.getresponse()
            server.process.terminate()
            assert events(response.read().decode())[-1]["usage"]["completion_tokens"] == 3000
        wait_until(lambda: server.process.poll() is not None)
        assert "Traceback" not in server.log.read_text()


def test_a_request_that_outlasts_the_drain_is_told_so(llm):
    with (
        openai_server(llm.folder, "--drain-seconds", 1, "--threads", 1) as server,
        server.opened(COMPLETIONS, ENDLESS | {"stream": True}) as streamed,
        server.opened(COMPLETIONS, ENDLESS) as whole,
    ):
        server.wait_for(replies_running=2)
        server.process.terminate()
        assert "shut down" in events(streamed.getresponse().read().decode())[-1]["error"]["message"]
        assert "shut down" in json.load(whole.getresponse())["error"]["message"]


def test_a_taken_port_or_an_empty_key_is_refused_before_the_model_is_looked_for(tmp_path):
    with socket.create_server((HOST, 0)) as taken, pytest.raises(TrtkitError, match="Cannot listen"):
        serve(tmp_path / "absent", port=taken.getsockname()[1])
    with pytest.raises(TrtkitError, match="key is empty"):
        serve(tmp_path / "absent", port=0, api_key="")


def test_soak(server, llm):
    prompts = ["the " * length for length in (1, 9, 40, 70)]
    expected = [result.outputs[0].text for result in llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8))]
    schema = json_format({"enum": ["yes", "no"]})

    def one(number):
        rng = random.Random(number)
        kind, stream = rng.random(), rng.random() < 0.5
        if kind < 0.15:
            assert server.ask(*rng.choice(BAD_BODIES[:-1])[:2])[0] == 400
        elif kind < 0.18:
            with server.opened(CHAT, b'{"messages"', {"Content-Length": "100"}):
                pass
        elif kind < 0.33:
            with server.opened(COMPLETIONS, ENDLESS | {"stream": stream}) as connection:
                if stream:
                    with connection.getresponse() as response:
                        response.readline()
        elif kind < 0.45:
            _, text = server.ask(CHAT, {"messages": MESSAGES, "response_format": schema, "logprobs": True})
            assert json.loads(text)["choices"][0]["message"]["content"] in ('"yes"', '"no"')
        else:
            which = rng.randrange(len(prompts))
            body = {"prompt": prompts[which], "temperature": 0, "max_tokens": 8, "stream": stream}
            _, text = server.ask(COMPLETIONS, body)
            chunks = events(text) if stream else [json.loads(text)]
            assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected[which]

    def memory_after(numbers):
        with ThreadPoolExecutor(12) as clients:
            list(clients.map(one, numbers))
        server.wait_for(replies_running=0, replies_waiting=0, kv_blocks_used=0)
        return server.metric("process_resident_memory_bytes") / 2**20

    warm, last = memory_after(range(500)), memory_after(range(500, 2000))
    print(f"Resident memory: {warm:.1f} MiB after 500 requests, {last:.1f} MiB after 2,000")
    assert last < warm + 8
    assert server.metric("trtkit_requests_failed_total") == 0
