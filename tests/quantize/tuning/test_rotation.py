import numpy as np
import pytest
import torch

from support.checkpoints import whole_weights
from support.plain_ops import plain_logits
from support.tiny_models import TOKENS, assert_close, edit_tensors, save_tiny_model
from trtkit.convert.model import open_model
from trtkit.convert.write import write_checkpoint
from trtkit.model.recipe import Recipe
from trtkit.quantize.tuning.rotation import rotated, should_rotate
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.source import locate


def logits(model, folder):
    checkpoint = Checkpoint(write_checkpoint(model, folder, model.layout, "auto"))
    return plain_logits(checkpoint.spec, whole_weights(checkpoint), TOKENS[:8])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("gemma", {}),
        ("qwen2_moe", {}),
        ("deepseek_v3", {}),
    ],
)
def test_a_rotated_model_gives_the_same_logits(name, settings, tmp_path):
    folder, generator = save_tiny_model(name, tmp_path / "model", **settings), torch.Generator().manual_seed(0)
    with edit_tensors(folder) as tensors:
        for tensor in tensors.values():
            if tensor.ndim == 1:  # so that a norm or bias that is overlooked shows
                tensor += 0.3 * torch.randn(len(tensor), generator=generator)
    source = open_model(locate(folder)).for_writing("float32")
    assert should_rotate(source, Recipe("int4", "all"))
    changed = rotated(source, tmp_path / "rotated.safetensors")
    assert not np.allclose(*(x.block("embedding", range(4), 0).dequantized() for x in (source, changed)), atol=1e-3)
    assert_close(logits(changed, tmp_path / "after"), logits(source, tmp_path / "before"), 1e-4)


@pytest.mark.parametrize(
    ("name", "quant", "layers"),
    [("gpt2", "int4", "all"), ("gemma2", "int4", "all"), ("llama", "int4", "ffn"), ("llama", "int8", "all")],
)
def test_other_norms_tied_heads_and_8_bits_are_not_rotated(name, quant, layers, tmp_path):
    assert not should_rotate(open_model(locate(save_tiny_model(name, tmp_path / "model"))), Recipe(quant, layers))
