"""A float32 copy of a Hugging Face folder, with the rounded weights of its checkpoint, for transformers to load.

Nothing here reads a checkpoint through trtkit: codes and scales are taken from the files as ModelOpt lays them out.
"""

import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from trtkit.convert.huggingface import HuggingFaceModel
from trtkit.model.weights import inventory
from trtkit.storage.source import locate

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The norm of the error over that of normal values, with a little room. Unrelated matrices are at 1.4.
_ROUNDING = {torch.int8: 0.012, torch.float8_e4m3fn: 0.035, torch.uint8: 0.15}


def stored_tensors(folder):
    return {name: x for file in folder.glob("model*.safetensors") for name, x in load_file(file).items()}


def save_twin(source, rounded, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors = stored_tensors(source) | {name: x.contiguous() for name, x in rounded.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def int8_ffn(source):
    """For a family, whose checkpoint has another layout: its FFN, rounded here. trtkit only names the tensors."""
    model, tensors, rounded = HuggingFaceModel(locate(source)), stored_tensors(source), {}
    weights = inventory(model.spec)
    for (name, _), runs in model.runs.items():
        for run in runs if weights[name].role == "ffn" else ():
            values = tensors[run.tensor.name].float()
            scales = values.abs().amax(-2 if run.conv1d else -1, keepdim=True) / 127
            rounded[run.tensor.name] = (values / scales).round() * scales
    return rounded


def rounded_tensors(source, checkpoint):
    """The quantized ones, as the source names and shapes them. All others must be the source's, bit for bit."""
    stored, rounded = stored_tensors(checkpoint), {}
    for name, original in stored_tensors(source).items():
        if name in stored and stored[name].dtype == original.dtype:
            assert torch.equal(stored[name], original), f"{name} has changed"
            continue
        names = [name] if name in stored else _experts_of(name, stored)
        assert names, f"{name} is missing"
        values = torch.cat([_dequantized(x, stored) for x in names])
        if name not in stored:
            values = values.view(len(original), -1, values.shape[-1])
        errors = {
            x: float((x - original).norm() / original.float().norm())
            for x in (values, values.mT)
            if x.shape == original.shape
        }
        rounded[name] = min(errors, key=errors.get)
        assert errors[rounded[name]] < _ROUNDING[stored[names[0]].dtype], f"{name} is not its source, rounded"
    return rounded


def _experts_of(stack, stored):
    """Those that a stack was split into, in the order of its rows."""
    holder, _, leaf = stack.removesuffix(".weight").rpartition(".")
    own = {"gate_up_proj": "(gate|up)_proj", "input_linear": "(gate|up)_proj", "output_linear": "down_proj"}
    pattern = re.compile(rf"{re.escape(holder)}(?:\.experts)?\.(\d+)\.{own.get(leaf, leaf)}\.weight")
    matches = filter(None, map(pattern.fullmatch, stored))
    return [x[0] for x in sorted(matches, key=lambda x: (int(x[1]), x[0]))]


def _dequantized(name, stored):
    """[out, in], or a stack of them."""
    codes, is_batched = stored[name], f"{name}_weight_scale" in stored
    prefix = f"{name}_" if is_batched else name.removesuffix(".weight") + "."
    scales = stored[f"{prefix}weight_scale"].float()
    if is_batched:
        codes, scales = codes.mT, scales.mT if scales.ndim == 3 else scales
    if codes.dtype != torch.uint8:
        return codes.float() * scales[..., None]
    low, high = (codes & 15).long(), (codes >> 4).long()
    if (outer := stored.get(f"{prefix}weight_scale_2")) is None:  # INT4 pairs rows, in two's complement
        values = (torch.stack([low, high], -2).flatten(-3, -2) + 8) % 16 - 8
    else:  # NVFP4 pairs columns, and a code's top bit is its sign
        values, scales = torch.cat([_FP4, -_FP4])[torch.stack([low, high], -1).flatten(-2)], scales * outer
    return values * scales.repeat_interleave(values.shape[-1] // scales.shape[-1], -1)
