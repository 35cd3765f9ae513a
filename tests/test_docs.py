"""Runs the commands and Python examples of each page in order, with a tiny model in the place of each hub id.

A block after `<!-- not run: REASON -->` has only its trtkit commands checked against the real options.
"""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from support.servers import openai_server
from support.tiny_models import save_tiny_model
from support.tiny_tokenizers import byte_level, save_tokenizer
from trtkit.cli import app

pytestmark = pytest.mark.filterwarnings("ignore")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^>]+ -->\n)?```(sh|python)\n(.*?)```", re.DOTALL)
HUB_ID = re.compile(r"\b(HuggingFaceTB|openai-community|meta-llama|Qwen)/[\w.-]+")
COMMAND = re.compile(r"(?:^|[ /])trtkit ([a-z-]+(?: .*)?)$")
CLI = typer.main.get_command(app)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"vocab_size": byte_level().get_vocab_size(), "max_position_embeddings": 2048}
    sizes |= {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 384}
    return save_tokenizer(save_tiny_model("llama", tmp_path_factory.mktemp("docs") / "model", **sizes))


def read(page):
    return page.read_text(encoding="utf-8")


def lines_of(code):
    return code.replace("\\\n", " ").splitlines()


def parse(words):
    command, name = CLI, "trtkit"
    while hasattr(command, "commands"):
        name, *words = words
        command = command.commands[name]
    command.make_context(name, words)


def commands(group=CLI, path=()):
    for name, command in group.commands.items():
        yield from commands(command, (*path, name)) if hasattr(command, "commands") else [((*path, name), command)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("trtkit.quantize.calibration.WINDOWS", 4)
    monkeypatch.setattr("trtkit.quantize.tuning.data.WINDOWS", 4)
    monkeypatch.setattr("trtkit.quantize.tuning.data.HELD_OUT_WINDOWS", 2)
    Path("mine.txt").write_text(read(page), encoding="utf-8")
    address = "http://127.0.0.1:8000"
    assert read(page).count("```sh") + read(page).count("```python") == len(BLOCK.findall(read(page)))
    with ExitStack() as servers:
        for skipped, language, code in BLOCK.findall(read(page)):
            code = HUB_ID.sub(str(model), code).replace("http://127.0.0.1:8000", address)
            if language == "python":
                if not skipped:
                    exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
                continue
            for line in lines_of(code):
                found = COMMAND.search(line.partition(" # ")[0])
                words = shlex.split(found[1].removesuffix("&")) if found else []
                if words:
                    parse(words)
                if skipped or not line.strip():
                    continue
                if words[:1] == ["serve"]:
                    address = f"http://127.0.0.1:{servers.enter_context(openai_server(*words[1:])).ports['http']}"
                elif words:
                    result = CliRunner().invoke(app, words, catch_exceptions=False)
                    assert result.exit_code == 0 and result.stdout, (line, result.output)
                else:
                    pytest.fail(f"Only trtkit's own commands can be run: {line}")


def test_the_reference_names_every_command_and_option():
    reference = read(ROOT / "docs/reference.md")
    for path, command in commands():
        [row] = [line for line in reference.splitlines() if line.startswith(f"| `trtkit {' '.join(path)}")]
        options = {option.opts[0] for option in command.params if option.opts[0].startswith("--")}
        assert not [x for x in options - {"--output"} if not re.search(f"{x}(?![\\w-])", reference)], row


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (file, anchor)
