"""The model that an engine or a Hugging Face export really holds, as a function from tokens to logits."""

import json
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np
import torch
from safetensors.torch import load_file

from support.plain_ops import plain_logits
from tensorrt_llm.models import placement, unshuffle
from trtkit.model.layout import stack_shape
from trtkit.model.weights import Weight, inventory


def engine_weights(folder):
    """The padded spec, and its weights with the ranks merged."""
    spec, placed = placement(folder, json.loads((folder / "config.json").read_text())["pretrained_config"])
    ranks = [load_file(folder / f"rank{rank}.engine") for rank in range(len(placed.shapes))]
    weights = {}
    for name, info in inventory(spec).items():
        values = np.zeros(stack_shape(info), np.float32)
        for piece in placed.pieces[name]:
            rows, input_scale = _dequantized(ranks[piece.rank], piece.tensor)
            for matrix in piece.matrices:
                first = piece.stored_row(matrix, piece.rows.start)
                block = rows.reshape(-1, len(piece.columns))[first : first + len(piece.rows)]
                values[matrix, piece.rows.start : piece.rows.stop, piece.columns.start : piece.columns.stop] = block
        weights[name] = Weight(values.reshape(info.shape), input_scale=input_scale)
    return spec, weights


def _dequantized(tensors, name):
    module, values = name.removesuffix(".weight"), tensors[name]
    if values.dtype == torch.int8:
        return (unshuffle(values).mT * tensors[f"{module}.per_channel_scale"].float()[..., None]).numpy(), None
    if values.dtype == torch.float8_e4m3fn:
        values = values.float() * tensors[f"{module}.weights_scaling_factor"][..., None]
        return values.numpy(), tensors[f"{module}.activation_scaling_factor"].item()
    return values.float().numpy(), None


def engine_model(folder, windows):
    """An engine knows no windows of its own."""
    spec, weights = engine_weights(folder)
    windows = [(windows or [0])[layer % len(windows or [0])] for layer in range(spec.layers)]
    if spec.window_rope:  # but it does know which layers rotate differently
        windows = [window * bool(spec.window(layer)) for layer, window in enumerate(windows)]
    return lambda tokens: plain_logits(replace(spec, windows=tuple(windows)), weights, tokens)


def exported_model(folder):
    """transformers, holding what the PyTorch backend would load. It does not round activations."""
    import transformers

    tensors, fields = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    if fields.pop("quantization_config", None):
        quantization = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 2]:
            _dequantize_module(tensors, name.removesuffix(".weight"), quantization)
    assert all(tensor.element_size() > 1 for tensor in tensors.values())
    config = transformers.AutoConfig.for_model(**fields)
    model, loading = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert type(model).__name__ == fields["architectures"][0] and not any(loading.values()), loading
    return torch.no_grad()(lambda tokens: model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy())


def _dequantize_module(tensors, module, quantization):
    weight = tensors[f"{module}.weight"]
    if any(fnmatchcase(module, pattern) for pattern in quantization["exclude_modules"]):
        return
    assert module != "lm_head"
    if quantization["quant_algo"] == "W8A16":
        assert weight.dtype == torch.int8 and f"{module}.bias" not in tensors, "the bias would be dropped"
    else:
        assert quantization["quant_algo"] == "FP8" and weight.dtype == torch.float8_e4m3fn
        assert tensors.pop(f"{module}.input_scale").shape == (), "without it, activations are still rounded"
    tensors[f"{module}.weight"] = weight.float() * tensors.pop(f"{module}.weight_scale").reshape(-1, 1)
