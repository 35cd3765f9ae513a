"""Whichever files hold a tokenizer's facts, the ids are those of `AutoTokenizer`."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers
from transformers import AutoTokenizer

from support.tiny_chat import save_chat_model
from support.tiny_tokenizers import byte_level, save_sentencepiece_model, save_tokenizer, sentencepiece
from trtkit import LLM
from trtkit.build import build
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.runtime.text.tokenizer import Tokenizer, end_tokens
from trtkit.storage.auto_tokenizer import RESOLVED
from trtkit.storage.manifest import read_manifest, write_manifest
from trtkit.storage.text_files import copy_text_files

TEXTS = ["the sea", " the café, 你好 🙂\n\n  1234", "<s>the</s> a<turn>the <new> <other>the", ""]
NEW = {"content": "<new>", "lstrip": True, "normalized": False, "rstrip": False, "single_word": False}


def vocab_and_merges(folder):
    byte_level().model.save(str(folder))


def with_sentencepiece(folder):
    save_tokenizer(save_sentencepiece_model(folder), sentencepiece)


def lone_json(folder):
    (save_tokenizer(folder) / "tokenizer_config.json").unlink()


# Name: (model type, vocabulary, tokenizer_config.json, other files).
FOLDERS = {
    "prefix space": ("gpt2", save_tokenizer, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
    "prefix space of any class": ("llama", save_tokenizer, {"add_prefix_space": True}, {}),
    "split special tokens": ("llama", save_tokenizer, {"split_special_tokens": True}, {}),
    "additional tokens": ("llama", save_tokenizer, {"additional_special_tokens": ["<new>", "<other>"]}, {}),
    "additional tokens in the map": (
        "llama", save_tokenizer, {}, {"special_tokens_map.json": {"additional_special_tokens": ["<new>"]}},
    ),
    "added_tokens.json": ("llama", save_tokenizer, {}, {"added_tokens.json": {"<new>": 265}}),
    "added tokens in the config": ("llama", save_tokenizer, {"added_tokens_decoder": {"265": NEW}}, {}),
    "class of the model type": ("qwen2", lone_json, {}, {}),
    "class that the model type overrules": ("qwen2", save_tokenizer, {}, {}),
    "legacy": ("llama", with_sentencepiece, {"tokenizer_class": "LlamaTokenizer", "legacy": True}, {}),
    "no bos": ("llama", with_sentencepiece, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}, {}),
    "only tokenizer.model": ("llama", save_sentencepiece_model, {}, {}),
    "tokenizer.model of mistral": ("mistral", save_sentencepiece_model, {"tokenizer_class": "LlamaTokenizer"}, {}),
    "tokenizer.model, not legacy": (
        "llama", save_sentencepiece_model, {"legacy": False, "add_eos_token": True, "add_prefix_space": False},
        {"added_tokens.json": {"<new>": 400}},
    ),
    "vocab and merges": ("gpt2", vocab_and_merges, {}, {}),
    "vocab and merges, with bos": ("gpt2", vocab_and_merges, {"add_bos_token": True, "bos_token": "<s>"}, {}),
}  # fmt: skip


def edit(path, fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def ids(tokenizer):
    return [tokenizer.encode(text, add_special_tokens=adds) for text in TEXTS for adds in (True, False)]


def copied(source, *overrides):
    (target := source.with_name(source.name + "-copy")).mkdir()
    copy_text_files(source, target, *overrides)
    return target


def run_python(script, *arguments, **options):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment, text=True, **options)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.mark.parametrize("name", FOLDERS)
def test_ids_are_those_of_transformers_which_also_reads_the_copy(name, source):
    model_type, save, config, others = FOLDERS[name]
    save(source)
    for file, fields in {"config.json": {"model_type": model_type}, "tokenizer_config.json": config, **others}.items():
        if fields:
            edit(source / file, fields)
    expected, target = ids(AutoTokenizer.from_pretrained(source)), copied(source)
    edit(target / "config.json", {"architecture": "LlamaForCausalLM"})  # as in a checkpoint, without a model type

    assert ids(Tokenizer(target)) == expected
    if config.get("add_eos_token") and name.startswith("tokenizer.model") and transformers.__version__[:4] == "5.5.":
        pytest.xfail("this transformers leaves out the end token when it reads the copy")
    assert ids(AutoTokenizer.from_pretrained(target)) == expected


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<new>"]},
        {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}, "pad_token": "<new>"},
    ],
    ids=["saved by transformers 5", "with its own class"],
)
def test_tokenizer_json_is_read_where_its_class_is_unknown(config, source):
    (save_tokenizer(source, **config) / "own.py").write_text("raise SystemExit")
    target = copied(source)
    assert (
        Tokenizer(target).encode("the<new>")
        == AutoTokenizer.from_pretrained(target).encode("the<new>")
        == [0, 260, 265]
    )


def test_neither_the_copying_nor_the_runtime_imports_transformers_or_code_in_the_current_folder(source, tmp_path):
    edit(save_sentencepiece_model(source) / "config.json", {"model_type": "llama"})
    (source / "json.py").write_text("raise SystemExit")
    script = """import sys; sys.path.remove("")
from pathlib import Path
from trtkit.storage.text_files import copy_text_files
from trtkit.runtime.text.tokenizer import Tokenizer
copy_text_files(Path.cwd(), Path(sys.argv[1]))
print(Tokenizer(Path(sys.argv[1])).encode("the sea"), "transformers" in sys.modules)"""
    expected = AutoTokenizer.from_pretrained(source).encode("the sea")
    assert run_python(script, tmp_path, cwd=source) == f"{expected} False\n"


@pytest.fixture
def format_1(tmp_path):
    """An engine with the model's own files in the place of the resolved ones."""
    model = save_chat_model(tmp_path / "model")
    edit(model / "tokenizer_config.json", {"additional_special_tokens": ["<new>"]})
    engine = build(convert(model, tmp_path / "checkpoint"), tmp_path / "engine", backend="native").folder
    manifest = read_manifest(engine)
    (engine / RESOLVED).unlink()
    for path in model.glob("tokenizer*"):
        shutil.copy(path, engine)
    write_manifest(engine, manifest)
    return engine


def test_an_engine_in_format_1_is_resolved_once_and_left_as_it_is(format_1, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))
    before = {path: path.read_bytes() for path in format_1.iterdir()}
    expected = ids(AutoTokenizer.from_pretrained(tmp_path / "model"))
    with LLM(format_1, device="cpu") as llm:
        assert ids(llm.tokenizer) == expected and llm.tokenizer.has_chat_template
    assert {path: path.read_bytes() for path in format_1.iterdir()} == before

    monkeypatch.delattr("trtkit.storage.text_files.resolve")
    assert ids(Tokenizer(format_1)) == expected


def test_format_1_needs_no_cache(format_1, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(format_1 / "trtkit.json" / "unwritable"))
    assert Tokenizer(format_1).encode("<new>") == [0, 265]


def test_an_adapters_vocabulary_replaces_the_base_models(source, tmp_path):
    edit(save_tokenizer(source) / "config.json", {"model_type": "llama"})
    adapter = save_sentencepiece_model(tmp_path / "adapter")
    edit(adapter / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    assert ids(Tokenizer(copied(source, adapter))) == ids(AutoTokenizer.from_pretrained(adapter))


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"])
def test_a_damaged_file_is_named(name, source):
    (save_tokenizer(source) / name).write_text('{"version"')
    with pytest.raises(TrtkitError, match=name):
        copied(source)


def test_settings_without_a_vocabulary_make_no_tokenizer(source):
    edit(source / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    assert not (copied(source) / "tokenizer.json").exists()


@pytest.mark.parametrize(("written", "stored"), [("2", 2), (2.0, 2), ([" 2", 7.0], [2, 7])])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_end_tokens_are_stored_as_integers(name, written, stored, source):
    edit(source / name, {"eos_token_id": written})
    assert (copied(source) / "generation_config.json").read_text().split() == json.dumps(
        {"eos_token_id": stored}, indent=1
    ).split()


@pytest.mark.parametrize("config", [{}, {"added_tokens_decoder": {}}, {"eos_token": None, "added_tokens_decoder": {}}])
def test_an_end_token_that_only_the_map_names(config, source):
    edit(save_tokenizer(source, **config) / "special_tokens_map.json", {"eos_token": {"content": "<turn>"}})
    target = copied(source)
    assert end_tokens(target, Tokenizer(target)) == ({2} if "eos_token" in config else {1, 2})
