"""Codes and scales against ModelOpt's own route: load the model, quantize it, export a TensorRT-LLM checkpoint."""

import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from modelopt.torch.export import export_tensorrt_llm_checkpoint
from safetensors.torch import load_file

from support.tiny_models import edit_tensors, save_tiny_model
from trtkit.quantize import quantize
from trtkit.storage.source import locate

pytestmark = pytest.mark.filterwarnings("ignore")

SETTINGS = {"int8": {"num_bits": 8, "axis": 0}, "fp8": {"num_bits": (4, 3), "axis": None}}
PATTERNS = {"ffn": ["*mlp*weight_quantizer", "*experts*weight_quantizer"], "all": ["*weight_quantizer"]}


def assert_equals_stock(source, folder, quant, layers="ffn", tp=1, decoder="llama"):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    enabled = {pattern: SETTINGS[quant] | {"enable": True} for pattern in PATTERNS[layers]}
    mtq.quantize(model, {"quant_cfg": {"default": {"enable": False}} | enabled, "algorithm": "max"})
    export_tensorrt_llm_checkpoint(
        model, decoder, model.dtype, export_dir=folder / "stock", inference_tensor_parallel=tp
    )

    dtype = str(model.dtype).removeprefix("torch.")
    ours = quantize(source, folder / "ours", quant=quant, layers=layers, tp=tp, dtype=dtype)

    for rank in range(tp):
        found, expected = (load_file(path / f"rank{rank}.safetensors") for path in (ours, folder / "stock"))
        quantized = [name for name in found if found[name].dtype.itemsize == 1 or name.endswith("scaling_factor")]
        assert found.keys() == expected.keys() and len(quantized) >= 4 * model.config.num_hidden_layers
        for name in quantized:
            assert (found[name].dtype, found[name].shape) == (expected[name].dtype, expected[name].shape), name
            assert torch.equal(found[name].view(torch.uint8), expected[name].view(torch.uint8)), name


def save_rough_model(name, folder, dtype):
    """Its values fill their type's precision, and its FFN has a zero row, a tiny row and an outlier."""
    source, generator = save_tiny_model(name, folder, dtype), torch.Generator().manual_seed(0)
    with edit_tensors(source) as tensors:
        for key, tensor in tensors.items():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 30)
            if ".0.mlp." in key and tensor.ndim == 2:
                tensor[3], tensor[4], tensor[5, 6] = 0, tensor[4] / 5000, -900
    return source


@pytest.mark.parametrize("quant", SETTINGS)
@pytest.mark.parametrize(
    ("dtype", "layers", "tp"),
    [(torch.bfloat16, "ffn", 1), (torch.float16, "ffn", 2), (torch.float32, "ffn", 1), (torch.bfloat16, "all", 2)],
)
def test_llama(quant, dtype, layers, tp, tmp_path):
    assert_equals_stock(save_rough_model("llama", tmp_path / "model", dtype), tmp_path, quant, layers, tp)


@pytest.mark.parametrize("quant", SETTINGS)
def test_gpt2(quant, tmp_path):
    assert_equals_stock(save_rough_model("gpt2", tmp_path / "model", torch.float32), tmp_path, quant, decoder="gpt")


@pytest.mark.skipif(not transformers.__version__.startswith("4."), reason="ModelOpt cannot export stacked experts")
def test_mixtral_in_fp8(tmp_path):
    source = save_rough_model("mixtral", tmp_path / "model", torch.bfloat16)
    assert_equals_stock(source, tmp_path, "fp8")


@pytest.mark.real_models
@pytest.mark.parametrize("quant", SETTINGS)
def test_smollm2(quant, tmp_path):
    assert_equals_stock(locate("HuggingFaceTB/SmolLM2-135M-Instruct").folder, tmp_path, quant)
