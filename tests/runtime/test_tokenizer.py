import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support.tiny_tokenizers import TEMPLATE, byte_level, save_tokenizer, sentencepiece
from trtkit.errors import TrtkitError
from trtkit.runtime.text.prompts import token_ids
from trtkit.runtime.text.tokenizer import Tokenizer, end_tokens

TEXT = " the café, 你好 🙂\n\n  <b>1234</b> {{ 7 * 7 }} <ne w>"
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
{% endfor %}{{ tools | tojson(indent=2) }}{{ tools | tojson(true, 1) }}
{{ '%03d' % 7 }}{{ '{:>4}{}'.format('a', 10 ** 9) }}{{ '-'.join(['a', 'b']) | center(7) | replace(' ', '.') }}
{{ documents is none }}{{ strftime_now('%Y') }}{{ pad_token }}"""


def assert_same_as_transformers(folder, tools=None):
    ours, theirs = Tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert token_ids(TEXT + "<new>", ours, 1000) == theirs.encode(TEXT + "<new>")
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
        {},
        {"chat_template": [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": HELPERS}]},
        {"bos_token": {"__type": "AddedToken", "content": "<s>"}},
        {"added_tokens_decoder": {"265": {"content": "<new>", "special": True, "lstrip": True}}},
        {"eos_token": "<new>"},
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_the_ways_to_write_a_config(tmp_path, config, tools):
    assert_same_as_transformers(save_tokenizer(tmp_path, **{"chat_template": HELPERS} | config), tools)


def test_a_template_file_outranks_the_config(tmp_path):
    (save_tokenizer(tmp_path) / "chat_template.jinja").write_text(HELPERS)
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_additional_templates(tmp_path, tools):
    (save_tokenizer(tmp_path) / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(HELPERS)
    assert_same_as_transformers(tmp_path, tools)
    assert ("météo" in Tokenizer(tmp_path).render_chat(CHAT, {"tools": tools})) == bool(tools)


@pytest.mark.real_models
@pytest.mark.parametrize(
    "model",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"],
)
def test_real_tokenizers(model):
    from huggingface_hub import snapshot_download

    files = ["config.json", "tokenizer*.json", "special_tokens_map.json", "chat_template.*"]
    folder = Path(snapshot_download(model, allow_patterns=files))
    assert_same_as_transformers(folder, TOOLS if "granite" in model else None)


def test_stored_truncation_never_cuts_a_prompt(tmp_path):
    def truncating():
        tokenizer = byte_level()
        tokenizer.enable_truncation(4)
        tokenizer.enable_padding(length=99)
        return tokenizer

    assert len(Tokenizer(save_tokenizer(tmp_path, truncating)).encode("x" * 20)) == 21


@pytest.mark.parametrize(
    "template",
    [
        [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "with tools"}],
        "{{ tools | length if tools }}{% for m in messages %}{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}{% endfor %}",
    ],
)
def test_a_template_that_shows_little_of_tools_is_not_refused(tmp_path, template):
    called = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "météo", "arguments": {}}}]}
    messages, reference = (
        [*CHAT, called],
        AutoTokenizer.from_pretrained(save_tokenizer(tmp_path, chat_template=template)),
    )
    expected = reference.apply_chat_template(messages, TOOLS, tokenize=False)
    assert Tokenizer(tmp_path).render_chat(messages, {"tools": TOOLS}) == expected


def test_a_prompt_with_its_own_bos(tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path))
    assert token_ids({"prompt": "<s>the", "add_special_tokens": False}, tokenizer, 1000) == [0, 260]
    assert token_ids({"prompt": "<s>the", "add_special_tokens": None}, tokenizer, 1000) == [0, 0, 260]
    for text in ("the", "<turn>"):
        chat = {"messages": [{"role": "user", "content": text}]}
        assert token_ids(chat | {"add_special_tokens": True}, tokenizer, 1000) == [0, *token_ids(chat, tokenizer, 1000)]


def test_content_in_parts_reads_as_text(tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path))
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Why?"}]}]
    assert tokenizer.render_chat(in_parts) == tokenizer.render_chat(CHAT[3:])


@pytest.mark.parametrize(
    ("template", "prompt", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", {"messages": CHAT}, "unsafe"),
        ("{{ namespace().__class__.__mro__ }}", {"messages": CHAT}, "unsafe"),
        ("{{ messages[0].pop('role') }}", {"messages": CHAT}, "unsafe"),
        ("{{ messages.append(1) }}", {"messages": CHAT}, "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", {"messages": CHAT}, "Roles must alternate"),
        ("{% if %}", {"messages": CHAT}, "chat template failed"),
        (None, {"messages": CHAT}, "no chat template"),
        (TEMPLATE, {"messages": []}, "at least one message"),
        (TEMPLATE, {"messages": [{"role": "user"}]}, "content"),
        (TEMPLATE, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content"),
        (TEMPLATE, {"messages": CHAT, "prompt": "Hi"}, "exactly one"),
        (TEMPLATE, {"messages": [{"role": "a|><|b", "content": ""}]}, "role"),
        (TEMPLATE, {"messages": CHAT, "tools": TOOLS}, "no place for tools"),
        (
            TEMPLATE,
            {"messages": CHAT, "chat_template_kwargs": {"documents": [{"text": "a"}]}},
            "no place for documents",
        ),
        (HELPERS, {"messages": CHAT, "tools": "all"}, "must be a list"),
        (HELPERS, {"messages": CHAT, "tools": TOOLS, "chat_template_kwargs": {"tools": []}}, "Give it once"),
        (TEMPLATE, {"messages": CHAT, "chat_template_kwargs": {"messages": []}}, "not supported"),
        (TEMPLATE, {"messages": CHAT, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "one of: default"),
        (TEMPLATE, {"messages": CHAT, "chat_template_kwargs": {"continue_final_message": "no"}}, "true or false"),
        (TEMPLATE, {"messages": CHAT, "continue_final_message": True, "add_generation_prompt": True}, "only one"),
        (HELPERS, {"messages": CHAT, "continue_final_message": True}, "cannot be continued"),
        (TEMPLATE, {"prompt": "Hi", "tools": TOOLS}, "is for a conversation"),
        (TEMPLATE, {"prompt": 5}, "must be text"),
        (TEMPLATE, b"bytes", "text or a list"),
        (TEMPLATE, "half a pair \ud83d", "not valid Unicode"),
        (TEMPLATE, {"messages": [{"role": "user", "content": "<s>\ud83d"}]}, "not valid Unicode"),
    ],
)
def test_refusals(tmp_path, template, prompt, message):
    with pytest.raises(TrtkitError, match=message):
        token_ids(prompt, Tokenizer(save_tokenizer(tmp_path, chat_template=template)), 1000)


def test_a_damaged_tokenizer_is_named(tmp_path):
    (save_tokenizer(tmp_path) / "tokenizer.json").write_text('{"version"')
    with pytest.raises(TrtkitError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize(("stored", "expected"), [(0, {0}), ([5, "9"], {5, 9}), (2.0, {2}), (None, set())])
def test_end_tokens(tmp_path, stored, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stored}))
    assert end_tokens(tmp_path, None) == expected
    assert end_tokens(tmp_path, Tokenizer(save_tokenizer(tmp_path))) == expected | {1}


@pytest.mark.parametrize("stored", [True, 2.5, "two", [[2]]])
def test_an_end_token_that_is_no_id_is_refused(tmp_path, stored):
    (save_tokenizer(tmp_path) / "generation_config.json").write_text(json.dumps({"eos_token_id": stored}))
    with pytest.raises(TrtkitError, match=r"eos_token_id in .*generation_config\.json"):
        end_tokens(tmp_path, Tokenizer(tmp_path))
