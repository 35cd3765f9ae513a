"""Holds the module tree and the layer runner against transformers' own loading and forward pass.

`python -m support.any_model_checks FOLDER` does so for each model that `support.any_models` saved there.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

from support.any_models import from_pretrained, sample_windows
from trtkit.convert.module_tree.model import TreeModel
from trtkit.convert.module_tree.paged import PagedNetwork
from trtkit.convert.module_tree.skeleton import IS_TRANSFORMERS_4
from trtkit.measure.layer_runner import LayerRunner
from trtkit.measure.taps import Taps

GEMM_ROLES = ("ffn", "expert", "shared_expert", "attention", "recurrent")


def run_by_layer(runner, windows, at_layer=lambda layer: None):
    for layer in runner.layers(windows.tolist()):
        at_layer(layer)
    return np.stack([np.concatenate(list(blocks)) for blocks in runner.logits()])


@torch.no_grad()
def logits_of(network, windows):
    network = getattr(network, "thinker", network)
    # transformers 4 shares KV between layers only through its cache.
    use_cache = bool(getattr(network.config.get_text_config(), "num_kv_shared_layers", 0))
    return (
        torch.cat([network(input_ids=window[None], use_cache=use_cache).logits for window in windows]).float().numpy()
    )


def check_model(folder, model=None):
    model, windows = model or TreeModel(folder), sample_windows()
    capped = model.config.get("text_config", model.config).get("attn_logit_softcapping")
    network = from_pretrained(folder, **({"attn_implementation": "eager"} if capped else {}))
    expected = logits_of(network, windows)

    runner, inputs, visited = LayerRunner(model), defaultdict(list), set()

    def at_layer(layer):
        visited.add(layer)
        runner.run(Taps(lambda name, expert, rows: inputs[name].append((expert, rows.clone()))))

    np.testing.assert_allclose(
        run_by_layer(runner, windows, at_layer), expected, rtol=0, atol=2e-5 * abs(expected).max()
    )
    _check_inputs(model.outline, inputs, visited)
    _check_stored_rows(model, runner)


def _check_inputs(outline, inputs, visited):
    """Every matrix is heard, with rows of its width, and with the very rows of the others in its group."""
    for name, matrix in outline.matrices.items():
        if matrix.role in GEMM_ROLES and matrix.layer in visited:
            # Older releases have a module for each expert, and keep the projections of KV that a layer only borrows.
            borrows_kv = outline.model_type == "gemma3n_text" and name.endswith(("k_proj.weight", "v_proj.weight"))
            if not inputs[name] and (borrows_kv or (IS_TRANSFORMERS_4 and matrix.role == "expert")):
                continue
            assert inputs[name], f"{name} was not observed"
            assert {rows.shape[1] for _, rows in inputs[name]} == {matrix.shape[-2 if matrix.transposed else -1]}, name
            for (expert, rows), (same, others) in zip(inputs[name], inputs[matrix.input_group], strict=True):
                assert expert == same and torch.equal(rows, others), f"{name} has not the input of its group"


def _check_stored_rows(model, runner):
    """The rows that a quantizer would stream are output rows of the parameter and expert that they are said to be."""
    for name, weight in model.weights.items():
        if weight.role in GEMM_ROLES:
            count, outputs, _ = weight.stack_shape
            stored = model.rows(name, range(outputs - 2, outputs), count - 1).astype(np.float32)
            held = torch.cat([runner.matrix(x, weight.expert or count - 1) for x in weight.parameters])
            assert all((held == row).all(dim=1).any() for row in torch.from_numpy(stored)), f"rows of {name}"


def check_loading(folder, dtype):
    """Every parameter and buffer of the text decoder, in value and in type."""
    model, network = TreeModel(folder), from_pretrained(folder, dtype)
    network = getattr(network, "thinker", network)
    paged = PagedNetwork(model, dtype)
    buffers = dict(paged.network.named_buffers(remove_duplicate=False))
    for name, expected in (dict(network.named_buffers()) | network.state_dict()).items():
        if not model.outline.in_tower(name):
            found = paged.tensor(name) if model.has(name) else buffers[name]
            assert found.dtype == expected.dtype and torch.equal(found, expected), name


if __name__ == "__main__":
    for tokenizer in sorted(Path(sys.argv[1]).glob("*/tokenizer.json")):
        try:
            check_model(tokenizer.parent)
            check_loading(tokenizer.parent, torch.float16)
            print(f"{tokenizer.parent.name}: right")
        except Exception as error:
            print(f"{tokenizer.parent.name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
