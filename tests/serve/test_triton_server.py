"""Exported repositories on the real Triton server, which the first test installs."""

import json
import os
import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc
from typer.testing import CliRunner

from support.servers import HOST, events, free_ports, started, triton_server, wait_until
from support.tiny_chat import save_chat_model
from support.trtllm import StandIn
from trtkit import SamplingParams, housekeeping
from trtkit.cli import app
from trtkit.housekeeping import list_cache
from trtkit.serve import export_triton
from trtkit.serve.triton.local import server_command

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 13),
    reason="There is no Triton server for this Python",
)

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GENERATE, STREAM = "/v2/models/ensemble/generate", "/v2/models/ensemble/generate_stream"
PROMPTS = ["The capital of France is", "中国的首都是", "def fibonacci(n):"]
ENDLESS = {"text_input": "Once", "max_tokens": 8000, "ignore_eos": True}


def over_http(server, **inputs):
    status, text = server.ask(STREAM if inputs.get("stream") else GENERATE, inputs)
    assert status == 200, text
    return [event["text_output"] for event in (events(text) if inputs.get("stream") else [json.loads(text)])]


@contextmanager
def grpc_call(server, cancels=True, **inputs):
    """Yields the queue of results. Leaving the block cancels the request."""
    tensors, results = [], SimpleQueue()
    for name, value in inputs.items():
        kind, dtype = {str: ("BYTES", object), int: ("INT32", np.int32), bool: ("BOOL", bool)}[type(value)]
        tensors.append(grpc.InferInput(name, [1, 1], kind).set_data_from_numpy(np.array([[value]], dtype)))
    with grpc.InferenceServerClient(f"{HOST}:{server.ports['grpc']}") as client:
        client.start_stream(lambda result, error: results.put(result or error))
        client.async_stream_infer("ensemble", tensors, enable_empty_final_response=True)
        try:
            yield results
        finally:
            client.stop_stream(cancel_requests=cancels)


def over_grpc(server, **inputs):
    # Cancelling a stream just as it ends would keep this Triton from unloading the model.
    with grpc_call(server, cancels=False, **inputs) as results:
        texts = []
        while True:
            result = results.get(timeout=60)
            texts.append(result.as_numpy("text_output")[0].decode())
            if result.get_response().parameters["triton_final_response"].bool_param:
                return texts


@pytest.mark.real_models
class TestNativeEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("native")
        moved = export_triton(SMOL, folder / "models", device="cpu").folder.rename(folder / "moved")
        with triton_server(moved) as server:
            yield server
        assert server.process.returncode == 0
        shutil.rmtree(folder)

    @pytest.fixture(scope="class")
    @classmethod
    def expected(cls):
        words = ["run", SMOL, "--raw", "--json", "--device", "cpu", "--max-tokens", "16"]
        return {prompt: json.loads(CliRunner().invoke(app, [*words, prompt]).stdout)["text"] for prompt in PROMPTS}

    def test_it_listens_only_on_loopback(self, server):
        listening = [x for x in psutil.Process(server.process.pid).net_connections() if x.status == "LISTEN"]
        assert {found.laddr.ip.removeprefix("::ffff:") for found in listening} == {HOST}

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("ask", [over_http, over_grpc])
    def test_greedy_text_equals_run(self, server, expected, ask, stream):
        with ThreadPoolExecutor(3) as clients:
            replies = list(
                clients.map(lambda text: ask(server, text_input=text, max_tokens=16, stream=stream), PROMPTS)
            )
        assert list(map("".join, replies)) == list(expected.values())
        assert all((len(pieces) > 1) == stream for pieces in replies)

    def test_the_request_of_nvidias_guides(self, server, expected):
        guide = {
            "text_input": PROMPTS[0],
            "max_tokens": 16,
            "bad_words": "",
            "stop_words": "",
            "pad_id": 2,
            "end_id": 2,
        }
        assert over_http(server, **guide) == [expected[PROMPTS[0]]]
        assert over_http(server, **guide | {"stop_words": ["ris", "zzz"]}) == [" Pa"]
        sampled = [over_http(server, **guide, seed=seed, temperature=1.5, top_k=50, top_p=0.95) for seed in (1, 1, 2)]
        assert sampled[0] == sampled[1] != sampled[2]

    def test_settings_that_vanish_or_overflow_in_fp32(self, server, expected):
        ask = partial(over_http, server, text_input=PROMPTS[0], max_tokens=16, temperature=2)
        assert ask(top_p=0) == ask(top_p=1e-50) == ask(top_p=1e-30) == [expected[PROMPTS[0]]]
        assert ask(top_p=0, top_k=50, seed=1) == ask(top_k=50, seed=1) != [expected[PROMPTS[0]]]
        assert ask(seed=2**64 - 1) != ask(seed=2**64 - 1)
        assert ask(temperature=1e300, seed=1) == ask(temperature=1e9, seed=1)

    def test_blocks_are_shared_only_under_one_salt(self, server):
        found = []
        for salt in [{}, {}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": "a"}]:
            before = server.metric("trtkit_cached_prompt_tokens_total")
            over_http(server, text_input=" a" * 40, max_tokens=1, **salt)
            found.append(server.metric("trtkit_cached_prompt_tokens_total") - before)
        assert found == [0, 0, 0, 0, 32]

    def test_bad_requests_get_errors_while_another_finishes(self, server, expected):
        bad = {
            "9000 tokens": {"text_input": " a" * 9000},
            "4,194,304 bytes": {"text_input": " " * 5_000_000},
            "Shorten the prompt": {"text_input": " " * 4_000_000},
            "at most 64": {"stop_words": ["a"] * 100_000},
            "empty": {"text_input": ""},
            "max_tokens": {"max_tokens": -1},
            "temperature": {"temperature": -1},
            "bad_words": {"bad_words": "no"},
            "min_p is not": {"min_p": 0.1},
        }
        with ThreadPoolExecutor(1) as client:
            good = client.submit(over_http, server, text_input=PROMPTS[0], max_tokens=16)
            for cause, inputs in bad.items():
                status, text = server.ask(GENERATE, {"text_input": "a", "max_tokens": 1} | inputs)
                assert status >= 400
                assert cause in json.loads(text)["error"]
        assert good.result() == [expected[PROMPTS[0]]]

    def test_a_cancelled_request_stops(self, server):
        before = server.metric("trtkit_generated_tokens_total")
        with grpc_call(server, **ENDLESS), server.opened(STREAM, ENDLESS | {"stream": True}):
            server.wait_for(replies_running=2)
            assert server.metric("trtkit_kv_blocks_used") >= 2
        server.wait_for(requests_cancelled_total=2, replies_running=0, kv_blocks_used=0)
        assert 0 < server.metric("trtkit_generated_tokens_total") - before < 2000
        assert server.metric("trtkit_time_to_first_token_seconds_count") >= 2


class TestTrtllmEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def repository(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("trtllm")
        model = save_chat_model(folder / "model")
        (model / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
        with pytest.MonkeyPatch.context() as monkeypatch:
            stand_in = StandIn(folder / "site", monkeypatch)
            repository = export_triton(model, folder / "models", quant="none", backend="trtllm", max_seq_len=256)
            stand_in.forget()
        return repository.folder

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, repository):
        """It first tries the backend's config as exported, then with the stand-in as its backend."""
        ports = free_ports("http", "grpc", "metrics")
        words, env = server_command(repository, HOST, ports)
        # As in NVIDIA's container, the only trtkit is the repository's own.
        env["TRTKIT_BORROWED_PATH"] = os.pathsep.join(path for path in sys.path if not Path(path, "trtkit").exists())
        with started([*words, "--model-control-mode=explicit"], ports, "/v2/health/ready", env) as server:
            server.verdict = server.ask("/v2/repository/models/tensorrt_llm/load", {})
            config = repository / "tensorrt_llm/config.pbtxt"
            config.write_text(config.read_text().replace('backend: "tensorrtllm"', 'backend: "python"'))
            shutil.copy(Path(__file__).parent / "stand_in/model.py", repository / "tensorrt_llm/1")
            for name in ("tensorrt_llm", "ensemble"):
                assert server.ask(f"/v2/repository/models/{name}/load", {}) == (200, "")
            yield server

    @pytest.fixture
    def last_call(self, server, repository):
        """Waits for the next request that ends in the backend."""
        log = repository / "calls.jsonl"
        seen = len(log.read_text())

        def wait():
            wait_until(lambda: log.read_text()[seen:].endswith("\n"))
            return json.loads(log.read_text()[seen:])

        return wait

    def test_the_server_accepts_the_backends_config(self, server):
        # It looks for the backend only once the config has passed its checks.
        assert "unable to find backend library for backend 'tensorrtllm'" in server.verdict[1]

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(("ask", "end"), [(over_http, "</s>"), (over_grpc, "<turn>")])
    def test_text_is_whole_and_ends_at_any_end_token(self, server, last_call, ask, end, stream):
        text = " the 你好 \N{SLIGHTLY SMILING FACE}"
        assert "".join(ask(server, text_input=f"{text}{end}more", max_tokens=99, stream=stream)) == text
        inputs = last_call()["inputs"]
        assert (inputs["stop_words_list"], inputs["end_id"], inputs["runtime_top_k"]) == ([[1, 2], [1, 2]], -1, 1)

    def test_sampling_settings_reach_the_backend(self, server, last_call):
        settings = {"temperature": 0.5, "seed": 7, "repetition_penalty": 1.25}
        assert over_http(server, text_input="ab", max_tokens=4, top_k=9, top_p=0.75, **settings) == ["abbb"]
        wanted = settings | {"runtime_top_k": 9, "runtime_top_p": 0.75, "input_lengths": 3, "request_output_len": 4}
        assert wanted.items() <= last_call()["inputs"].items()

    def test_a_stop_string_stops_the_backend(self, server, last_call):
        assert over_http(server, text_input="the END!", max_tokens=240, stop_words="ND") == ["the E"]
        assert last_call()["was_stopped"]

    def test_a_cancellation_reaches_the_backend(self, server, last_call):
        with grpc_call(server, text_input="a", max_tokens=250, stream=True) as results:
            results.get(timeout=60)
        assert last_call()["was_stopped"]

    def test_an_error_of_the_backend_fails_only_its_request(self, server):
        with ThreadPoolExecutor(1) as client:
            good = client.submit(over_http, server, text_input="a", max_tokens=30)
            status, text = server.ask(GENERATE, {"text_input": "a", "max_tokens": 1, "seed": 13})
        assert (status >= 400, "out of luck" in text, good.result()) == (True, True, ["a" * 30])


def test_a_stored_repository_runs_on_this_release():
    """It lacks its own copy of trtkit, as the installed one outranks that."""
    data = Path(__file__).parents[1] / "data"
    likeliest = np.load(data / "float_checkpoint_format_1.npy")[2].argmax()
    with triton_server(data / "repository_format_1") as server:
        assert "".join(over_http(server, text_input="w0 w1 w2", max_tokens=1)).strip() == f"w{likeliest}"


def test_many_refusals_at_once_are_counted_and_harm_nobody(llm, tmp_path):
    requests = [{"text_input": "a", "max_tokens": 1, "beam_width": 1 + index % 4} for index in range(200)]
    with triton_server(export_triton(llm.folder, tmp_path / "models", threads=1).folder) as server:
        with ThreadPoolExecutor(32) as clients:
            statuses = [status for status, _ in clients.map(partial(server.ask, GENERATE), requests)]
        assert statuses == [200, 400, 400, 400] * 50
        server.wait_for(requests_refused_total=150, requests_finished_total=50)


def test_two_models_are_served_whatever_happens_to_their_files(llm, tmp_path):
    stored, folder = Path(__file__).parents[1] / "data/repository_format_1", tmp_path / "models"
    export_triton(llm.folder, shutil.copytree(stored, folder), name="coder", threads=1)
    request = {"text_input": "w0 w1 w2", "max_tokens": 4}
    [expected] = llm.generate(request["text_input"], SamplingParams(max_tokens=4, temperature=0))

    with triton_server(folder) as server:
        before = over_http(server, **request)
        for file in folder.glob("*/1/engine/*"):
            file.write_bytes(b"")
        [installed] = (entry.path for entry in list_cache() if entry.kind == "Triton server")
        assert not housekeeping._remove(installed)

        assert over_http(server, **request) == before
        status, text = server.ask("/v2/models/coder/generate", request)
        assert (status, json.loads(text)["text_output"]) == (200, expected.outputs[0].text) != (200, before[0])
