"""ModelOpt's own route: load the whole model, and quantize its FFN in place."""

import modelopt.torch.quantization as mtq
import torch
import transformers

_FP8 = {"num_bits": (4, 3), "axis": None, "enable": True}
_QUANTIZERS = {
    "int8": {"weight": {"num_bits": 8, "axis": 0, "enable": True}},
    "fp8-w8a8": {"weight": _FP8, "input": _FP8},
}


def stock_quantized(source, quant, windows=(), dtype="auto"):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).eval()
    blocks = ("mlp", "block_sparse_moe")
    settings = {f"*{block}*{kind}_quantizer*": x for kind, x in _QUANTIZERS[quant].items() for block in blocks}
    settings |= {pattern: {"enable": False} for pattern in ("*router*", "*.gate.*", "*shared_expert_gate*")}

    def run(model):
        for window in windows:
            model(torch.tensor([window]))

    return mtq.quantize(model, {"quant_cfg": {"default": {"enable": False}} | settings, "algorithm": "max"}, run)
