"""ModelOpt's own route: load the whole model, and quantize its FFN in place."""

import modelopt
import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers
from modelopt.torch.quantization.plugins import huggingface
from modelopt.torch.quantization.qtensor import nvfp4_tensor
from packaging.version import Version

# Those that TensorRT-LLM pins: 0.37 and 0.42.
OLD_MODELOPT = Version(modelopt.__version__) < Version("0.43")

# ModelOpt 0.37 asks for the GPU's generation before it packs NVFP4, even where there is none.
nvfp4_tensor.fp4_compatible = lambda: False
# It also calibrates every expert on every token. Today's ModelOpt takes the tokens that are routed to it, as we do.
if hasattr(huggingface, "_QuantMoeSparseMoe"):
    del huggingface._QuantMoeSparseMoe.forward

_FP8 = {"num_bits": (4, 3), "axis": None, "enable": True}
_INT8 = {"num_bits": 8, "axis": 0, "enable": True}
_NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}, "enable": True}
QUANTIZERS = {
    "int8": {"weight": _INT8},
    "fp8": {"weight": _FP8},
    "fp8-w8a8": {"weight": _FP8, "input": _FP8},
    "int4": {"weight": {"num_bits": 4, "block_sizes": {-1: 128, "type": "static"}, "enable": True}},
    "int4-g64": {"weight": {"num_bits": 4, "block_sizes": {-1: 64, "type": "static"}, "enable": True}},
    "nvfp4": {"weight": _NVFP4},
    "nvfp4-w4a4": {"weight": _NVFP4, "input": _NVFP4},
}


def skip_unexportable_experts(name):
    if name in ("mixtral", "qwen3_moe") and OLD_MODELOPT and not transformers.__version__.startswith("4."):
        pytest.skip("this ModelOpt cannot export transformers 5's stacked experts")


def stock_quantized(source, quant, windows=(), dtype="auto", others=None):
    """`others` gives the modules that match a pattern a format too, or another one."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).eval()
    formats = {"*mlp*": quant, "*block_sparse_moe*": quant} | (others or {})
    settings = {
        f"{pattern}{kind}_quantizer*": dict(quantizer)
        for pattern, name in formats.items()
        for kind, quantizer in QUANTIZERS[name].items()
    }
    settings |= {pattern: {"enable": False} for pattern in ("*router*", "*.gate.*", "*shared_expert_gate*")}

    def run(model):
        for window in windows:
            model(torch.tensor([window]))

    config = {"quant_cfg": {"default": {"enable": False}} | settings, "algorithm": "max"}
    return mtq.quantize(model, config, run if windows else None)
