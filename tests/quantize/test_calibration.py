import re
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from transformers import DynamicCache

from support import any_models
from support.any_model_checks import logits_of
from support.rounded_twins import rounded_tensors, stored_tensors
from support.stock_modelopt import stock_quantized
from support.tiny_chat import save_chat_model
from support.tiny_models import TOKENS, edit_tensors, reference_logits, reference_model, save_tiny_model, stored_weights
from trtkit import LLM
from trtkit.convert import convert
from trtkit.convert.model import open_model
from trtkit.errors import TrtkitError
from trtkit.model.kv_format import LARGEST_CODE, KvFormat
from trtkit.model.recipe import Recipe
from trtkit.quantize import calibration, quantize
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.source import locate

pytestmark = pytest.mark.filterwarnings("ignore")

WINDOWS = [TOKENS[:35], TOKENS[35:]]
FP8_CACHE = Recipe("int8", kv_cache=KvFormat("fp8"))


@pytest.fixture
def fixed_text(monkeypatch):
    monkeypatch.setattr(calibration, "calibration_windows", lambda *_: WINDOWS)


def test_scales_and_logits_are_those_of_modelopt_on_the_whole_model(fixed_text, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    checkpoint = quantize(source, tmp_path / "w8a8", quant="fp8-w8a8", tp=2)
    stock, scales = stock_quantized(source, "fp8-w8a8", WINDOWS, torch.float32), Checkpoint(checkpoint).input_scales
    assert len(scales) == 6
    for name, scale in scales.items():
        _, layer, _, matrix = name.split(".")
        mlp = stock.model.layers[int(layer)].mlp
        assert scale == pytest.approx(getattr(mlp, f"{matrix}_proj").input_quantizer.amax.item() / 448, rel=1e-5)
        gate, up = mlp.gate_proj.weight_quantizer, mlp.up_proj.weight_quantizer
        gate.amax = up.amax = torch.maximum(gate.amax, up.amax)  # as its TensorRT-LLM exporter does

    with LLM(checkpoint, device="cpu") as llm:
        simulated = llm.logits(TOKENS)
    expected, weights_only = (reference_logits(x, TOKENS) for x in (stock, reference_model(source, checkpoint)))
    # A last-bit difference now and then moves a value to the next code, and all later positions feel it.
    ours, without_rounding = (np.abs(x - expected).mean(1) for x in (simulated, weights_only))
    assert ours.min() < without_rounding.min() / 50 and np.median(ours) < np.median(without_rounding) / 2


def test_the_weights_are_those_of_fp8_and_survive_a_new_split(fixed_text, tmp_path):
    source = save_tiny_model("qwen2_moe", tmp_path / "model")
    w8a8, fp8 = (quantize(source, tmp_path / quant, quant=quant, layers="all") for quant in ("fp8-w8a8", "fp8"))
    scales = Checkpoint(w8a8).input_scales
    assert stored_weights(w8a8) == stored_weights(fp8) and not Checkpoint(fp8).input_scales
    assert "head" not in scales and {"layers.1.qkv", "layers.1.out", "layers.1.shared.down"} < scales.keys()
    assert scales["layers.0.experts.gate"] == scales["layers.0.experts.up"] == scales["layers.0.shared.up"]
    assert Checkpoint(convert(w8a8, tmp_path / "split", tp=2, ep=2, pp=2)).input_scales == scales


@pytest.mark.parametrize(("family", "dtype"), [("llama", "int8"), ("gemma2", "fp8"), ("gpt2", "int8")])
def test_kv_scales_span_what_transformers_caches(family, dtype, fixed_text, tmp_path):
    source = save_tiny_model(family, tmp_path / "model")
    checkpoint = quantize(source, tmp_path / "out", kv_cache=dtype)
    kv_format = Checkpoint(checkpoint).manifest.recipe.kv_cache
    for layer, scale in enumerate(kv_format.scales):
        caches = [DynamicCache() for _ in WINDOWS]  # without the config, which would make it drop old tokens
        for window, cache in zip(WINDOWS, caches, strict=True):
            reference_model(source)(torch.tensor([window]), past_key_values=cache, use_cache=True)
        amax = max(
            x.abs().max().item() for cache in caches for x in (cache.layers[layer].keys, cache.layers[layer].values)
        )
        assert scale == pytest.approx(amax / LARGEST_CODE[dtype], rel=1e-5)

    with LLM(checkpoint, device="cpu") as llm:
        error = np.abs(llm.logits(TOKENS) - (expected := reference_logits(reference_model(source, checkpoint), TOKENS)))
    assert layer and 1e-3 < error.mean() / np.abs(expected).mean() < 0.15


def test_each_stage_holds_the_kv_scales_of_its_own_layers(fixed_text, tmp_path):
    whole = quantize(save_tiny_model("llama", tmp_path / "model"), tmp_path / "whole", kv_cache="int8")
    split = Checkpoint(convert(whole, tmp_path / "split", tp=2, pp=2))
    first, second = Checkpoint(whole).manifest.recipe.kv_cache.scales
    stored = [file.read("transformer.layers.0.attention.kv_cache_scaling_factor").item() for file in split.files]
    assert stored == [first, first, second, second] and first != second


def test_latent_attention_is_sent_to_the_option_of_run(tmp_path):
    with pytest.raises(TrtkitError, match="needs no calibration"):
        quantize(save_tiny_model("deepseek_v3", tmp_path / "model"), tmp_path / "out", kv_cache="int8")


def test_the_model_writes_its_own_text_unless_it_is_given_some(tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "WINDOWS", 4)
    source, text = save_chat_model(tmp_path / "model"), tmp_path / "text.txt"
    text.write_text("The quick brown fox.")
    own, again, given = (
        Checkpoint(quantize(source, tmp_path / "out", quant="fp8-w8a8", text=x)).input_scales
        for x in (None, None, text)
    )
    assert own == again != given
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "out", "text.txt"]


@pytest.mark.parametrize(("value", "message"), [(0.0, "no input but zeros"), (float("nan"), "NaN")])
def test_no_scale_is_made_up(value, message, fixed_text, tmp_path):
    with edit_tensors(save_tiny_model("llama", tmp_path / "model")) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"].fill_(value)
    with pytest.raises(TrtkitError, match=rf"layers\.1\.ffn\.down.*{message}"):
        quantize(tmp_path / "model", tmp_path / "out", quant="fp8-w8a8")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("quant", "message"), [("int8", "needs none"), ("fp8-w8a8", "no tokenizer")])
def test_text_that_would_go_unread_is_refused(quant, message, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        quantize(save_tiny_model("llama", tmp_path / "model"), tmp_path / "out", quant=quant, text=__file__)


def input_scales(checkpoint):
    return {name: x.item() for name, x in stored_tensors(checkpoint).items() if name.endswith("input_scale")}


@pytest.mark.parametrize(("quant", "largest"), [("fp8-w8a8", 448), ("nvfp4-w4a4", 6 * 448)])
def test_without_a_family_scales_span_what_transformers_multiplies(quant, largest, fixed_text, tmp_path):
    source, amax = any_models.save_tiny_model("glm4_moe", tmp_path / "model"), {}
    scales = input_scales(quantize(source, tmp_path / "out", quant=quant, layers="all"))
    network = any_models.from_pretrained(source)
    for name, module in network.named_modules():
        if isinstance(module, torch.nn.Linear) and ".experts." not in name and f"{name}.input_scale" in scales:
            module.register_forward_pre_hook(lambda _, x, name=name: amax.setdefault(name, []).append(x[0].abs().max()))
    logits_of(network, torch.tensor(WINDOWS))
    assert len(amax) == 28
    for name, seen in amax.items():
        assert scales[f"{name}.input_scale"] == pytest.approx(max(seen).item() / largest, rel=1e-4), name
    for matrix in ("gate", "up", "down"):
        [shared] = {scales[f"model.layers.2.mlp.experts.{expert}.{matrix}_proj.input_scale"] for expert in range(4)}
        assert (shared == scales["model.layers.2.mlp.shared_experts.up_proj.input_scale"]) == (matrix != "down")


@pytest.mark.skipif(transformers.__version__ < "5", reason="the tiny Mllama is made for transformers 5")
def test_a_layer_that_text_skips_stays_in_floating_point(fixed_text, tmp_path):
    source = any_models.save_tiny_model("mllama", tmp_path / "model")
    checkpoint = quantize(source, tmp_path / "out", quant="fp8-w8a8")
    assert {re.search(r"layers\.(\d)", name)[1] for name in input_scales(checkpoint)} == {"0", "1", "3"}
    assert not any(".layers.2." in name for name in rounded_tensors(source, checkpoint))


def test_only_the_attention_of_a_hybrid_counts_as_its_kv_cache(tmp_path):
    source = any_models.save_tiny_model("falcon_h1", tmp_path / "model")
    scales = calibration.calibrate(open_model(locate(source)), FP8_CACHE, WINDOWS)[0].kv_cache.scales
    network = any_models.from_pretrained(source)
    sdpa = mock.Mock(wraps=torch.nn.functional.scaled_dot_product_attention)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", sdpa):
        logits_of(network, torch.tensor(WINDOWS))
    amax = torch.tensor([max(x.abs().max() for x in call.args[1:3]) for call in sdpa.call_args_list])
    assert scales == pytest.approx((amax.view(len(WINDOWS), -1).amax(0) / 448).tolist(), rel=1e-4)


@pytest.mark.parametrize(("kind", "message"), [("mamba2", "has no KV cache"), ("bloom", "hides its keys")])
def test_a_kv_cache_that_cannot_be_seen_gets_no_scales(kind, message, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        calibration.calibrate(open_model(locate(any_models.save_tiny_model(kind, tmp_path))), FP8_CACHE, WINDOWS)
