"""`--dtype auto` gives a float32 model a 16-bit type that holds its activations."""

import numpy as np
import pytest
import torch

from support.tiny_models import TINY_MODELS, edit_tensors, reference_model, save_tiny_model, tiny_model
from trtkit.convert import convert, narrowing
from trtkit.convert.model import open_model
from trtkit.model.decoder import forward
from trtkit.quantize import quantize
from trtkit.storage.manifest import read_manifest
from trtkit.storage.source import locate


def chosen(source, stage=convert):
    return read_manifest(stage(source, source.with_name("out"))).dtype


@pytest.mark.parametrize("stage", [convert, quantize])
def test_gemma_3_never_gets_float16(stage, tmp_path):
    assert chosen(save_tiny_model("gemma3", tmp_path / "model", torch.float32), stage) == "bfloat16"


@pytest.mark.parametrize(
    ("name", "gains"),
    [
        ("llama", {"layers.0.mlp.up_proj": 300, "layers.0.mlp.down_proj": 300}),  # the residual stream
        ("llama", {"layers.1.mlp.up_proj": 300, "layers.1.mlp.gate_proj": 300, "layers.1.mlp.down_proj": 1e-4}),
        ("gpt2", {"h.1.attn.c_attn": 300, "h.1.attn.c_proj": 300}),
        ("qwen2_moe", {"layers.0.post_attention_layernorm": 300}),
    ],
)
def test_activations_beyond_float16_get_bfloat16(name, gains, tmp_path):
    source = save_tiny_model(name, tmp_path / "model", torch.float32)
    assert chosen(source) == "float16"
    with edit_tensors(source) as tensors:
        for module, gain in gains.items():
            tensors[next(key for key in tensors if key.endswith(f"{module}.weight"))] *= gain
    with torch.no_grad():
        assert not reference_model(source).half()(torch.arange(200)[:, None]).logits.isfinite().all()

    assert chosen(source) == "bfloat16"


def test_weights_that_were_upcast_from_bfloat16_go_back_to_it(tmp_path):
    source = save_tiny_model("llama", tmp_path / "model", torch.float32)
    with edit_tensors(source) as tensors:
        weight = tensors["model.layers.0.self_attn.o_proj.weight"]
        weight.copy_((torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) / 100).bfloat16())
    assert chosen(source) == "bfloat16"


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, {}) for name in TINY_MODELS if name not in ("deepseek_v2", "deepseek_v3")]
    + [("qwen3_moe", {"mlp_only_layers": [1]})],
)
def test_the_probe_follows_the_models_own_first_position(name, settings, tmp_path):
    """Grouped routing is only approximated, so those two families are left out."""
    model = open_model(locate(save_tiny_model(name, tmp_path / "model", **settings)))
    ops = narrowing._FirstTokenOps(model.description, model.block, lambda _: None)
    with torch.no_grad():
        outputs = tiny_model(name, **settings)(
            torch.tensor(ops._tokens)[:, None], output_hidden_states=True, use_cache=False
        )
    expected = outputs.hidden_states[-1][:, 0].numpy()
    assert np.abs(forward(model.manifest.spec, ops) - expected).max() < 0.15 * expected.std()
