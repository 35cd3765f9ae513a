from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from support import any_models
from support.golden import save_golden_model
from support.tiny_models import (
    TINY_MODELS,
    TOKENS,
    assert_close,
    edit_config,
    reference_logits,
    reference_model,
    save_tiny_model,
    skip_if_transformers_fails,
)
from trtkit.convert import convert
from trtkit.convert.model import open_model
from trtkit.errors import TrtkitError
from trtkit.measure.backward import _sampled_nll_gradient
from trtkit.measure.reference import KV_CACHE, Reference
from trtkit.model.weights import layer_weights
from trtkit.storage.source import locate

WINDOWS = [TOKENS[:35], TOKENS[35:]]


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_layer_at_a_time_equals_the_whole_model_and_shows_every_gemm(name, tmp_path, monkeypatch):
    skip_if_transformers_fails(name)
    source = save_tiny_model(name, tmp_path / "model")
    reference = Reference(open_model(locate(source)))
    for layer in reference.layers(WINDOWS):
        seen = []
        reference.observe(lambda name, matrix, rows, seen=seen: seen.append((name, *rows.shape)))
        reference.advance()
        assert [name for name, *_ in seen].count(KV_CACHE) == 2 * len(WINDOWS)
        for weight in layer_weights(reference.spec, layer):
            if weight.role in ("attention", "ffn"):
                shapes = [shape for name, *shape in seen if name == weight.name]
                copies = reference.spec.experts.top_k if len(weight.shape) == 3 else 1
                assert {width for _, width in shapes} == {weight.shape[-1]}, weight.name
                assert sum(rows for rows, _ in shapes) == len(TOKENS) * copies, weight.name

    whole = reference_model(source)
    monkeypatch.setattr("trtkit.measure.layer_runner._LOGIT_ELEMENTS", 200 * 15)
    for window, blocks in zip(WINDOWS, reference.logits(), strict=True):
        assert_close(np.concatenate(list(blocks)), reference_logits(whole, window))


def test_only_the_running_layer_has_weights(tmp_path):
    checkpoint = convert(save_tiny_model("mixtral", tmp_path / "model"), tmp_path / "checkpoint", tp=2)
    model, read = open_model(locate(checkpoint)), set()

    def block(name, rows, matrix):
        read.add(model.weights[name].layer)
        return model.block(name, rows, matrix)

    for layer in Reference(replace(model, block=block)).layers(WINDOWS):
        assert read - {None} == {layer}
        read.clear()


@pytest.mark.parametrize("name", ["gpt2", "falcon_grouped", "mixtral"])
def test_gradients_predict_how_the_loss_changes(name, tmp_path, monkeypatch):
    """Summed over tokens, they give each weight's gradient, which is held against finite differences."""
    model = open_model(locate(save_tiny_model(name, tmp_path / "model", torch.float32)))
    check_gradients(model, tmp_path, monkeypatch)


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "glm4_moe", "lfm2"])
def test_gradients_without_a_family(kind, tmp_path, monkeypatch):
    check_gradients(open_model(locate(any_models.save_tiny_model(kind, tmp_path / "model"))), tmp_path, monkeypatch)


def test_the_loss_is_that_of_tokens_sampled_from_the_predictions():
    logits = torch.tensor([0.7, 0.2, 0.1]).log().repeat(4000, 1)
    sampled = logits.softmax(1) - _sampled_nll_gradient(logits, torch.manual_seed(0))
    assert sampled.amax(1).min() > 0.999 and sampled.mean(0).tolist() == pytest.approx([0.7, 0.2, 0.1], abs=0.02)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_logits_and_gradients_of_a_cpu(tmp_path):
    model, found = open_model(locate(save_tiny_model("llama", tmp_path / "model"))), []
    for reference in (Reference(model), Reference(model, device="cuda")):
        reference.run(WINDOWS, "Running")
        logits = [torch.tensor(next(blocks)) for blocks in reference.logits()]
        found.append(logits + [x.gradients.cpu() for _, gemms in reference.gradients(WINDOWS, tmp_path) for x in gemms])
    torch.testing.assert_close(*found, atol=1e-2, rtol=1e-2)


def check_gradients(model, scratch, monkeypatch):
    direction = torch.randn(len(WINDOWS[0]), model.manifest.spec.vocab_size, generator=torch.manual_seed(0))
    monkeypatch.setattr("trtkit.measure.backward._sampled_nll_gradient", lambda *_: direction)
    reference, gradients, order = Reference(model), defaultdict(float), []
    for layer, gemms in reference.gradients(WINDOWS, scratch):
        order.append(layer)
        for gemm in gemms:
            gradients[gemm.name, gemm.matrix] += gemm.gradients.T @ gemm.inputs
    assert order == sorted(order, reverse=True) and not list(scratch.glob("*.pt"))
    assert {name for name, _ in gradients} == {x.name for x in model.weights.values() if x.role in ("attention", "ffn")}

    def loss(name, matrix, step):
        values = torch.tensor(model.block(name, range(len(step)), matrix).dequantized())
        for layer in reference.layers(WINDOWS):
            if layer == model.weights[name].layer:
                reference.substitute(name, values + step, matrix)
        return sum((next(blocks).astype(np.float64) * direction.numpy()).sum() for blocks in reference.logits())

    for (name, matrix), gradient in gradients.items():
        if model.weights[name].layer == order[1] and matrix == 0:
            step = gradient * (0.02 / gradient.square().sum())
            assert loss(name, matrix, step) - loss(name, matrix, -step) == pytest.approx(0.04, rel=0.1), name


def test_a_family_that_transformers_lacks_is_refused(tmp_path):
    with pytest.raises(TrtkitError, match="has no chatglm model"):
        Reference(open_model(locate(save_golden_model("chatglm", tmp_path))))


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 ignores a Mistral's layer_types")
def test_a_mistral_with_mixed_layers_is_run_as_transformers_runs_it(tmp_path):
    source = save_tiny_model("mistral", tmp_path / "model")
    edit_config(source, layer_types=["full_attention", "sliding_attention"])
    reference = Reference(open_model(locate(source)))
    reference.run([TOKENS], "Running")
    [[logits]] = map(list, reference.logits())
    assert_close(logits, reference_logits(reference_model(source), TOKENS))
