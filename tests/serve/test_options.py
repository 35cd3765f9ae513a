"""A server with a template of its own, sampling defaults and named origins; request ids and the log."""

import json
import re
import shutil

import pytest

from support.servers import openai_server, wait_until
from support.tiny_tokenizers import TEMPLATE
from trtkit import SamplingParams, TrtkitError
from trtkit.serve import serve
from trtkit.serve.generation_config import sampling_defaults
from trtkit.serve.openai.origins import checked_origins

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "a secret"}]
DEFAULTS = {"temperature": 0.4, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.3}
ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def server(llm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    config = shutil.copytree(llm.folder, folder / "engine") / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | DEFAULTS | {"max_new_tokens": 20, "min_p": None}))
    (folder / "own.jinja").write_bytes(("Own\n" + TEMPLATE).replace("\n", "\r\n").encode("utf-8-sig"))
    options = ["--chat-template", folder / "own.jinja", "--allowed-origins", "HTTPS://App.example:443/"]
    with openai_server(folder / "engine", "--name", "my model", "--threads", 1, *options) as server:
        yield server
        assert "Traceback" not in server.log.read_text()


def headers_of(server, path, body, headers, method=None):
    with server.opened(path, body, headers, method=method) as connection, connection.getresponse() as response:
        response.read()
        return response.headers


def logged(server, request_id):
    wait_until(lambda: f" {request_id} " in server.log.read_text())
    [line] = (line for line in server.log.read_text().splitlines() if f" {request_id} " in line)
    return line


@pytest.mark.parametrize("given", [{}, {"temperature": 1, "top_k": 0}, {"repetition_penalty": 1, "top_p": None}])
def test_the_generation_config_fills_in_what_a_request_leaves_out(server, llm, given):
    settings = DEFAULTS | {name: value for name, value in given.items() if value is not None}
    [expected] = llm.generate("the", SamplingParams(**settings, max_tokens=16, seed=1))[0].outputs
    _, text = server.ask(COMPLETIONS, {"prompt": "the", "seed": 1} | given)
    assert json.loads(text)["choices"][0]["text"] == expected.text
    assert "temperature=0.4, top_k=5, top_p=0.9, repetition_penalty=1.3, max_tokens=20" in server.log.read_text()


def test_its_length_is_a_default_and_no_limit(server):
    for given, length in [({}, 20), ({"max_completion_tokens": 25}, 25)]:
        _, text = server.ask(CHAT, {"messages": MESSAGES, "ignore_eos": True} | given)
        assert json.loads(text)["usage"]["completion_tokens"] == length


def test_a_bad_default_is_refused_and_one_that_the_engine_lacks_is_left_out(llm, tmp_path, monkeypatch, capsys):
    def refuse_penalties(request):
        if request.params.has_penalties:
            raise TrtkitError("It would be ignored.")

    (tmp_path / "generation_config.json").write_text(json.dumps({"top_p": 0.5, "repetition_penalty": 2}))
    monkeypatch.setattr(llm.engine, "_check_supported", refuse_penalties)
    assert sampling_defaults(tmp_path, llm.engine) == {"top_p": 0.5}
    assert "repetition_penalty in generation_config.json is not used" in capsys.readouterr().err
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_p": 2}))
    with pytest.raises(TrtkitError, match=r"top_p.*--no-generation-config"):
        sampling_defaults(tmp_path, llm.engine)


def test_a_template_saved_on_windows_replaces_the_models(server, llm):
    tokens = json.loads(server.ask("/tokenize", {"messages": MESSAGES})[1])["tokens"]
    assert llm.tokenizer.decode(tokens) == "Own\n" + llm.tokenizer.render_chat(MESSAGES)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("absent.jinja", None, "absent.jinja"),
        ("wide.jinja", TEMPLATE.encode("utf-16"), "not UTF-8"),
        ("empty.jinja", b"", "not a chat template"),
        ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}).encode(), "not a chat template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_template_is_refused_before_the_model_is_looked_for(tmp_path, name, data, cause):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(TrtkitError, match=cause):
        serve(tmp_path / "no model", port=0, chat_template=tmp_path / name)


@pytest.mark.parametrize("origin", [ORIGIN, ORIGIN + ".other.example", "null"])
def test_only_named_origins_may_read_answers(server, origin):
    asking = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}
    found = [headers_of(server, CHAT, None, asking, "OPTIONS")]
    for body in ({}, {"prompt": "a"}, {"prompt": "a", "stream": True}):
        found.append(headers_of(server, COMPLETIONS, body, {"Origin": origin}))
    assert {headers["access-control-allow-origin"] for headers in found} == {ORIGIN if origin == ORIGIN else None}


def test_origins_are_spelled_as_browsers_do_and_never_wild():
    given = ["http://localhost:3000/, http://[::1]:80", "vscode-webview://abc"]
    assert checked_origins(given) == ("http://localhost:3000", "http://[::1]", "vscode-webview://abc")
    for origin in ("*", "null", "https://*.example", "app.example", "https://app.example/page", ""):
        with pytest.raises(TrtkitError, match="--allowed-origins"):
            checked_origins([origin])


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_has_an_id_and_one_line_without_its_text(server, stream):
    body = {"messages": MESSAGES, "max_tokens": 3, "ignore_eos": True, "stream": stream, "user": "secret"}
    request_id = headers_of(server, CHAT + "?secret", body, {"Authorization": "Bearer secret"})["x-request-id"]
    assert re.fullmatch(
        rf"[\dT:-]+Z req_\w+ 127.0.0.1 POST {CHAT} 200 seconds=[\d.]+ model=my%20model outcome=finished "
        r"prompt_tokens=\d+ cached_tokens=\d+ generated_tokens=3 first_token_seconds=[\d.]+",
        logged(server, request_id),
    )
    refused = headers_of(server, CHAT, {"messages": MESSAGES, "secret": 1}, {})["x-request-id"]
    assert " 400 " in logged(server, refused)
    assert not re.search("secret|/health", server.log.read_text())


@pytest.mark.parametrize(
    ("header", "field", "expected"),
    [
        ("trace-1:a", "other", "trace-1:a"),
        (None, "a\r\nSet-Cookie: b \x1b[2J 你", "a%0D%0ASet-Cookie:%20b%20%1B%5B2J%20%E4%BD%A0"),
        ("x" * 1000, None, "x" * 128),
    ],
    ids=["header", "line break", "long"],
)
def test_a_clients_id_stays_one_word(server, header, field, expected):
    body = {"prompt": "a", "max_tokens": 1, "request_id": field}
    headers = headers_of(server, COMPLETIONS, body, {"X-Request-Id": header} if header else {})
    assert (headers.get_all("x-request-id"), headers["set-cookie"]) == ([expected], None)
    assert "outcome=finished" in logged(server, expected)


def test_a_path_stays_one_word_and_a_client_that_leaves_is_logged(server):
    assert " GET /a%0Ab 404 " in logged(server, headers_of(server, "/a%0Ab", None, {})["x-request-id"])
    with server.opened(COMPLETIONS, {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "request_id": "left"}):
        server.wait_for(replies_running=1)
    assert "outcome=cancelled" in logged(server, "left")
