import json
from pathlib import Path

import pytest

from trtkit.cli.prompt_file import read_entries
from trtkit.errors import TrtkitError
from trtkit.runtime.params import SamplingParams

PARAMS = SamplingParams(max_tokens=9)
REQUESTS = [{"prompt": "Café\u2028line"}, {"messages": [{"role": "user", "content": "Hi"}]}, {"prompt_token_ids": [1]}]
LINES = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in REQUESTS)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_entries(tmp_path / name, PARAMS)


@pytest.mark.parametrize("content", ["Café\n{x} 2\n", "\ufeffCafé \r\n\r\n{x} 2", "\nCafé\r{x} 2\r"])
def test_plain_text(tmp_path, content):
    assert [entry.prompt for entry in read(tmp_path, "in.txt", content)] == [{"prompt": "Café"}, {"prompt": "{x} 2"}]


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt"])
@pytest.mark.parametrize(
    "content", [LINES, "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"), json.dumps(REQUESTS, indent=2)]
)
def test_json(tmp_path, name, content):
    assert [entry.prompt for entry in read(tmp_path, name, content)] == REQUESTS


def test_a_line_may_set_its_own_sampling(tmp_path):
    [entry] = read(tmp_path, "in.jsonl", '{"id": 7, "prompt": "a", "stop": ".", "max_tokens": null, "top_k": 2.0}')
    assert entry.params == SamplingParams(max_tokens=9, stop=".", top_k=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '{"prompt": "cut', "line 4"),
        (LINES + '{"text": "a"}', "line 4.*exactly one"),
        (LINES + '{"prompt": "a", "top_p": 2}', "line 4.*top_p"),
        ('"a"', "line 1.*is an object"),
        ("[]", "no prompt"),
        (" \n", "no prompt"),
        (LINES.encode("utf-16"), "UTF-8"),
        ("{}".encode("utf-16-le"), "UTF-8"),
        ('{"prompt": "é"}'.encode("cp1252"), "UTF-8"),
    ],
)
def test_refusals(tmp_path, content, message):
    with pytest.raises(TrtkitError, match=message):
        read(tmp_path, "in.jsonl", content)


def test_a_file_without_an_end_is_refused(monkeypatch):
    monkeypatch.setattr("trtkit.cli.prompt_file.MAX_BYTES", 2**20)
    with pytest.raises(TrtkitError, match="larger than 1 MiB"):
        read_entries(Path("/dev/zero"), SamplingParams())
