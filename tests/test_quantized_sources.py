"""What other tools quantized goes through every stage with its codes, and gives the logits that they give it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support.checkpoints import whole_weights
from support.plain_ops import plain_logits
from support.quantized_sources import FOLDER, TOKENS, expected, folded
from support.tiny_models import assert_close
from trtkit import LLM
from trtkit.convert import as_checkpoint, convert
from trtkit.convert.importers import QuantizedTensor
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
IN_HF_LAYOUT = ["ct_w4a16_asym", "modelopt_int8", "modelopt_nvfp4_stacks", "mxfp4"]
IN_RANK_FILES = sorted(path.name for path in FOLDER.iterdir() if path.is_dir() and path.name not in IN_HF_LAYOUT)


def weight_only_logits(folder):
    checkpoint = Checkpoint(folder)
    weights = whole_weights(checkpoint)
    weights = {name: replace(x, format=x.format.weight_only, input_scale=None) for name, x in weights.items()}
    return plain_logits(checkpoint.spec, weights, TOKENS)


@pytest.mark.parametrize("name", IN_RANK_FILES)
def test_a_checkpoint_keeps_the_codes(name, tmp_path):
    with as_checkpoint(FOLDER / name, beside=tmp_path / "output", dtype="float32") as folder:
        assert_close(weight_only_logits(folder), expected(name)["logits"], 1e-4)
        weights = whole_weights(Checkpoint(folder))
    codes = sum(np.prod(x.shape) for x in folded(FOLDER / name).values() if isinstance(x, QuantizedTensor))
    assert sum(x.values.size for x in weights.values() if x.format.quantized) == codes


@pytest.mark.parametrize("name", ["autoround_awq", "gptq_actorder", "modelopt_smoothquant"])
def test_it_can_be_split_over_ranks(name, tmp_path):
    folder = convert(FOLDER / name, tmp_path / "checkpoint", dtype="float32", tp=2)
    assert_close(weight_only_logits(folder), expected(name)["logits"], 1e-4)


@pytest.mark.parametrize(
    ("name", "backend"),
    [("gptq_actorder", "native"), ("modelopt_awq", "native"), ("gptq_conv1d", "transformers")]
    + [(name, "auto") for name in IN_HF_LAYOUT]
    + [("mxfp4", "transformers"), ("modelopt_nvfp4_stacks", "transformers")],
)
def test_it_runs(name, backend):
    with LLM(FOLDER / name, backend=backend, device="cpu") as llm:
        assert_close(llm.logits(TOKENS), expected(name)["logits"], 0.05)


def test_only_block_fp8_may_be_rounded_again(tmp_path):
    with pytest.raises(TrtkitError, match="rounding twice"):
        quantize(FOLDER / "autoawq", tmp_path / "twice")
    folder = quantize(FOLDER / "block_fp8", tmp_path / "int8")
    assert Checkpoint(folder).manifest.recipe.quant == "int8"
    assert_close(weight_only_logits(folder), expected("block_fp8")["logits"], 0.05)


def test_convert_gives_block_fp8_as_floats_which_any_tp_can_split(tmp_path):
    folder = convert(FOLDER / "block_fp8", tmp_path / "checkpoint", dtype="float32", tp=2)
    assert Checkpoint(folder).manifest.recipe.format is None
    assert_close(weight_only_logits(folder), expected("block_fp8")["logits"], 1e-4)


def test_an_adapter_is_merged_into_the_dequantized_weights(tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    module = "model.layers.0.mlp.down_proj"
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    factors = {"A": torch.full((1, 128), 0.5), "B": torch.full((64, 1), 0.25)}
    save_file(
        {f"base_model.model.{module}.lora_{x}.weight": factors[x] for x in "AB"}, adapter / "adapter_model.safetensors"
    )

    merged = Checkpoint(convert(FOLDER / "gptq_actorder", tmp_path / "merged", dtype="float32", lora=adapter))
    wanted = folded(FOLDER / "gptq_actorder")[f"{module}.weight"].read() + 0.125
    assert np.array_equal(merged.block("layers.0.ffn.down").values, wanted)
