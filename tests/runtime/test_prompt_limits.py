"""No request makes tokenizing or rendering take unbounded time or memory."""

import json
import tracemalloc

import pytest
from tokenizers import AddedToken, models
from tokenizers import Tokenizer as Backend

from support.real_text import TEXT
from support.tiny_tokenizers import SPECIAL, byte_level, save_tokenizer
from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.runtime.text import encoding, sandbox
from trtkit.runtime.text.prompts import token_ids
from trtkit.runtime.text.sandbox import SandboxedTemplate
from trtkit.runtime.text.tokenizer import Tokenizer

HUGE, LIMIT = 4 * 2**20, 8192


def with_long_tokens():
    tokenizer = byte_level()
    tokenizer.add_tokens(["=" * 101, AddedToken("<greedy>", lstrip=True, rstrip=True)])
    return tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer(save_tokenizer(tmp_path_factory.mktemp("tokenizer"), with_long_tokens))


@pytest.fixture
def read(monkeypatch):
    """The length of each text that is tokenized."""
    lengths, encode = [], encoding.encode
    for module in ("encoding", "tokenizer"):
        monkeypatch.setattr(
            f"trtkit.runtime.text.{module}.encode", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest)
        )
    return lengths


def user(content):
    return {"role": "user", "content": content}


@pytest.mark.parametrize("unit", [" ", "=", "🙂", "<turn>", "<", TEXT], ids=lambda unit: ascii(unit[:7]))
@pytest.mark.parametrize("is_chat", [False, True])
def test_a_huge_prompt_is_refused_after_a_glance(unit, is_chat, tokenizer, read):
    text = unit * (HUGE // len(unit))
    with pytest.raises(ContextLengthError, match=rf"over \d+ tokens.*limit is {LIMIT}"):
        token_ids({"messages": [user(text)]} if is_chat else text, tokenizer, LIMIT)
    assert sum(read) <= 2**18


@pytest.mark.parametrize(
    "text",
    [TEXT * 40, "=" * 101 * 3000, "a" + "=" * 101 * 330, "<turn>" * 9000, f"a{' ' * 10**5}<greedy>{' ' * 10**5}"],
    ids=len,
)
def test_a_prompt_that_just_fits_is_not_refused(text, tokenizer):
    ids = tokenizer.encode(text)
    assert token_ids(text, tokenizer, len(ids)) == ids


@pytest.mark.parametrize(
    "prompt",
    [
        {"messages": [user("")] * 100_000},
        {"messages": [user([""] * 100_000)]},
        {"messages": [user("a")], "tools": [{}] * 100_000},
        {"messages": [user("a")], "chat_template_kwargs": {"wide": [[0] * 1000] * 1000}},
    ],
    ids=["messages", "parts", "tools", "variables"],
)
def test_a_huge_structure_is_refused_before_it_is_rendered(prompt, tokenizer, monkeypatch):
    monkeypatch.delattr(SandboxedTemplate, "render")
    with pytest.raises(ContextLengthError, match=f"limit is {LIMIT}"):
        token_ids(prompt, tokenizer, LIMIT)


def test_very_long_tokens_are_counted_closely(tmp_path, read):
    runs = [" " * 2**power for power in range(9)]
    vocabulary = {piece: index for index, piece in enumerate([*SPECIAL, *runs])}
    merges = [(run, run) for run in runs[:-1]]
    tokenizer = Tokenizer(save_tokenizer(tmp_path, lambda: Backend(models.BPE(vocabulary, merges))))
    with pytest.raises(ContextLengthError):
        token_ids(" " * HUGE, tokenizer, HUGE // 256 * 4 // 5)
    assert sum(read) <= 2**18
    assert len(token_ids(" " * 256 * 1000, tokenizer, 1001)) == 1001


def test_deep_nesting_is_refused(tokenizer):
    with pytest.raises(TrtkitError, match="levels deep"):
        token_ids({"messages": [user("a") | {"extra": json.loads("[" * 200 + "]" * 200)}]}, tokenizer, LIMIT)


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * n }}",
        "{{ [text] * 1000 }}",
        "{{ 'a'.ljust(n) }}",
        "{{ 'a' | center(width=n) }}",
        "{{ text | indent(1000) }}",
        "{{ text.replace('\\n', text) }}",
        "{{ text | replace('\\n', text) }}",
        "{{ text.join(text) }}",
        "{{ text | map('upper') | join(text) }}",
        "{{ '%*d' % (n, 1) }}",
        "{{ ('%' ~ n ~ 'd') | format(1) }}",
        "{{ ('{:>' ~ n ~ '}').format(1) }}",
        "{{ [1] | tojson(indent=n) }}",
        "{% for character in text %}{{ text }}{% endfor %}",
        "{% set all %}{% for character in text %}{{ text }}{% endfor %}{% endset %}",
        "{% set ns = namespace(all=text) %}{% for _ in range(40) %}{% set ns.all = ns.all ~ ns.all %}{% endfor %}",
        "{% macro twice(all) %}{{ twice(all + '' + all) }}{% endmacro %}{{ twice(text) }}",
    ],
)
def test_a_template_cannot_be_made_to_fill_memory(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 2**20)
    compiled = SandboxedTemplate(template)
    tracemalloc.start()
    try:
        with pytest.raises(ContextLengthError):
            compiled.render({"n": 10**8, "text": "\n" * 10**4})
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(n) %}{% for b in range(n) %}{{ '' if loop.length }}{% endfor %}{% endfor %}",
        "{% macro fork(k) %}{% if k %}{{ fork(k - 1) }}{{ fork(k - 1) }}{% endif %}{% endmacro %}{{ fork(40) }}",
        "{{ n ** (n * n) }}",
    ],
)
def test_a_template_cannot_be_made_to_run_on(template, tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.02)
    tokenizer = Tokenizer(save_tokenizer(tmp_path, chat_template=template))
    with pytest.raises(TrtkitError, match=r"did not finish|too large"):
        token_ids({"messages": [user("a")], "chat_template_kwargs": {"n": 10**5}}, tokenizer, LIMIT)
