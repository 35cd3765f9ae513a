import re
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.checkpoints import whole_weights
from support.golden import save_golden_model
from support.plain_ops import plain_logits
from support.tiny_models import TOKENS, assert_close, edit_tensors, save_tiny_model, stored_weights
from support.tiny_tokenizers import byte_level, save_tokenizer
from trtkit import LLM, cli
from trtkit.build import build
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.export import export_hf
from trtkit.model.formats import FP8, INT8
from trtkit.quantize import calibration, gptq, quantize, search
from trtkit.quantize import data as texts
from trtkit.quantize import sensitivity as parts
from trtkit.quantize.modelopt import modelopt_format
from trtkit.quantize.sensitivity import FfnPart, fewest, within_budget
from trtkit.report import report
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.files import read_json

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def little_text(monkeypatch):
    monkeypatch.setattr(calibration, "WINDOWS", 12)
    monkeypatch.setattr(calibration, "WINDOW_LENGTH", 64)
    monkeypatch.setattr(texts, "HELD_OUT_WINDOWS", 4)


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


@pytest.mark.parametrize("weight_format", [INT8, FP8], ids=str)
def test_gptq_gives_the_codes_of_modelopts_own(weight_format):
    theirs = pytest.importorskip("modelopt.torch.quantization.utils.calib_utils")
    if not hasattr(theirs, "gptq_blockwise_update"):
        pytest.skip("this ModelOpt lacks GPTQ")
    generator, rounding = torch.Generator().manual_seed(0), modelopt_format(weight_format).rounding
    rows, mix, weight = (torch.randn(n, 77, generator=generator) for n in (300, 77, 40))
    weight[:, 5] = 0
    hessian, expected_hessian, tokens = gptq.Hessian(77), torch.zeros(77, 77), 0
    for inputs in (rows @ mix).split(128):
        hessian.add(inputs)
        expected_hessian, tokens = theirs.update_hessian(inputs, expected_hessian, tokens)
    torch.testing.assert_close(hessian.values, expected_hessian)

    # In float64, so that the order of the sums tips no value to the next code.
    expected, found = 30 * weight.double(), 30 * weight.double()
    factor = theirs.compute_hessian_inverse(hessian.values.double(), weight, 0.01)
    theirs.gptq_blockwise_update(expected, factor, 128, lambda x: rounding(x).double())
    gptq._round(found, gptq._inverse_factor(hessian.values.double(), ~weight.any(0), 0.01), rounding)
    assert torch.equal(found, expected) and not torch.equal(found, rounding(30 * weight).double())


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_tuning_keeps_the_sensitive_part_and_lowers_the_kl(quant, source, tmp_path):
    plain, tuned = (quantize(source, tmp_path / x, quant=quant, tune=x == "tuned") for x in ("plain", "tuned"))
    before, after = measured([plain, tuned], tmp_path)
    assert after.kl_mean < before.kl_mean * (0.3 if quant == "int8" else 0.95) and not after.faults
    assert after.bytes - before.bytes <= 6 * 3 * 128 * 256 * 0.067
    assert Checkpoint(tuned).manifest.recipe.kept == ("layers.3.ffn.down",) or quant == "fp8"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["plain", "report", "tuned"]


@pytest.mark.parametrize("name", ["gpt2", "qwen2_moe"])
def test_gptq_changes_only_codes_and_helps_by_itself(name, tmp_path):
    model = save_tiny_model(name, tmp_path / "model")
    plain, tuned = (quantize(model, tmp_path / x, layers="all", tune=x == "tuned") for x in ("plain", "tuned"))
    before, after, kept = stored_weights(plain), stored_weights(tuned), Checkpoint(tuned).manifest.recipe
    for weight in filter(kept.covers, Checkpoint(tuned).inventory.values()):
        (codes, scales), (new_codes, new_scales) = before[weight.name], after[weight.name]
        assert scales == new_scales and (codes != new_codes) == (weight.name != "head")
    before, after = measured([plain, tuned], tmp_path)
    assert after.kl_median < before.kl_median and not after.faults


def test_dense_layers_among_expert_layers_are_calibrated_tuned_and_blamed(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "GROWTH", 0.2)
    model = save_tiny_model("qwen3_moe", tmp_path / "model", num_hidden_layers=3, mlp_only_layers=[1])
    tuned = Checkpoint(quantize(model, tmp_path / "tuned", quant="fp8-w8a8", kv_cache="int8", tune=True, ep=2, pp=2))
    recipe, matrices = tuned.manifest.recipe, [x for x in tuned.inventory.values() if x.role == "ffn"]
    assert {x.part for x in matrices} == {
        "layers.0.experts",
        "layers.1.ffn.gate_up",
        "layers.1.ffn.down",
        "layers.2.experts",
    }
    assert recipe.tuned and recipe.kept and len(set(recipe.kv_cache.scales)) == 3
    quantized = {x.name for x in matrices if x.part not in recipe.kept}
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
    assert re.search(r"closest is [\d.e-]+ ± .*11 of 12 parts", capsys.readouterr().err)


def test_what_is_held_out_is_longer_and_from_all_over_the_rest_of_the_text(source, tmp_path, monkeypatch):
    (tmp_path / "text").write_text(" ".join(map(str, range(2000))))
    seen, trial, ranked_parts = {}, search._Trial, search.ranked_parts
    monkeypatch.setattr(search, "_Trial", lambda *args: seen.update(held_out=args[2]) or trial(*args))
    monkeypatch.setattr(search, "ranked_parts", lambda *args: seen.update(used=args[2]) or ranked_parts(*args))
    quantize(source, tmp_path / "out", tune=True, text=tmp_path / "text")
    assert (len(seen["used"]), len(seen["held_out"])) == (12, 4)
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

    monkeypatch.setattr(parts, "GROWTH", 0.6)
    mixed = quantize(save_tiny_model(name, tmp_path / "model"), tmp_path / "mixed", quant=quant, tune=True, pp=2)
    checkpoint = Checkpoint(mixed)
    weights = whole_weights(checkpoint)
    assert {weights[x.name].scales is None for x in checkpoint.inventory.values() if x.role == "ffn"} == {True, False}
    assert stored_weights(convert(mixed, tmp_path / "split", tp=2)) == stored_weights(mixed)

    expected = plain_logits(checkpoint.spec, weights, TOKENS[:8])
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


RANKINGS = st.lists(st.integers(1, 3), max_size=40).map(lambda x: [FfnPart(str(i), (), n, n) for i, n in enumerate(x)])


@given(RANKINGS)
def test_the_budget_holds(ranking):
    assert sum(x.extra_bytes for x in within_budget(ranking)) <= 0.067 * sum(x.bytes for x in ranking)


@given(RANKINGS, st.integers(0, 40))
def test_the_search_finds_the_shortest_prefix_that_suffices(ranking, count):
    assert fewest(ranking, lambda kept: set(kept) >= set(ranking[:count])) == ranking[:count]
