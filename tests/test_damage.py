"""Whatever is done to a file, the result is the clean one or a TrtkitError: never a traceback, never a wrong reply.

TRTKIT_FUZZ=2000 pytest tests/test_damage.py    tries that many random changes for each reader, new ones each time.
"""

import json
import os
import shutil
from contextlib import contextmanager, suppress

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from support.tiny_chat import save_chat_model
from trtkit import LLM, SamplingParams
from trtkit.build import build
from trtkit.cli.prompt_file import read_entries
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.inspection import inspect, render
from trtkit.measure.text_file import file_windows
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.tensorfile import OPAQUE, TensorFile

fuzzed = settings(
    max_examples=int(os.environ.get("TRTKIT_FUZZ", 15)),
    derandomize="TRTKIT_FUZZ" not in os.environ,
    phases=[Phase.generate],
)

DAMAGE = {
    "empty": lambda data: b"",
    "half": lambda data: data[: len(data) // 2],
    "zeros": lambda data: bytes(len(data)),
    "one bit": lambda data: data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :],
    "twice": lambda data: data * 2,
}
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 3, 2**40, 0.5, 1e308, float("nan"), "", "x", "../x", "\ud800", "\0"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["content", "x"]), inner, max_size=2),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("damage")
    checkpoint = convert(save_chat_model(root / "model"), root / "checkpoint", tp=2)
    build(checkpoint, root / "engine", backend="native", max_seq_len=128, max_batch_size=2)
    return root


@pytest.fixture(scope="module")
def clean(folders):
    return reply(folders / "engine")


def reply(folder):
    """Through a build of its own, as the cache would keep an engine for each change."""
    if folder.name != "engine":
        folder = build(folder, folder.with_name("built"), backend="native", max_seq_len=128, max_batch_size=2).folder
    with LLM(folder, device="cpu", threads=1) as llm:
        [result] = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(temperature=0, max_tokens=4))
        return result.prompt_token_ids, result.outputs[0].token_ids, result.outputs[0].text


@contextmanager
def changed(file, change):
    original = file.read_bytes()
    file.write_bytes(change(original))
    try:
        yield
    finally:
        file.write_bytes(original)


def with_one_value_changed(data, document):
    value = parent = json.loads(document)
    while True:
        key = data.draw(st.sampled_from(list(parent) if isinstance(parent, dict) else range(len(parent))))
        if not (isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 4))):
            break
        parent = parent[key]
    if data.draw(st.integers(0, 5)):
        parent[key] = data.draw(JSON_VALUES)
    else:
        del parent[key]
    return json.dumps(value).encode()


@pytest.mark.parametrize("kind", ["checkpoint", "engine"])
def test_each_stored_file_damaged_in_each_way(kind, folders, clean):
    files = sorted((folders / kind).iterdir())
    assert len(files) >= 5
    for file in files:
        for name, damage in DAMAGE.items():
            with changed(file, damage):
                try:
                    assert reply(folders / kind) == clean, f"{file.name}: {name}"
                except TrtkitError as error:
                    assert file.name in str(error)


@pytest.mark.parametrize("kind", ["model", "checkpoint", "engine"])
def test_text_files_as_windows_saves_them(kind, folders, clean, tmp_path):
    folder = shutil.copytree(folders / kind, tmp_path / "mes modèles" / kind)
    for file in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert reply(folder) == clean


@pytest.mark.parametrize("kind", ["checkpoint", "engine"])
@fuzzed
@given(data=st.data())
def test_a_manifest_with_any_value_changed(kind, folders, clean, data):
    with changed(folders / kind / "trtkit.json", lambda document: with_one_value_changed(data, document)):
        with suppress(TrtkitError):
            assert render(inspect(folders / kind, gpu="L4"))
        with suppress(TrtkitError):
            assert reply(folders / kind) == clean


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"])
@fuzzed
@given(data=st.data())
def test_a_models_own_files_with_any_value_changed(name, folders, data):
    with changed(folders / "model" / name, lambda old: with_one_value_changed(data, old)), suppress(TrtkitError):
        assert reply(folders / "model")[1]


@fuzzed
@given(data=st.data())
def test_a_safetensors_header_with_any_value_changed(folders, data):
    def change(stored):
        end = 8 + int.from_bytes(stored[:8], "little")
        header = with_one_value_changed(data, stored[8:end])
        return len(header).to_bytes(8, "little") + header + stored[end:]

    with changed(path := folders / "model/model.safetensors", change), suppress(TrtkitError):
        file = TensorFile(path)
        assert all(file.read(name).shape == x.shape for name, x in file.tensors.items() if x.dtype != OPAQUE)
        assert reply(folders / "model")[1]


REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "text": "Hi", "max_tokens": 2, "stop": ["x"], "top_p": 0.5}
REQUEST |= {"temperature": 1, "seed": 1, "logprobs": 1, "n": 1, "stop_token_ids": [1], "top_k": 2, "tools": []}


@fuzzed
@given(data=st.data(), suffix=st.sampled_from([".txt", ".jsonl"]))
def test_prompt_and_text_files_with_anything_in_them(folders, data, suffix):
    path, line = folders / f"input{suffix}", with_one_value_changed(data, json.dumps(REQUEST))
    path.write_bytes(data.draw(st.sampled_from([b"", line + b"\n"])) + data.draw(st.just(line) | st.binary(max_size=8)))
    with suppress(TrtkitError):
        assert file_windows(path, Tokenizer(folders / "engine"), 2, 8, special_tokens=True)
    with suppress(TrtkitError), LLM(folders / "engine", device="cpu", threads=1) as llm:
        entries = read_entries(path, SamplingParams(max_tokens=2))
        assert len(llm.generate([x.prompt for x in entries], [x.params for x in entries])) == len(entries)
