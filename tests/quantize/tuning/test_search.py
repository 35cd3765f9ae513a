import re
import sys
from dataclasses import replace

import pytest

from support.any_models import save_tiny_model as save_any_model
from support.checkpoints import whole_weights
from support.golden import save_golden_model
from support.plain_ops import plain_logits
from support.tiny_models import TOKENS, assert_close, edit_tensors, save_tiny_model, stored_weights
from support.tiny_tokenizers import byte_level, save_tokenizer
from trtkit import LLM, cli
from trtkit.build import build
from trtkit.convert import convert
from trtkit.convert.model import open_model
from trtkit.errors import TrtkitError
from trtkit.export import export_hf
from trtkit.kernels.cpu import precision
from trtkit.kernels.cpu.gemm.formats import float32_mode
from trtkit.model.formats import INT8
from trtkit.model.kv_plan import plan_kv_cache
from trtkit.quantize import calibration, quantize
from trtkit.quantize.tuning import data, methods, search, sweep
from trtkit.report import report
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.files import read_json
from trtkit.storage.source import locate

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(data, "WINDOWS", 12)
    monkeypatch.setattr(data, "HELD_OUT_WINDOWS", 4)
    monkeypatch.setattr(calibration, "WINDOW_LENGTH", 64)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """One hidden unit of layer 3 never fires, and has such large weights in `down` that the others round badly."""
    folder = tmp_path_factory.mktemp("source") / "model"
    save_tiny_model("llama", folder, num_hidden_layers=6, vocab_size=byte_level().get_vocab_size())
    with edit_tensors(folder) as tensors:
        tensors["model.layers.3.mlp.up_proj.weight"][7] = 0
        tensors["model.layers.3.mlp.down_proj.weight"][:, 7] = 8
    return save_tokenizer(folder)


def measured(checkpoints, tmp_path, **options):
    return report(checkpoints, tmp_path / "report", windows=4, window_len=64, **options).candidates


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_tuning_keeps_the_sensitive_part_and_lowers_the_kl(quant, source, tmp_path):
    plain, tuned = (quantize(source, tmp_path / x, quant=quant, tune=x == "tuned") for x in ("plain", "tuned"))
    before, after = measured([plain, tuned], tmp_path)
    assert after.kl_mean < before.kl_mean * (0.3 if quant == "int8" else 0.95) and not after.faults
    assert after.bytes - before.bytes <= 6 * 3 * 128 * 256 * 0.067
    assert Checkpoint(tuned).manifest.recipe.kept == ("layers.3.ffn.down",) or quant == "fp8"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plain", "report", "tuned"]


@pytest.mark.parametrize(("name", "quant"), [("gpt2", "int4"), ("qwen2_moe", "nvfp4"), ("llama", "int4")])
def test_four_bits_gain_at_the_same_size(name, quant, tmp_path):
    model = save_tiny_model(name, tmp_path / "model")
    plain = Checkpoint(quantize(model, tmp_path / "plain", quant=quant, layers="all"))
    bits = plain.manifest.recipe.mean_bits(plain.inventory.values(), plain.manifest.dtype)
    tuned = Checkpoint(quantize(model, tmp_path / "tuned", quant=quant, layers="all", bits=bits))
    assert tuned.manifest.recipe == replace(plain.manifest.recipe, tuned=True, rotated=name != "gpt2")
    before, after = measured([plain.folder, tuned.folder], tmp_path, quick=True)
    assert after.kl_mean < 0.8 * before.kl_mean and not after.faults


def test_spare_bits_go_to_the_sensitive_part_and_the_engine_runs_the_mix(source, tmp_path):
    tuned = Checkpoint(quantize(source, tmp_path / "tuned", quant="int4", bits=4.4))
    recipe = tuned.manifest.recipe
    assert recipe.exceptions == {"layers.3.ffn.down": INT8} and not recipe.kept and not recipe.rotated
    with LLM(tuned.folder, backend="native", device="cpu") as llm:
        assert_close(llm.logits(TOKENS[:8]), plain_logits(tuned.spec, whole_weights(tuned), TOKENS[:8]), 3e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 4}, "at least the 4.13 that int4"),
        ({"bits": 16}, "below 16"),
        ({"bits": float("nan")}, "not nan"),
        ({"bits": 5, "max_kl": 0.1}, "one of the two"),
    ],
)
def test_a_size_that_cannot_be_had_is_refused(options, message, source, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        quantize(source, tmp_path / "out", quant="int4", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["persimmon", "gpt_oss"])
def test_a_model_without_a_family_gains_too(kind, tmp_path):
    save_any_model(kind, model := tmp_path / "model")
    plain, tuned = (quantize(model, tmp_path / x, quant="nvfp4", tune=x == "tuned") for x in ("plain", "tuned"))
    assert open_model(locate(tuned)).tree
    before, after = measured([plain, tuned], tmp_path, quick=True)
    assert after.kl_mean < 0.8 * before.kl_mean and not after.faults


def test_an_interrupted_run_goes_on_to_the_same_result(tmp_path, monkeypatch):
    model, options = save_tiny_model("llama", tmp_path / "model"), {"quant": "int4", "layers": "all", "tune": True}
    rounded, rows = [], sweep.Sweep._rows

    def record(self, fused, drift):
        rounded.append(fused.first.layer)
        if rounded.count(1) == 2 and rounded[0] == 0:
            raise KeyboardInterrupt
        return rows(self, fused, drift)

    whole = quantize(model, tmp_path / "whole", **options)
    monkeypatch.setattr(sweep.Sweep, "_rows", record)
    with pytest.raises(KeyboardInterrupt):
        quantize(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    rounded.clear()
    monkeypatch.delattr(search, "with_own_text")
    monkeypatch.delattr(sweep.Reference, "gradients")
    assert stored_weights(quantize(model, tmp_path / "out", **options)) == stored_weights(whole)
    assert rounded[0] == 1 and sorted(path.name for path in tmp_path.iterdir()) == ["model", "out", "whole"]


def test_dense_layers_among_expert_layers_are_calibrated_tuned_and_blamed(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "GROWTH", 0.2)
    model = save_tiny_model("qwen3_moe", tmp_path / "model", num_hidden_layers=3, mlp_only_layers=[1])
    tuned = Checkpoint(quantize(model, tmp_path / "tuned", quant="fp8-w8a8", kv_cache="int8", tune=True, ep=2, pp=2))
    recipe, matrices = tuned.manifest.recipe, [x for x in tuned.inventory.values() if x.role == "ffn"]
    assert {x.part_name for x in matrices} == {
        "layers.0.experts",
        "layers.1.ffn.gate_up",
        "layers.1.ffn.down",
        "layers.2.experts",
    }
    assert recipe.tuned and recipe.kept and len(set(recipe.kv_cache.scales)) == 3
    quantized = {x.name for x in matrices if x.part_name not in recipe.kept}
    [candidate] = measured(tuned.folder, tmp_path)
    assert tuned.input_scales.keys() == {x.name for x in candidate.weights} == quantized and not candidate.faults
    assert {x.index for x in candidate.layers if x.kl} == {tuned.inventory[name].layer for name in quantized}


def test_a_family_that_transformers_lacks_is_tuned_without_gptq(tmp_path, capsys):
    tuned = quantize(save_golden_model("chatglm", tmp_path / "model"), tmp_path / "out", max_kl=0.01)
    assert "lacks this family" in capsys.readouterr().err and not Checkpoint(tuned).manifest.recipe.tuned


def test_a_tighter_limit_keeps_more_and_holds_on_other_text(source, tmp_path):
    limits = [1.0, 1e-3, 2e-4]
    checkpoints = [quantize(source, tmp_path / str(limit), max_kl=limit) for limit in limits]
    counts = [len(Checkpoint(x).manifest.recipe.kept) for x in checkpoints]
    assert counts[0] == 0 < counts[1] < counts[2] < 12
    assert all(x.kl_mean <= limit for x, limit in zip(measured(checkpoints, tmp_path, quick=True), limits, strict=True))


def test_a_limit_out_of_reach_exits_with_1_and_writes_nothing(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["trtkit", "quantize", str(source), "-o", str(tmp_path / "out"), "--max-kl=1e-9"])
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert ended.value.code == 1 and not list(tmp_path.iterdir())
    assert re.search(r"closest is [\d.e-]+ ± .*all parts but one", capsys.readouterr().err)


def test_a_file_gives_half_the_windows_and_those_held_out_from_all_over_its_rest(source, tmp_path, monkeypatch):
    (tmp_path / "text").write_text(" ".join(map(str, range(2000))))
    seen, real = {}, methods.Sweep.run
    monkeypatch.setattr(methods.Sweep, "run", lambda self, *x: seen.update(used=x[0], held_out=x[1]) or real(self, *x))
    quantize(source, tmp_path / "out", tune=True, text=tmp_path / "text")
    assert (len(seen["used"]), len(seen["held_out"])) == (12, 4)
    own, seen["used"] = seen["used"][1::2], seen["used"][::2]
    assert "The first canals" in Tokenizer(source).decode(own[0])
    whole, tokenizer = (tmp_path / "text").read_text(), Tokenizer(source)
    used, held_out = ([whole.index(tokenizer.decode(window[1:])) for window in seen[x]] for x in ("used", "held_out"))
    assert max(used) + 63 <= min(held_out) < len(whole) / 2 and max(held_out) > 0.9 * len(whole)
    assert {len(window) for window in seen["held_out"]} == {128}

    (tmp_path / "text").write_text("Too few words.")
    with pytest.raises(TrtkitError, match="too short"):
        quantize(source, tmp_path / "out", tune=True, text=tmp_path / "text")


@pytest.mark.parametrize(("name", "quant"), [("llama", "int8"), ("qwen2_moe", "fp8-w8a8"), ("mixtral", "int8")])
def test_every_backend_builds_a_mixed_checkpoint(name, quant, trtllm, tmp_path, monkeypatch):
    from tensorrt_llm.engine import engine_model

    monkeypatch.setattr(search, "GROWTH", 0.6)
    mixed = quantize(save_tiny_model(name, tmp_path / "model"), tmp_path / "mixed", quant=quant, tune=True, pp=2)
    checkpoint = Checkpoint(mixed)
    weights = whole_weights(checkpoint)
    assert {weights[x.name].scales is None for x in checkpoint.inventory.values() if x.role == "ffn"} == {True, False}
    assert stored_weights(convert(mixed, tmp_path / "split", tp=2)) == stored_weights(mixed)

    expected = plain_logits(checkpoint.spec, weights, TOKENS[:8])
    if quant == "fp8-w8a8":  # 16-bit rounding tips near ties between FP8 inputs, by more than this bound
        monkeypatch.setattr(precision, "fastest_mode", lambda parts: float32_mode(parts[0]))
        monkeypatch.setattr(
            precision, "plan_kv_cache", lambda *given, **options: plan_kv_cache(*given[:2], ("float32",), **options)
        )
    with LLM(mixed, backend="native", device="cpu") as llm:
        assert llm.recipe == checkpoint.manifest.recipe
        assert_close(llm.logits(TOKENS[:8]), expected, 3e-3)
    staged = engine_model(build(mixed, tmp_path / "engine", backend="trtllm").folder)
    unrounded = {
        name: replace(weight, format=weight.format.weight_only, input_scale=None) for name, weight in weights.items()
    }  # as in the stand-in
    # TensorRT-LLM holds INT8's scales in 16 bits. Quantizing itself moves these logits by 0.02 or more.
    assert_close(
        staged(TOKENS[:8]), plain_logits(checkpoint.spec, unrounded, TOKENS[:8]), 0.012 if quant == "int8" else 1e-4
    )
    excluded = read_json(export_hf(mixed, tmp_path / "hf") / "hf_quant_config.json")["quantization"]["exclude_modules"]
    for part in checkpoint.manifest.recipe.kept:
        assert any(re.match(rf"model\.layers\.{part.split('.')[1]}\.(mlp|block_sparse_moe)", x) for x in excluded)
