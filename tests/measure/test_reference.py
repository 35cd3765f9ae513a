import numpy as np
import pytest
import torch
import transformers

from support.golden import save_golden_model
from support.tiny_models import (
    TINY_MODELS,
    TOKENS,
    assert_close,
    edit_config,
    reference_logits,
    reference_model,
    save_tiny_model,
)
from trtkit.convert import convert
from trtkit.convert.model import open_model
from trtkit.errors import TrtkitError
from trtkit.measure.reference import Reference
from trtkit.model.weights import layer_weights
from trtkit.storage.source import locate

WINDOWS = [TOKENS[:35], TOKENS[35:]]


@pytest.mark.parametrize("name", TINY_MODELS)
def test_a_layer_at_a_time_equals_the_whole_model_and_shows_every_gemm(name, tmp_path, monkeypatch):
    source = save_tiny_model(name, tmp_path / "model")
    reference = Reference(open_model(locate(source)))
    reference.start(WINDOWS)
    for layer in range(reference.spec.layers):
        seen = []
        reference.run_layer(layer, lambda name, matrix, rows, seen=seen: seen.append((name, *rows.shape)))
        for weight in layer_weights(reference.spec, layer):
            if weight.role in ("attention", "ffn"):
                shapes = [shape for name, *shape in seen if name == weight.name]
                copies = reference.spec.experts.top_k if len(weight.shape) == 3 else 1
                assert {width for _, width in shapes} == {weight.shape[-1]}, weight.name
                assert sum(rows for rows, _ in shapes) == len(TOKENS) * copies, weight.name

    whole = reference_model(source)
    monkeypatch.setattr("trtkit.measure.reference._LOGIT_ELEMENTS", 200 * 15)
    for window, blocks in zip(WINDOWS, reference.logits(), strict=True):
        assert_close(np.concatenate(list(blocks)), reference_logits(whole, window))


def test_only_the_running_layer_has_weights(tmp_path):
    checkpoint = convert(save_tiny_model("mixtral", tmp_path / "model"), tmp_path / "checkpoint", tp=2)
    reference, loaded = Reference(open_model(locate(checkpoint))), set()

    def note_weights(*_):
        loaded.update(name for name, x in reference._network.named_parameters() if x.device != torch.device("meta"))

    reference.start(WINDOWS)
    reference.run_layer(0)
    note_weights()
    assert not loaded
    reference.run_layer(1, note_weights)
    assert loaded and all(name.startswith("model.layers.1.") for name in loaded)


def test_a_family_that_transformers_lacks_is_refused(tmp_path):
    with pytest.raises(TrtkitError, match="has no chatglm model"):
        Reference(open_model(locate(save_golden_model("chatglm", tmp_path))))


@pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 ignores a Mistral's layer_types")
def test_a_mistral_with_mixed_layers_is_run_as_transformers_runs_it(tmp_path):
    source = save_tiny_model("mistral", tmp_path / "model")
    edit_config(source, layer_types=["full_attention", "sliding_attention"])
    reference = Reference(open_model(locate(source)))
    reference.start([TOKENS])
    for layer in range(2):
        reference.run_layer(layer)
    [[logits]] = map(list, reference.logits())
    assert_close(logits, reference_logits(reference_model(source), TOKENS))
