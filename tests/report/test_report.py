import html
import json
import re
import shlex
import shutil
import subprocess
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from support.damage import edit_rank
from support.golden import save_golden_model
from support.tiny_models import edit_config, edit_tensors, reference_logits, reference_model, save_tiny_model
from support.tiny_tokenizers import byte_level, save_tokenizer
from trtkit.build import build
from trtkit.cli import app
from trtkit.convert import convert
from trtkit.convert.ranks import RankFiles
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.report import report
from trtkit.report.document import ranked, visible
from trtkit.report.figures import by_position
from trtkit.report.findings import Yardstick
from trtkit.report.plain_text import summary
from trtkit.report.scale import BFLOAT16, TEMPERATURES, placing, temperature_name
from trtkit.report.timing import steady
from trtkit.report.verdicts import outcome
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.manifest import read_manifest, write_manifest

pytestmark = pytest.mark.filterwarnings("ignore")

HOSTILE = "<script>x()</script>|[a](b)`{{7*7}}\x1b[31m<img src=x>\n# 你好 "
SMALL = {"windows": 2, "window_len": 48}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source") / "model"
    return save_tokenizer(
        save_tiny_model("llama", folder, vocab_size=byte_level().get_vocab_size(), num_hidden_layers=4)
    )


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(HOSTILE * 9, encoding="utf-8")
    return path


@pytest.fixture
def checkpoint(source, tmp_path):
    return quantize(source, tmp_path / "int8")


@pytest.fixture(scope="module")
def hostile(source, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    named = quantize(source, folder / "<img src=x onerror=y()>'|*")
    options = {"quant": "fp8", "max_kl": 0.5, "quote_text": True, **SMALL}
    return report([named, source], folder / "out", text=text, **options), folder / "out"


def test_the_cost_of_an_8_bit_kv_cache_is_shown_apart(source, text, tmp_path):
    found = report(source, tmp_path / "out", text=text, quant="none", kv_cache="fp8", **SMALL)
    [candidate], [cache] = found.candidates, found.candidates[0].outside_layers
    assert candidate.recipe == "not quantized, fp8 KV cache" and "--kv-cache=fp8" in found.command
    assert cache.share == 1 and cache.kl == pytest.approx(candidate.kl_mean, rel=0.2)
    assert candidate.kl_mean > 100 * found.reference.runtime_kl and not candidate.faults
    assert "KV cache costs" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_the_figures_are_those_of_plain_transformers(source, checkpoint, text, tmp_path):
    found = report(checkpoint, tmp_path / "out", text=text, quick=True, **SMALL)
    tokens = Tokenizer(source).encode(text.read_text(encoding="utf-8"), add_special_tokens=False)
    windows = torch.tensor(tokens[:96]).view(2, 48)
    p, q = (
        torch.tensor(np.concatenate([reference_logits(model, x.tolist())[:-1] for x in windows])).log_softmax(1)
        for model in (reference_model(source), reference_model(source, checkpoint))
    )
    kl, [candidate] = (p.exp() * (p - q)).sum(1), found.candidates
    for measured, logs in ((found.reference, p), (candidate, q)):
        loss = torch.nn.functional.nll_loss(logs, windows[:, 1:].flatten())
        assert measured.perplexity == pytest.approx(loss.exp().item(), rel=1e-3)
    assert candidate.kl_mean == pytest.approx(kl.mean().item(), rel=0.03)
    assert candidate.kl_max == candidate.moved[0].kl == pytest.approx(kl.max().item(), rel=0.05)
    assert candidate.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item(), abs=0.02)
    assert sum(candidate.kl_histogram.counts) == found.text.positions == 94
    assert not candidate.layers and candidate.speed is None
    assert [(x.first, x.last) for x in candidate.kl_by_position] == [(1, 8), (9, 16), (17, 32), (33, 47)]
    assert candidate.kl_by_position[2].kl_mean == pytest.approx(kl.view(2, 47)[:, 16:32].mean().item(), rel=0.03)
    assert found.reference.disk_bytes == (source / "model.safetensors").stat().st_size
    assert candidate.disk_bytes == sum(file.stat().st_size for file in checkpoint.iterdir())

    with torch.no_grad():
        rounded = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)(windows).logits[:, :-1]
    changed = {
        "in bfloat16": rounded.flatten(0, 1).double(),
        "at temperature 1.05": p / 1.05,
        "at temperature 1.2": p / 1.2,
    }
    expected = {
        f"the source {name}": (p.exp() * (p - x.log_softmax(1))).sum(1).mean().item() for name, x in changed.items()
    }
    assert {x.name: x.kl for x in found.reference.yardsticks} == pytest.approx(expected, rel=0.25)


def test_chat_logs_are_scored_on_the_assistants_turns(source, checkpoint, tmp_path):
    chats = [["Hi", "Hello there, how are you?", "Fine", "Good."], ["No answer"], ["A longer question, then", "Yes"]]
    chats = [[{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(chat)] for chat in chats]
    (tmp_path / "app.log").write_text("\n".join(json.dumps({"id": 1, "messages": chat}) for chat in chats))
    found = report(checkpoint, tmp_path / "out", text=tmp_path / "app.log")

    tokenizer, models = (
        AutoTokenizer.from_pretrained(source),
        (reference_model(source), reference_model(source, checkpoint)),
    )
    kl = []
    for chat, turn in ((chats[0], 1), (chats[0], 3), (chats[2], 1)):
        prompt = tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True, tokenize=False)
        start, tokens = (
            tokenizer.encode(prompt + x, add_special_tokens=False) for x in ("", " " + chat[turn]["content"])
        )
        p, q = (torch.tensor(reference_logits(x, tokens))[len(start) - 1 :].log_softmax(1) for x in models)
        kl += (p.exp() * (p - q)).sum(1).tolist()  # the last predicts the end of the turn
    assert (found.text.windows, found.text.positions, found.text.is_chat_log) == (2, len(kl), True)
    assert found.candidates[0].kl_mean == pytest.approx(np.mean(kl), rel=0.03) and found.candidates[0].layers
    assert not any("Hello" in file.read_text(encoding="utf-8") for file in (tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("kl", "label", "words"),
    [
        (0.0005, "As close as bfloat16", "less than the KL of running"),
        (0.003, "Small change", "less than raising the temperature from 1 to 1.05, and is 3 times"),
        (0.009, "Moderate change", "from 1 to 1.05, but less than raising it to 1.2"),
        (0.3, "Large change", "more than raising the temperature from 1 to 1.2, and is 300 times"),
    ],
)
def test_a_kl_is_placed_among_the_yardsticks(kl, label, words):
    names = [BFLOAT16, *map(temperature_name, TEMPERATURES)]
    placed = placing(kl, list(map(Yardstick, names, [0.001, 0.006, 0.08])))
    assert placed.label == label and words in placed.sentence


def test_a_noisy_speed_is_left_out():
    assert steady([[100, 110, 95], [50, 51, 52]]) == [100, 51]
    assert steady([[100, 110, 60], [50, 51, 52]]) == [None, None]


def test_a_few_last_positions_make_no_span_of_their_own():
    positions = np.rec.fromarrays([np.arange(33), np.arange(33.0)], names="position,kl")
    assert [(x.first, x.last, x.kl_mean) for x in by_position(positions)][1:] == [(9, 16, 11.5), (17, 33, 24)]


def test_by_default_int8_and_fp8_are_measured_on_the_models_own_text(source, tmp_path):
    found = report(source, tmp_path / "out", **SMALL)
    int8, fp8 = found.candidates
    assert json.loads((tmp_path / "out/report.json").read_text()) == asdict(found)
    assert (int8.name, fp8.name) == ("int8", "fp8") and 0 < int8.kl_mean < fp8.kl_mean
    assert found.reference.runtime_kl < 1e-5 and "no published one" in summary(found)
    for candidate in found.candidates:
        assert not candidate.faults and len(candidate.weights) == 12 and not candidate.outside_layers
        assert candidate.bytes < found.reference.bytes and candidate.speed is not None
        # Independent errors add up.
        assert sum(layer.kl for layer in candidate.layers) == pytest.approx(candidate.kl_mean, rel=0.3)
    assert all(x.reference[:1] != x.candidate[:1] for x in fp8.replies if x.candidate)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_model_against_itself(source, tmp_path):
    split = convert(source, tmp_path / "split", tp=2)
    found = report([source, split], tmp_path / "out", reference=source, max_kl=1e-4, **SMALL)
    assert found.passed and len(found.candidates) == 2
    for candidate in found.candidates:
        assert candidate.kl_mean <= 1e-4 and not candidate.weights and not candidate.faults
        assert not any(reply.candidate for reply in candidate.replies)


def swap_gate_and_up(tensors):
    for kind in ("weight", "weights_scaling_factor"):
        gate, up = (tensors[f"layers.2.mlp.{name}.{kind}"] for name in ("fc", "gate"))
        gate[:], up[:] = up.copy(), gate.copy()


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (swap_gate_and_up, "layers.2.ffn.gate holds the values of layers.2.ffn.up"),
        (lambda x: x["layers.2.mlp.proj.weight"][:9].fill(0), "layers.2.ffn.down is further off .* 9 of 128 rows"),
        (lambda x: x["layers.2.mlp.fc.weights_scaling_factor"].__imul__(2), "layers.2.ffn.gate is further off"),
        (lambda x: x["layers.2.input_layernorm.weight"].fill(0), "layers.2.attention_norm is further off"),
        (lambda x: x["layers.2.mlp.proj.weights_scaling_factor"].fill(np.nan), "layers.2.ffn.down is further off"),
    ],
)
def test_a_damaged_layer_fails_the_limit_and_ranks_first(damage, fault, checkpoint, tmp_path):
    with edit_rank(checkpoint) as tensors:
        damage(tensors)
    arguments = ["report", str(checkpoint), "-o", str(tmp_path / "out"), "--max-kl=0.005", "--window-len=48"]
    result = CliRunner().invoke(app, [*arguments, "--windows=1"])
    stored = json.loads((tmp_path / "out/report.json").read_text(), parse_constant=pytest.fail)
    [candidate] = stored["candidates"]
    assert result.exit_code == 1 and not stored["passed"] and candidate["layers"][0]["index"] == 2
    assert re.search(f"int8: Fault.*{fault}", result.stdout)
    assert all(x["name"].startswith("layers.2.") for x in candidate["weights"] if x["faulty_rows"])


def test_a_fault_in_trtkits_own_conversion_is_found_and_located(source, tmp_path, monkeypatch):
    """It spoils the unquantized engine too, so no weight differs from that."""
    store, swapped = RankFiles.store, {"layers.1.ffn.gate": "layers.1.ffn.up", "layers.1.ffn.up": "layers.1.ffn.gate"}
    monkeypatch.setattr(RankFiles, "store", lambda self, name, *rest: store(self, swapped.get(name, name), *rest))
    found = report(quantize(source, tmp_path / "int8"), tmp_path / "out", max_kl=0.005, **SMALL)
    assert not found.passed and re.search("Fault.*even unquantized.*from layer 1 on", summary(found))
    assert outcome(found) == "Not passed: int8. The limit is a mean KL of 0.005."
    assert outcome(replace(found, max_kl=99)).startswith("Within the limits, but a fault was found in int8.")


def test_a_merged_adapter_is_part_of_the_source(source, tmp_path):
    import peft

    config = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False)
    peft.get_peft_model(reference_model(source), config).save_pretrained(tmp_path / "adapter")
    merged = quantize(source, tmp_path / "merged", lora=tmp_path / "adapter")
    found = report(merged, tmp_path / "out", max_kl=0.005, **SMALL)
    assert found.passed and found.reference.lora and not found.candidates[0].faults

    settings = tmp_path / "adapter/adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"lora_alpha": 99}))
    with pytest.raises(TrtkitError, match=r"has changed since.*adapter are not the same"):
        report(merged, tmp_path / "out", **SMALL)


def swap_two_rows(folder):
    with edit_tensors(folder) as tensors:
        weight = tensors["model.layers.2.mlp.up_proj.weight"]
        weight[[0, 1]] = weight[[1, 0]]


@pytest.mark.parametrize(
    ("change", "cause"), [(swap_two_rows, "the weights of"), (lambda x: edit_config(x, rms_norm_eps=0.1), "norm_eps")]
)
def test_a_source_that_has_changed_is_named_as_the_cause(change, cause, source, tmp_path):
    model = shutil.copytree(source, tmp_path / "model")
    engine = build(convert(model, tmp_path / "checkpoint"), tmp_path / "engine", backend="native").folder
    change(model)
    for made in (tmp_path / "checkpoint", engine):
        with pytest.raises(TrtkitError, match=f"The source of {made} has changed.*{cause}"):
            report(made, tmp_path / "out", quick=True, **SMALL)
    assert report(engine, tmp_path / "out", reference=model, quick=True, **SMALL).candidates[0].kl_mean > 1e-5

    shutil.copytree(source, model, dirs_exist_ok=True, copy_function=shutil.copy)
    edit_config(model, use_cache=False)
    assert report(engine, tmp_path / "out", max_kl=1e-5, quick=True, **SMALL).passed


def test_without_the_sources_checksums_a_change_is_still_suspected(source, tmp_path):
    checkpoint = convert(model := shutil.copytree(source, tmp_path / "model"), tmp_path / "checkpoint")
    write_manifest(checkpoint, replace(read_manifest(checkpoint), source_checksums={}))
    swap_two_rows(model)
    assert "the source has probably changed" in summary(report(checkpoint, tmp_path / "out", **SMALL))


@pytest.mark.parametrize("quotes", [False, True])
def test_a_users_text_is_quoted_only_on_request(quotes, source, tmp_path):
    (tmp_path / "logs.txt").write_text("ZQ" * 200)
    words = ["report", source, "-o", tmp_path / "out", "--text", tmp_path / "logs.txt", "--quant=none", "--json"]
    words += ["--windows=2", "--window-len=48", *["--quote-text"] * quotes]
    printed = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)

    outputs = [printed.output, *(file.read_text(encoding="utf-8") for file in tmp_path.glob("out/report.*"))]
    assert ["ZQ" in output for output in outputs] == [quotes] * 4
    found = json.loads(printed.stdout)
    for moved in found["candidates"][0]["moved"]:
        tokens = [moved["context"], moved["next_token"], moved["reference"]["token"], moved["candidate"]["token"]]
        assert tokens.count(None) == (0 if quotes else 4)
    assert ("--quote-text" in found["command"]) == quotes


def test_a_window_may_be_longer_than_an_engines_default_length(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64, "max_position_embeddings": 32768}
    model = save_tokenizer(
        save_tiny_model("llama", tmp_path / "model", vocab_size=byte_level().get_vocab_size(), **sizes)
    )
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(5000))))
    options = {"text": tmp_path / "text.txt", "quant": "none", "windows": 1, "max_kl": 1e-4}
    found = report(model, tmp_path / "out", window_len=16384, **options)
    assert found.passed and found.text.positions == 16383 and not found.candidates[0].faults
    with pytest.raises(TrtkitError, match="takes 32,768"):
        report(model, tmp_path / "out", window_len=32769, **options)


def test_a_changed_setting_is_a_fault(source, checkpoint, tmp_path):
    edit_config(shutil.copytree(source, tmp_path / "other"), rms_norm_eps=0.1)
    found = report(checkpoint, tmp_path / "out", reference=tmp_path / "other", quick=True, **SMALL)
    assert found.candidates[0].faults == ["norm_eps is 1e-06 instead of 0.1"]


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("gpt2", torch.float32, {"layers": "all", "dtype": "bfloat16"}),
        ("deepseek_v3", torch.bfloat16, {"quant": "fp8", "layers": "all", "tp": 2}),
        ("gemma2", torch.bfloat16, {"dtype": "float16"}),
        ("llama", torch.bfloat16, {"quant": "int4", "layers": "all"}),
        ("qwen3_moe", torch.bfloat16, {"quant": "nvfp4"}),
    ],
)
def test_rounding_is_no_fault_in_any_format(name, dtype, options, tmp_path):
    quantized = quantize(save_tiny_model(name, tmp_path / "model", dtype), tmp_path / "quantized", **options)
    [candidate] = report(quantized, tmp_path / "out", windows=1, window_len=32).candidates
    assert not candidate.faults and all(layer.kl > 0 for layer in candidate.layers)
    assert ("head" in [x.name for x in candidate.outside_layers]) == ("layers" in options)


def test_a_format_that_the_kernels_lack_is_measured_alike_a_layer_at_a_time(source, text, tmp_path, monkeypatch):
    checkpoint = quantize(source, tmp_path / "int4", quant="int4", layers="all")
    [native] = report(checkpoint, tmp_path / "out", text=text, **SMALL).candidates
    monkeypatch.setattr("trtkit.report.candidates.runs_natively", lambda *_: False)
    [by_layer] = report(checkpoint, tmp_path / "out", text=text, **SMALL).candidates
    assert (native.backend, by_layer.backend, by_layer.bytes) == ("native", "transformers", native.bytes)
    assert by_layer.kl_mean == pytest.approx(native.kl_mean, rel=0.02) and not by_layer.faults
    assert {x.name: x.kl for x in ranked(by_layer)} == pytest.approx({x.name: x.kl for x in ranked(native)}, rel=0.05)
    assert {x.name: x.format for x in by_layer.weights}["head"] == "int8"


def test_rotated_weights_are_not_held_against_the_sources(checkpoint, text, tmp_path):
    with edit_rank(checkpoint) as tensors:
        swap_gate_and_up(tensors)
    manifest = read_manifest(checkpoint)
    write_manifest(checkpoint, replace(manifest, recipe=replace(manifest.recipe, tuned=True, rotated=True)))
    found = report(checkpoint, tmp_path / "out", text=text, **SMALL)
    assert not found.candidates[0].layers and re.search("int8: Large change.*Tuning rotated", summary(found), re.DOTALL)


def test_a_family_that_transformers_lacks_is_held_against_its_own_run(tmp_path):
    found = report(save_golden_model("chatglm", tmp_path / "model"), tmp_path / "out", quant="int8", **SMALL)
    assert found.reference.run_by == "trtkit" and "trtkit's own 16-bit run" in summary(found)
    assert found.candidates[0].kl_mean < 1e-3


def test_a_moved_source_is_asked_for_and_the_command_repeats_the_report(source, tmp_path):
    quantized = quantize(shutil.copytree(source, tmp_path / "here"), tmp_path / "quantized")
    engine = build(quantized, tmp_path / "my engine", backend="native", max_seq_len=40).folder
    moved = (tmp_path / "here").rename(tmp_path / "there")
    with pytest.raises(TrtkitError, match="--reference"):
        report(engine, tmp_path / "out")
    first = report(engine, tmp_path / "out", reference=moved, windows=1)
    again = CliRunner().invoke(app, [*shlex.split(first.command)[1:], "--json"])
    assert again.exit_code == 0 and first.text.window_len == 40
    assert all(json.loads(again.stdout)[key] == asdict(first)[key] for key in ("text", "candidates", "command"))


def test_a_tensorrt_llm_engine_is_measured_without_blame(checkpoint, trtllm, tmp_path):
    engine = build(checkpoint, tmp_path / "engine", backend="trtllm", logits=True, max_seq_len=64).folder
    found = report(engine, tmp_path / "out", windows=1, window_len=16)
    [candidate] = found.candidates
    assert candidate.backend == "trtllm" and 0 < candidate.kl_mean < 0.005 and not candidate.layers
    assert "report on its checkpoint" in summary(found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_kl": float("nan")}, "above 0"),
        ({"max_kl": 0}, "above 0"),
        ({"window_len": 1}, "2 tokens"),
        ({"window_len": 513}, "takes 512"),
        ({"quant": "fp8"}, "keep the format"),
        ({"text": "missing.txt"}, "Cannot read"),
        ({"limit": 5}, "are for tasks"),
        ({"tasks": "a,,b"}, "empty name"),
        ({"tasks": "a", "max_task_loss": 2}, "a fraction"),
    ],
)
def test_bad_options_are_refused(options, message, checkpoint, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        report(checkpoint, tmp_path / "out", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["int8"]


def test_a_wrong_reference_is_refused(source, checkpoint, tmp_path):
    other = save_tiny_model("mixtral", tmp_path / "other")
    for models, reference, message in [
        (checkpoint, other, "was not made from"),
        (source, checkpoint, "is quantized"),
        ([checkpoint, other], None, "different sources"),
    ]:
        with pytest.raises(TrtkitError, match=message):
            report(models, tmp_path / "out", reference=reference)


def test_neither_a_candidate_nor_an_edited_report_is_replaced(checkpoint, hostile, tmp_path):
    edited = shutil.copytree(hostile[1], tmp_path / "edited")
    (edited / "report.md").write_text("My notes")
    for output, message in [(checkpoint, "holds the model being read"), (edited, "report.md")]:
        with pytest.raises(TrtkitError, match=message):
            report(checkpoint, output)
    with pytest.raises(TrtkitError, match="is a report"):
        report(edited, tmp_path / "out")


def test_text_stays_text_in_markdown_and_the_terminal(hostile):
    from markdown_it import MarkdownIt

    found, folder = hostile
    rendered = MarkdownIt("js-default", {"html": True}).render((folder / "report.md").read_text(encoding="utf-8"))
    assert not re.search("<(script|img|a|em)[ >]", rendered) and "\x1b" not in rendered + summary(found)
    assert all(visible(x.context).strip() in html.unescape(rendered) for x in found.candidates[0].moved)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_finds_the_plots_and_only_text_from_the_user(hostile, tmp_path):
    found, folder = hostile
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", f"--user-data-dir={tmp_path}"]
    command = ["chromium", *flags, "--dump-dom", (folder / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    assert page.count("<svg") == 4 and page.count("<path") == 8 and page.count("<circle") == 3
    assert not re.search("<(script|img|link|iframe)", page) and "http:" not in page
    assert found.candidates[0].name in html.unescape(page)
