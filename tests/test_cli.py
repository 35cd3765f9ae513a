"""The real command, in a process of its own."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.tiny_chat import save_chat_model
from support.tiny_models import edit_config
from trtkit import LLM, SamplingParams
from trtkit.cache import engine_for
from trtkit.cli.prompt_file import read_entries
from trtkit.cli.terminal import _json_line
from trtkit.runtime.outputs import CompletionOutput, RequestOutput, ToolCall

GREEDY = SamplingParams(temperature=0, max_tokens=12)
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def command(*arguments, prelude=""):
    return [sys.executable, "-c", f"{prelude}\nfrom trtkit.cli import main\nmain()", *map(str, arguments)]


def trtkit(*arguments, stdin="", prelude=""):
    return subprocess.run(command(*arguments, prelude=prelude), input=stdin.encode(), capture_output=True, timeout=300)


def succeeded(*arguments, **options):
    result = trtkit(*arguments, **options)
    assert result.returncode == 0, result.stderr.decode()
    # nanobind reports leaks if the last garbage collection is skipped.
    assert not re.search(rb"Warning|Traceback|leaked", result.stderr)
    return result.stdout.decode()


def refusal(*arguments, **options):
    result = trtkit(*arguments, **options)
    assert (result.returncode, result.stdout) == (2, b""), result.stderr.decode()
    assert b"Traceback" not in result.stderr
    return result.stderr.decode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def llm(model):
    with LLM(engine_for(model)) as llm:
        yield llm


@pytest.fixture
def copy(model, tmp_path):
    return shutil.copytree(model, tmp_path / "copy")


def chat_reply(llm, *turns, params=GREEDY):
    return llm.chat([{"role": role, "content": text} for role, text in turns], params)[0].outputs[0]


def test_the_stages_one_by_one(model, tmp_path):
    floats = json.loads(succeeded("convert", model, "-o", tmp_path / "floats", "--tp", 2, "--json"))
    codes = json.loads(succeeded("quantize", floats["folder"], "-o", tmp_path / "codes", "--json"))
    assert codes["recipe"].items() >= {"quant": "int8", "layers": "ffn", "tuned": False, "kept": []}.items()
    assert codes["bytes"] < floats["bytes"]
    assert "QKV" in succeeded("build", codes["folder"], "-o", tmp_path / "engine", "--dry-run")
    assert not (tmp_path / "engine").exists()
    built = json.loads(succeeded("build", codes["folder"], "-o", tmp_path / "engine", "--max-seq-len", 99, "--json"))
    assert (built["backend"], built["limits"]["max_seq_len"]) == ("native", 99)
    assert "llama" in succeeded("inspect", built["folder"])
    assert json.loads(succeeded("inspect", model, "--json"))
    with LLM(built["folder"]) as staged:
        reply = chat_reply(staged, ("user", "Hi")).text
    assert succeeded("run", built["folder"], "Hi", "--max-tokens", 12) == reply + "\n"


def test_run_streams_to_stdout_and_reports_to_stderr(model, llm):
    result = trtkit("run", model, "--system", "Be brief.", "--max-tokens", 12, stdin="Two\nlines\n")
    assert result.stdout.decode() == chat_reply(llm, ("system", "Be brief."), ("user", "Two\nlines")).text + "\n"
    assert b"tokens/s, ended by --max-tokens" in result.stderr


def test_a_developer_message_counts_as_the_conversations_own_system_message(llm):
    turns = [("developer", "Be long."), ("user", "Hi")]
    line = json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]})
    options = ("--input", "-", "--system", "Be brief.", "--max-tokens", 12)
    assert succeeded("run", llm.folder, *options, stdin=line) == chat_reply(llm, *turns).text + "\n"


def test_a_sampling_option_turns_sampling_on(llm):
    line = json.loads(succeeded("run", llm.folder, "Hi", "--raw", "--seed", 3, "--max-tokens", 12, "--json"))
    assert line["token_ids"] == llm.generate("Hi", SamplingParams(seed=3, max_tokens=12))[0].outputs[0].token_ids


def test_an_input_file_goes_on_past_a_prompt_that_is_too_long(llm):
    requests = [
        {"prompt": "Hi"},
        {"prompt_token_ids": [1] * 600},
        {"messages": [{"role": "user", "content": "Hi"}]},
        {"prompt_token_ids": [4, 5], "max_tokens": 2, "logprobs": 1},
    ]
    stdin = "\n".join(map(json.dumps, requests))
    result = trtkit("run", llm.folder, "--input", "-", "--max-tokens", 12, "--json", stdin=stdin)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 2
    assert [line["index"] for line in lines] == [0, 1, 2, 3]
    assert lines[0]["text"] == lines[2]["text"] == chat_reply(llm, ("user", "Hi")).text
    assert lines[1]["finish_reason"] == "error"
    assert "600 tokens, and this engine's limit is 512" in lines[1]["error"]
    assert len(lines[3]["token_ids"]) == len(lines[3]["logprobs"]) == 2


def test_a_line_of_json_has_the_tool_calls():
    output = CompletionOutput(0, "", [1], "tool_calls", tool_calls=[ToolCall(0, "1", "weather", "{}", True)])
    [call] = json.loads(_json_line(RequestOutput(0, [1], [output]), output))["tool_calls"]
    assert call["function"] == {"name": "weather", "arguments": "{}"}


@posix_only
def test_a_chat_at_a_terminal_remembers_until_cleared(llm):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"One\nTwo\n/clear\nThree\n/exit\n")
    result = subprocess.run(
        command("run", llm.folder, "--max-tokens", 12), stdin=terminal, capture_output=True, timeout=300
    )
    os.close(keyboard)
    os.close(terminal)
    first = chat_reply(llm, ("user", "One")).text
    second = chat_reply(llm, ("user", "One"), ("assistant", first), ("user", "Two")).text
    third = chat_reply(llm, ("user", "Three")).text
    assert result.stdout.decode().endswith(f">>> {first}\n>>> {second}\n>>> >>> {third}\n>>> ")


@pytest.mark.parametrize("runs", [False, True])
def test_heavy_libraries_are_imported_only_where_needed(llm, runs):
    arguments = ["run", llm.folder, "Hi", "--max-tokens", 1, "--device", "cpu"] if runs else ["--help"]
    report = "import atexit, sys; atexit.register(lambda: print('', *sys.modules))"
    modules = set(succeeded(*arguments, prelude=report).splitlines()[-1].split())
    assert "trtkit.cli" in modules
    assert not modules & {"torch", "transformers", "modelopt", "huggingface_hub"}
    assert ("numpy" in modules) == runs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "./no/such/folder", "Hi"], "no folder"),
        (["run", "./model", "Hi", "--top-p", 2], "top_p"),
        (["run", "./model", "Hi", "--input", "prompts.txt"], "not both"),
        (["run", "./model", "--input", "no-such-file.txt"], "no-such-file.txt"),
        (["run", "./model"], "no prompt"),
        (["quantize", "./model", "-o", "out", "--quant", "int3"], "int3"),
    ],
)
def test_bad_arguments(arguments, message):
    assert message in refusal(*arguments)


def test_an_unsupported_architecture(copy):
    edit_config(copy, model_type="mamba", architectures=["MambaForCausalLM"])
    assert "mamba" in refusal("run", copy, "Hi").lower()


def test_a_damaged_shard(copy, tmp_path):
    os.truncate(copy / "model.safetensors", 100_000)
    assert "model.safetensors" in refusal("quantize", copy, "-o", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [copy]


def test_an_output_folder_with_someones_files(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for stage in ("convert", "quantize", "build"):
        assert "notes.txt" in refusal(stage, model, "-o", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_an_engine_from_a_later_release(llm, tmp_path):
    manifest = shutil.copytree(llm.folder, tmp_path / "engine") / "trtkit.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "format 99, and this trtkit reads formats up to 3" in refusal("run", manifest.parent, "Hi")


def when_writing(action):
    """A prelude that runs `action` at the first block of weights, while the output is half written."""
    return f"""
import errno, os, time
from trtkit.storage.tensorfile import TensorWriter
def write(*arguments):
    {action}
TensorWriter.write = write
"""


def test_a_disk_that_fills_up(model, tmp_path):
    full = when_writing("raise OSError(errno.ENOSPC, 'No space left on device')")
    assert "disk filled up" in refusal("build", model, "-o", tmp_path / "out", prelude=full)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_results_sent_to_a_full_disk(model):
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(command("inspect", model), stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (2, b"error: [Errno 28] No space left on device\n")


@posix_only
@pytest.mark.parametrize(("number", "message"), [(signal.SIGINT, b"Interrupted."), (signal.SIGTERM, b"Terminated.")])
def test_a_signal_leaves_nothing_half_written(model, tmp_path, monkeypatch, number, message):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path))
    # A test run in the background inherits an ignored Ctrl-C.
    prelude = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + when_writing(
        f"TensorWriter.write = lambda *_: None; os.kill(os.getpid(), {int(number)}); time.sleep(0.2)"
    )
    result = trtkit("run", model, "Hi", "--quant", "none", prelude=prelude)
    assert result.returncode == 128 + number
    assert result.stderr.endswith(message + b"\n")
    assert b"Traceback" not in result.stderr
    assert not list((tmp_path / "engines").iterdir())


def test_a_datasets_choices_are_data_and_guided_choice_is_a_setting(tmp_path):
    (tmp_path / "lines.jsonl").write_text('{"prompt": "a", "choices": ["x"]}\n{"prompt": "a", "guided_choice": ["x"]}')
    entries = read_entries(tmp_path / "lines.jsonl", SamplingParams())
    assert [entry.params.choices for entry in entries] == [None, ("x",)]
