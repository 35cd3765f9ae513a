import json
from functools import partial

import pytest

from support.tiny_chat import save_chat_model
from trtkit import LLM
from trtkit.errors import TrtkitError
from trtkit.measure import text_file
from trtkit.measure.corpus import own_windows
from trtkit.measure.text_file import file_windows
from trtkit.storage import json_values

PARAGRAPHS = [f"Paragraph {number}: the café is open.\nSo is the shop." for number in range(40)]


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(save_chat_model(tmp_path_factory.mktemp("chat")), quant="none", backend="native") as llm:
        yield llm


def test_the_models_own_text_is_repeatable_and_varied(llm):
    sample = partial(own_windows, llm.engine, llm.tokenizer)
    windows = sample(4, 80)
    assert [len(window) for window in windows] == [80] * 4 and len(set(map(tuple, windows))) == 4
    assert windows == sample(4, 80) != sample(4, 80, seed=1)
    assert "The history of" in llm.tokenizer.decode(windows[0])


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("plain.txt", "\n\n".join(PARAGRAPHS).encode()),
        ("windows.txt", "\n\n".join(PARAGRAPHS).replace("\n", "\r\n").encode("utf-8-sig")),
        ("lines.jsonl", "\r\n\r\n".join(json.dumps({"id": 1, "text": x}) for x in PARAGRAPHS).encode("utf-8-sig")),
        ("array.json", json.dumps([{"text": x} for x in PARAGRAPHS], indent=2).encode()),
        ("indented.jsonl", "\n".join(json.dumps({"text": x}, indent=2) for x in PARAGRAPHS).encode()),
    ],
)
def test_a_file_gives_the_same_windows_however_it_was_saved(name, data, llm, tmp_path, monkeypatch):
    for module in (text_file, json_values):
        monkeypatch.setattr(module, "_PIECE_CHARACTERS", 7)
    (tmp_path / name).write_bytes(data)
    tokens = llm.tokenizer.encode("\n\n".join(PARAGRAPHS), add_special_tokens=False)
    assert file_windows(tmp_path / name, llm.tokenizer, 2, 50, special_tokens=False) == [tokens[:50], tokens[50:100]]


def test_a_short_text_is_one_window(llm, tmp_path):
    (tmp_path / "short").write_text("Only a few words.")
    expected = [llm.tokenizer.encode("Only a few words.")]
    assert file_windows(tmp_path / "short", llm.tokenizer, 8, 50, special_tokens=True) == expected


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("empty.txt", b" \n", "no text"),
        ("wide.txt", "some text".encode("utf-16"), "not UTF-8"),
        ("unmarked.txt", "some text".encode("utf-16-le"), "not UTF-8"),
        ("other.jsonl", b'{"text": "a"}\n{"body": "b"}', "line 2"),
        ("cut.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3"),
        ("mixed.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}\n{"text": "b"}', "line 2"),
        ("role.jsonl", b'\n{"messages": [{"content": "a"}]}', "line 2.*role"),
        ("case.jsonl", b'{"messages": [{"role": "Assistant", "content": "a"}]}', 'line 1.*as "assistant"'),
        ("missing.txt", None, "Cannot read"),
    ],
)
def test_a_file_without_usable_text_is_refused(name, data, message, llm, tmp_path):
    if data:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(TrtkitError, match=message):
        file_windows(tmp_path / name, llm.tokenizer, 2, 50, special_tokens=False)
