"""Reports that run a layer at a time. tests/test_any_model.py holds their KL against transformers for many types."""

import re
import shutil

import pytest
import torch

from support.any_model_checks import logits_of
from support.any_models import from_pretrained, save_tiny_model
from support.model_sweep import TEXT
from support.plain_ops import nearest_fp8, nearest_nvfp4
from support.rounded_twins import rounded_tensors, save_twin, stored_tensors
from support.tiny_models import edit_config, edit_tensors
from trtkit.build import build
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.report import report
from trtkit.report.plain_text import summary
from trtkit.report.plots import plots
from trtkit.runtime.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")

LAYER = "model.layers.2"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its layers are attention and convolutions in turn."""
    return save_tiny_model("lfm2", tmp_path_factory.mktemp("source") / "model")


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    (text := tmp_path_factory.mktemp("text") / "text.txt").write_text(TEXT)
    return {"text": text, "windows": 2, "window_len": 40}


def mean_kl(source, network):
    windows = torch.tensor(Tokenizer(source).encode(TEXT, add_special_tokens=False)[:80]).view(2, 40)
    p, q = (torch.tensor(logits_of(x, windows))[:, :-1].log_softmax(-1) for x in (from_pretrained(source), network))
    return float((p.exp() * (p - q)).sum(-1).mean())


def test_16_8_and_4_bits_are_on_one_plot_and_the_model_writes_the_text(source, tmp_path, monkeypatch):
    # Both sides must use one GEMM library: another order of sums gives a KL in float32 a noise of about 1e-7.
    monkeypatch.setattr("trtkit.measure.onednn._is_exact", lambda: False)
    found = report(source, tmp_path / "out", quant=["none", "int8", "int4"], windows=2, window_len=24)
    floats, int8, int4 = found.candidates
    assert floats.kl_mean < 1e-9 and 1e-6 < int8.kl_mean < int4.kl_mean / 30
    assert not any(x.faults for x in found.candidates)
    assert [round(x.bits, 1) for x in found.candidates] == [16, 8.2, 4.1]
    assert found.reference.bytes == floats.bytes > int8.bytes > int4.bytes
    plot = plots(found)[-1]
    heights = [plot.y(mark.points[0][1]) for mark in plot.marks[1:]]
    assert heights[0] - 20 > heights[1] > heights[2] + 20
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_layers_blame_is_the_kl_of_a_model_with_only_that_layer_rounded(source, small, tmp_path):
    checkpoint = quantize(source, tmp_path / "int4", quant="int4", layers="all")
    [candidate] = report(checkpoint, tmp_path / "out", **small).candidates
    rounded = rounded_tensors(source, checkpoint)
    assert {x.name for x in candidate.weights} == rounded.keys() and len(candidate.layers) == 4
    for layer in candidate.layers:
        own = {name: x for name, x in rounded.items() if name.startswith(f"model.layers.{layer.index}.")}
        twin = from_pretrained(save_twin(source, own, tmp_path / layer.name))
        assert layer.kl == pytest.approx(mean_kl(source, twin), rel=0.05)


def swap_gate_and_up(tensors):
    for kind in ("weight", "weight_scale"):
        gate, up = (f"{LAYER}.feed_forward.{name}.{kind}" for name in ("w1", "w3"))
        tensors[gate], tensors[up] = tensors[up], tensors[gate]


@pytest.mark.parametrize(
    ("quant", "damage", "fault"),
    [
        ("int4", swap_gate_and_up, r"w1\.weight holds the values of \S+w3\.weight"),
        ("nvfp4", lambda x: x[f"{LAYER}.feed_forward.w2.weight"][:60].zero_(), r"w2\.weight is .* 60 of 128 rows"),
        ("int8", lambda x: x[f"{LAYER}.feed_forward.w2.weight_scale"].fill_(torch.nan), r"w2\.weight is further off"),
        ("int8", lambda x: x[f"{LAYER}.conv.conv.weight"].neg_(), r"conv\.conv\.weight is further off"),
    ],
)
def test_damage_in_the_files_is_found_and_ranks_first(quant, damage, fault, source, small, tmp_path):
    with edit_tensors(checkpoint := quantize(source, tmp_path / quant, quant=quant)) as tensors:
        damage(tensors)
    found = report(checkpoint, tmp_path / "out", **small)
    [candidate] = found.candidates
    assert candidate.layers[0].index == 2 and re.search(f"Fault.*{fault}.*has changed since", summary(found))
    assert all(x.name.startswith(LAYER) for x in candidate.weights if x.faulty_rows)


@pytest.mark.parametrize(
    ("quant", "nearest"), [("fp8-w8a8", lambda x, s: nearest_fp8(x / s) * s), ("nvfp4-w4a4", nearest_nvfp4)]
)
def test_the_rounding_of_activations_counts(quant, nearest, source, small, tmp_path):
    checkpoint = quantize(source, tmp_path / quant, quant=quant, text=small["text"])
    twin = from_pretrained(save_twin(source, rounded_tensors(source, checkpoint), tmp_path / "twin"))
    weights_alone = mean_kl(source, twin)
    for name, scale in stored_tensors(checkpoint).items():
        if name.endswith(".input_scale"):
            twin.get_submodule(name.removesuffix(".input_scale")).register_forward_pre_hook(
                lambda _, args, scale=scale: torch.tensor(nearest(args[0].numpy(), scale.item())).float()
            )
    [candidate] = report(checkpoint, tmp_path / "out", **small).candidates
    assert candidate.kl_mean == pytest.approx(mean_kl(source, twin), rel=0.1)
    assert min(candidate.kl_mean, sum(x.kl for x in candidate.layers)) > 1.4 * weights_alone


def test_an_fp8_kv_cache_is_blamed_apart(source, small, tmp_path):
    checkpoint = quantize(source, tmp_path / "int8")
    [candidate] = report(checkpoint, tmp_path / "out", kv_cache="fp8", **small).candidates
    [cache] = candidate.outside_layers
    assert cache.kl > 0 and cache.kl + sum(x.kl for x in candidate.layers) == pytest.approx(candidate.kl_mean, rel=0.3)
    with pytest.raises(TrtkitError, match="Use --kv-cache fp8"):
        report(checkpoint, tmp_path / "out", kv_cache="int8", **small)


def test_an_engine_is_measured_as_its_checkpoint_is(source, small, tmp_path):
    checkpoint = quantize(source, tmp_path / "int8")
    engine = build(checkpoint, tmp_path / "engine", backend="transformers").folder
    first, second = report([checkpoint, engine], tmp_path / "out", **small).candidates
    assert (first.kl_mean, first.layers, first.weights) == (second.kl_mean, second.layers, second.weights)


def test_a_changed_source_or_another_model_is_named(source, small, tmp_path):
    checkpoint = quantize(model := shutil.copytree(source, tmp_path / "model"), tmp_path / "int8")
    edit_config(model, norm_eps=0.1, use_cache=False)
    with pytest.raises(TrtkitError, match="gives another norm_eps"):
        report(checkpoint, tmp_path / "out", **small)
    [candidate] = report(checkpoint, tmp_path / "out", reference=model, quick=True, **small).candidates
    assert candidate.faults == ["norm_eps is 1e-05 instead of 0.1"]
    with pytest.raises(TrtkitError, match="was not made from"):
        report(checkpoint, tmp_path / "out", reference=save_tiny_model("persimmon", tmp_path / "other"), **small)
