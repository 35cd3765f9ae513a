"""Other tools' 4-bit quantizers. Each rounds a float32 model's attention and FFN matrices, and returns their bits."""

import ctypes
from collections import Counter

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from peers.rows import cpu_has
from trtkit.progress import counted

GROUP_SIZE = 32  # with a 16-bit scale, 4.5 bits a weight


def matrices(model):
    """By name. Each expert is one."""
    for name, weight in model.model.layers.named_parameters():
        if weight.ndim > 1 and "router" not in name:
            yield from ((name, matrix) for matrix in weight.data.view(-1, *weight.shape[-2:]))


class InputSquares(TorchFunctionMode):
    """For each matrix's address: the sum of each input's squares, and the number of tokens."""

    def __init__(self):
        super().__init__()
        self.sums, self.tokens = Counter(), Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear:
            rows, address = args[0].flatten(0, -2), args[1].data_ptr()
            self.sums[address] += rows.square().sum(0)
            self.tokens[address] += len(rows)
        return function(*args, **kwargs or {})


def ggml_type(file_type, name, layers):
    """llama-quantize's choice, for a model without grouped queries. Q4_K_M widens two matrices in half the layers."""
    if file_type != "Q4_K_M":
        return file_type
    layer, eighth = int(name.split(".")[0]), layers // 8
    has_more_bits = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
    return "Q6_K" if has_more_bits and name.endswith(("v_proj.weight", "down_proj.weight")) else "Q4_K"


@torch.no_grad()
def importance_matrix(model, calibration):
    """For each matrix, each input's mean square, as llama-imatrix gathers it."""
    with InputSquares() as squares:
        for window in counted(calibration, "Gathering the importance matrix", len(calibration)):
            model.model(torch.tensor([window]), use_cache=False)
    places = [(weight.data_ptr(), weight.shape[1]) for _, weight in matrices(model)]
    return [squares.sums[at] / squares.tokens[at] if squares.tokens[at] else torch.ones(size) for at, size in places]


def llama_cpp(model, calibration, *, library, file_type, cache):
    """ggml's own quantizer. The file `cache` keeps the importance matrix."""
    import gguf

    if not cache.exists():
        torch.save(importance_matrix(model, calibration), cache)
    quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    stored = count = 0
    for (name, weight), importance in zip(matrices(model), torch.load(cache), strict=True):
        kind = gguf.GGMLQuantizationType[ggml_type(file_type, name, len(model.model.layers))]
        (block_size, block_bytes), (rows, columns) = gguf.GGML_QUANT_SIZES[kind], weight.shape
        if columns % block_size:
            raise SystemExit(f"{file_type} needs widths that are multiples of {block_size}, and one is {columns}.")
        blocks = np.empty((rows, columns // block_size * block_bytes), np.uint8)
        quantize(kind, weight.data_ptr(), blocks.ctypes.data, 0, rows, columns, importance.data_ptr())
        weight.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
        stored, count = stored + blocks.nbytes, count + weight.numel()
    return 8 * stored / count


def llm_compressor_gptq(model, calibration, *, tokenizer):
    """With its activation order, and its search for scales."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP_SIZE, "observer": "mse"}
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=Dataset.from_list([{"input_ids": x, "attention_mask": [1] * len(x)} for x in calibration]),
        recipe=GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]),
        max_seq_length=len(calibration[0]),
        num_calibration_samples=len(calibration),
    )
    return 4 + 16 / GROUP_SIZE


def auto_round(model, calibration, *, tokenizer):
    from auto_round import AutoRound

    rounder = AutoRound(
        model,
        tokenizer,
        scheme="W4A16",
        group_size=GROUP_SIZE,
        dataset=[torch.tensor([window]) for window in calibration],
        nsamples=len(calibration),
        seqlen=len(calibration[0]),
        amp=torch.cuda.is_available() or cpu_has("bf16"),
        device_map="cuda" if torch.cuda.is_available() else "cpu",
    )
    rounder.quantize()
    return 4 + 16 / GROUP_SIZE
