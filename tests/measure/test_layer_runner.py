"""What the runner offers between layers. Its logits are checked for many types in convert/test_module_tree.py."""

import gc
import weakref
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download

from support.any_model_checks import check_model, logits_of, run_by_layer
from support.any_models import from_pretrained, sample_windows, save_tiny_model
from trtkit.convert.module_tree.model import TreeModel
from trtkit.measure import layer_runner
from trtkit.measure.layer_runner import LayerRunner
from trtkit.measure.taps import Taps

WINDOWS = sample_windows(3)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """Its experts are stacked as [count, in, out]."""
    return save_tiny_model("gpt_oss", tmp_path_factory.mktemp("gpt_oss"))


def test_a_replaced_expert_gives_the_logits_of_a_model_that_has_it(gpt_oss):
    name, values = "model.layers.1.mlp.experts.down_proj", torch.randn(128, 256)
    runner, network = LayerRunner(TreeModel(gpt_oss)), from_pretrained(gpt_oss)
    before = logits_of(network, WINDOWS)
    network.get_parameter(name).data[2] = values.T

    found = run_by_layer(runner, WINDOWS, lambda layer: layer == 1 and runner.matrix(name, 2).copy_(values))
    np.testing.assert_allclose(found, logits_of(network, WINDOWS), atol=1e-4)
    assert abs(found - before).max() > 0.1
    np.testing.assert_allclose(run_by_layer(runner, WINDOWS), before, atol=1e-4)


def test_each_expert_is_heard_with_the_tokens_routed_to_it(gpt_oss):
    runner, network = LayerRunner(TreeModel(gpt_oss)), from_pretrained(gpt_oss)
    mlp, seen, heard = network.model.layers[2].mlp, [], defaultdict(list)
    mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    logits_of(network, WINDOWS)
    run_by_layer(runner, WINDOWS, lambda _: runner.run(Taps(lambda name, expert, x: heard[name, expert].append(x))))

    rows = torch.cat(seen)
    chosen = torch.nn.functional.linear(rows, mlp.router.weight, mlp.router.bias).topk(2).indices
    for expert in range(4):
        found = torch.cat(heard["model.layers.2.mlp.experts.gate_up_proj", expert])
        expected = rows[(chosen == expert).any(dim=1)]
        torch.testing.assert_close(found.sort(dim=0).values, expected.sort(dim=0).values, atol=1e-4, rtol=0)


def test_a_rehearsal_shows_the_layers_output_and_advances_nothing(gpt_oss):
    runner, network, outputs = LayerRunner(TreeModel(gpt_oss)), from_pretrained(gpt_oss), []
    found = run_by_layer(runner, WINDOWS, lambda _: outputs.append(torch.cat(list(runner.rehearse()))))
    np.testing.assert_allclose(found, logits_of(network, WINDOWS), atol=1e-4)
    expected = network(WINDOWS, output_hidden_states=True).hidden_states
    torch.testing.assert_close(outputs[:-1], list(expected[1:-1]), atol=1e-4, rtol=0)


def test_only_the_current_layers_weights_are_alive(gpt_oss):
    model, alive = TreeModel(gpt_oss), weakref.WeakValueDictionary()
    read = model.read
    model.read = lambda name: alive.setdefault(name, read(name).float())
    gc.disable()  # nothing may wait for the collector
    try:
        for layer in LayerRunner(model).layers(WINDOWS.tolist()):
            assert {model.weights[name].layer for name in alive} == {layer}
    finally:
        gc.enable()


def test_logits_come_in_blocks_and_windows_may_differ_in_length(gpt_oss, monkeypatch):
    monkeypatch.setattr(layer_runner, "_LOGIT_ELEMENTS", 10 * 320)
    runner, network, windows = LayerRunner(TreeModel(gpt_oss)), from_pretrained(gpt_oss), [WINDOWS[0], WINDOWS[1, :7]]
    abandoned = runner.layers(WINDOWS.tolist())
    next(abandoned)
    abandoned.close()
    assert list(runner.layers([window.tolist() for window in windows])) == [0, 1, 2, 3]
    found = [list(blocks) for blocks in runner.logits()]
    assert [list(map(len, blocks)) for blocks in found] == [[10, 10, 4], [7]]
    for blocks, window in zip(found, windows, strict=True):
        np.testing.assert_allclose(np.concatenate(blocks), logits_of(network, [window])[0], atol=1e-4)


@pytest.mark.real_models
def test_pythia():
    check_model(Path(snapshot_download("EleutherAI/pythia-160m", allow_patterns=["*.json", "model.safetensors"])))
