"""--config, and shell completion."""

import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from support.tiny_chat import save_chat_model
from trtkit.cli import app
from trtkit.errors import TrtkitError

OPTIONS = "# For CI\nquant: none\nmax_tokens: 3\ntemperature: 0\nstop: [no, 1.10]\njson: true\nprompt-lookup: false\n"


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_a_file_gives_what_typing_does_and_typed_options_win(tmp_path):
    model, file = save_chat_model(tmp_path / "model"), tmp_path / "run.yaml"
    typed = ["--quant=none", "--temperature=0", "--stop=no", "--stop=1.10", "--json", "--no-prompt-lookup"]
    expected = [json.loads(run("run", model, "Hi", *typed, f"--max-tokens={count}").stdout) for count in (3, 5)]
    assert expected[0] != expected[1]
    for data in OPTIONS.encode(), OPTIONS.replace("\n", "\r\n").encode("utf-8-sig"):
        file.write_bytes(data)
        assert json.loads(run("run", model, "Hi", "--config", file).stdout) == expected[0]
    assert json.loads(run("run", model, "Hi", "--max-tokens=5", "--config", file).stdout) == expected[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("qaunt: int4", "no option 'qaunt'. Did you mean quant"),
        ("config: other.yaml", "no option 'config'"),
        ("max-kl: 1\nmax_kl: 2", "max-kl is given twice"),
        ("layers: [ffn, all]", "takes one value"),
        ("quick: maybe", "true or false"),
        ("quick: true\ntext:", "line 2: text needs a value"),
        ("text: {a: b}", "needs a value"),
        ("quant = 'int4'", "an option on each line"),
        ("quant: [int4", "not valid YAML"),
        ("\n", "holds no option"),
    ],
)
def test_what_is_not_understood_is_refused(text, message, tmp_path):
    (tmp_path / "options.yaml").write_text(text)
    with pytest.raises(TrtkitError, match=message):
        run("report", "model", "--config", tmp_path / "options.yaml")


@pytest.mark.parametrize(
    ("typed", "offered"), [("report --max-", "--max-kl --max-task-loss"), ("quantize --quant in", "int8 int4")]
)
def test_a_shell_completes_options(typed, offered):
    last = str(len(typed.split()))
    variables = {"_TRTKIT_COMPLETE": "complete_bash", "COMP_WORDS": f"trtkit {typed}", "COMP_CWORD": last}
    printed = subprocess.run(
        [sys.executable, "-m", "trtkit"], env=os.environ | variables, capture_output=True, text=True
    )
    assert printed.stdout.split() == offered.split()
