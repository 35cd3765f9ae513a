"""Other tools' 4-bit quantizers. Each rounds a float32 model's attention and FFN matrices, and returns their bits."""

import ctypes

import numpy as np
import torch

GROUP_SIZE = 32  # with a 16-bit scale, 4.5 bits a weight


def matrices(model):
    return [module for module in model.model.layers.modules() if isinstance(module, torch.nn.Linear)]


def llama_cpp(model, calibration, *, library, type_name):
    """ggml's own quantizer. Its importance matrix is each input's mean square, as llama-imatrix gathers it."""
    import gguf

    squares = dict.fromkeys(matrices(model), 0)

    def gather(linear, inputs):
        squares[linear] += inputs[0].square().mean((0, 1))

    hooks = [linear.register_forward_pre_hook(gather) for linear in squares]
    with torch.no_grad():
        for window in calibration:
            model.model(torch.tensor([window]), use_cache=False)
    for hook in hooks:
        hook.remove()

    quantize = ctypes.CDLL(str(library)).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3, ctypes.c_void_p]
    kind = gguf.GGMLQuantizationType[type_name]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    for linear, total in squares.items():
        (rows, columns), importance = linear.weight.shape, total / len(calibration)
        if columns % block_size:
            raise SystemExit(f"{type_name} needs widths that are multiples of {block_size}, and one is {columns}.")
        blocks = np.empty((rows, columns // block_size * block_bytes), np.uint8)
        quantize(kind, linear.weight.data_ptr(), blocks.ctypes.data, 0, rows, columns, importance.data_ptr())
        linear.weight.data = torch.from_numpy(gguf.dequantize(blocks, kind))
    return 8 * block_bytes / block_size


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
        amp=False,
        device_map="cuda" if torch.cuda.is_available() else "cpu",
    )
    rounder.quantize()
    return 4 + 16 / GROUP_SIZE
