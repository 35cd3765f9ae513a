import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support.tiny_tokenizers import TEMPLATE, byte_level, save_tokenizer, sentencepiece
from trtkit.errors import TrtkitError
from trtkit.runtime.prompts import token_ids
from trtkit.runtime.tokenizer import Tokenizer, end_tokens

TEXT = " the café, 你好 🙂\n\n  <b>1234</b> {{ 7 * 7 }} <new>"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": TEXT},
    {"role": "assistant", "content": "Yes."},
    {"role": "user", "content": "Why?"},
]
TOOLS = [{"type": "function", "function": {"name": "météo", "description": "a < b", "parameters": {}}}]
HELPERS = """{% for message in messages %}
    {% if loop.index > 3 %}{% break %}{% endif %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}
{% endfor %}{{ tools | tojson(indent=2) }}{{ documents is none }}{{ strftime_now('%Y') }}{{ pad_token }}"""


def assert_same_as_transformers(folder, tools=None):
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert token_ids(TEXT, ours, 1000) == theirs.encode(TEXT)
    assert ours.has_chat_template == bool(theirs.chat_template)
    for messages in (CHAT, CHAT[1:2]) if theirs.chat_template else ():
        expected = theirs.apply_chat_template(messages, tools=tools, add_generation_prompt=True, return_dict=True)
        assert token_ids({"messages": messages, "tools": tools}, ours, 1000) == expected["input_ids"]


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_text_and_chats_get_one_bos_as_in_transformers(tmp_path, make):
    assert_same_as_transformers(save_tokenizer(tmp_path, make))
    assert token_ids({"messages": CHAT}, Tokenizer(tmp_path), 1000).count(0) == 1


@pytest.mark.parametrize(
    "config",
    [
        {"chat_template": HELPERS},
        {"chat_template": [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": HELPERS}]},
        {"bos_token": {"__type": "AddedToken", "content": "<s>"}},
        {"added_tokens_decoder": {"265": {"content": "<new>", "special": True, "lstrip": True}}},
        {"eos_token": "<new>"},
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_the_ways_to_write_a_config(tmp_path, config, tools):
    assert_same_as_transformers(save_tokenizer(tmp_path, **config), tools)


def test_a_template_file_outranks_the_config(tmp_path):
    (save_tokenizer(tmp_path) / "chat_template.jinja").write_text(HELPERS)
    assert_same_as_transformers(tmp_path)


@pytest.mark.real_models
@pytest.mark.parametrize(
    "model",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"],
)
def test_real_tokenizers(model):
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.*"]
    assert_same_as_transformers(Path(snapshot_download(model, allow_patterns=files)), TOOLS)


def test_stored_truncation_never_cuts_a_prompt(tmp_path):
    def truncating():
        tokenizer = byte_level()
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=99)
        return tokenizer

    assert len(Tokenizer(save_tokenizer(tmp_path, truncating)).encode("x" * 20)) == 21


def test_content_in_parts_reads_as_text(tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path))
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]
    assert tokenizer.render_chat(in_parts) == tokenizer.render_chat(CHAT[3:])


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", {"messages": CHAT}, "unsafe"),
        ("{{ messages.append(1) }}", {"messages": CHAT}, "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", {"messages": CHAT}, "Roles must alternate"),
        ("{% if %}", {"messages": CHAT}, "chat template failed"),
        (None, {"messages": CHAT}, "no chat template"),
        (TEMPLATE, {"messages": []}, "at least one message"),
        (TEMPLATE, {"messages": [{"role": "user"}]}, "content"),
        (TEMPLATE, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content"),
        (TEMPLATE, {"messages": CHAT, "prompt": "Hi"}, "exactly one"),
        (TEMPLATE, {"prompt": 5}, "must be text"),
        (TEMPLATE, b"bytes", "text or a list"),
        (TEMPLATE, "half a pair \ud83d", "not valid Unicode"),
        pytest.param(TEMPLATE, "word " * 10**7, r"over \d+ tokens.*limit is 1000", id="huge"),
    ],
)
def test_refusals(tmp_path, template, prompt, message):
    with pytest.raises(TrtkitError, match=message):
        token_ids(prompt, Tokenizer(save_tokenizer(tmp_path, chat_template=template)), 1000)


def test_a_damaged_tokenizer_is_named(tmp_path):
    (save_tokenizer(tmp_path) / "tokenizer.json").write_text('{"version"')
    with pytest.raises(TrtkitError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(("stored", "expected"), [(0, {0}), ([5, 9], {5, 9}), (None, set())])
def test_end_tokens(tmp_path, stored, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stored}))
    assert end_tokens(tmp_path, None) == expected
    assert end_tokens(tmp_path, Tokenizer(save_tokenizer(tmp_path))) == expected | {1}
