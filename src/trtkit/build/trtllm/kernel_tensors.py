"""A quantized module's parameters in an engine, laid out as its kernel reads them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import BFLOAT16, FLOAT8, FLOAT_FORMATS, pack_nibbles
from trtkit.model.weights import Weight

if TYPE_CHECKING:
    from torch import Tensor

Arrays = dict[str, NDArray[Any]]
_OF_THE_INPUT = ("activation_scaling_factor", "activation_global_scaling_factor")  # which all experts share
_SWIZZLED_ROWS = 128


def kernel_tensors(matrices: Iterable[Weight], dtype: str, *, routed: bool) -> dict[str, Tensor]:
    """`matrices` is the module's one, or its experts'. `dtype` is the model's."""
    import torch

    each, element = [], ""
    for matrix in matrices:
        element = matrix.format.element
        each.append(_LAYOUTS[element](matrix, FLOAT_FORMATS[dtype].dtype))
    tensors = {
        name: as_torch(np.stack([x[name] for x in each]) if routed and name not in _OF_THE_INPUT else each[0][name])
        for name in each[0]
    }
    if element in ("int8", "int4"):  # it orders a stack of experts otherwise than a single matrix
        kind = torch.int8 if element == "int8" else torch.quint4x2
        shuffled = torch.ops.trtllm.preprocess_weights_for_mixed_gemm(tensors["weight"], kind, torch.float16)
        tensors["weight"] = shuffled if element == "int8" else shuffled.view(getattr(torch, dtype))
    if element == "fp4":
        scales = tensors["weights_block_scaling_factor"]
        swizzled = torch.ops.trtllm.block_scale_interleave(scales.view(torch.uint8)).view(scales.dtype)
        rows = -(-scales.shape[-2] // _SWIZZLED_ROWS) * _SWIZZLED_ROWS
        tensors["weights_block_scaling_factor_interleaved"] = swizzled.reshape(*scales.shape[:-2], rows, -1)
        if routed:
            del tensors["weights_global_scaling_factor"]
            tensors["alpha"] = tensors["alpha"].flatten()
    return tensors


def as_torch(array: NDArray[Any]) -> Tensor:
    import torch

    array = np.require(array, requirements=["C", "W"])
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if array.dtype == FLOAT8:
        return torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(array)


def _int8(matrix: Weight, floats: np.dtype[Any]) -> Arrays:
    assert matrix.scales is not None
    return {"weight": matrix.values.T, "per_channel_scale": matrix.scales.astype(floats)}


def _int4(matrix: Weight, floats: np.dtype[Any]) -> Arrays:
    """The kernel computes code x scale + zero."""
    assert matrix.group_scales is not None
    scales = matrix.group_scales.T.astype(floats)
    arrays = {"weight": pack_nibbles(matrix.values, 0).view(np.int8).T, "weights_scaling_factor": scales}
    if matrix.zero_points is not None:
        arrays["zero"] = (-matrix.zero_points.T * scales.astype(np.float32)).astype(floats)
    if matrix.input_factors is not None:
        arrays["prequant_scaling_factor"] = matrix.input_factors[None].astype(floats)
    return arrays


def _fp8(matrix: Weight, floats: np.dtype[Any]) -> Arrays:
    assert matrix.scales is not None
    input_scale, scale = np.array([matrix.input_scale], np.float32), matrix.scales.max(keepdims=True)
    # Where fused matrices came with a scale each, the largest holds them all, as in TensorRT-LLM's own converters.
    is_shared = (matrix.scales == scale).all()
    return {
        "weight": matrix.values if is_shared else (matrix.dequantized() / scale).astype(FLOAT8),
        "weights_scaling_factor": scale,
        "activation_scaling_factor": input_scale,
    }


def _nvfp4(matrix: Weight, floats: np.dtype[Any]) -> Arrays:
    assert matrix.scales is not None and matrix.group_scales is not None
    input_scale = np.array([matrix.input_scale], np.float32)
    return {
        "weight": pack_nibbles(matrix.values, 1),
        "weights_block_scaling_factor": matrix.group_scales.astype(FLOAT8),
        "weights_global_scaling_factor": matrix.scales[:1],
        "activation_global_scaling_factor": input_scale,
        "alpha": matrix.scales[:1] * input_scale,
    }


_LAYOUTS: dict[str, Callable[[Weight, np.dtype[Any]], Arrays]] = {
    "int8": _int8, "int4": _int4, "fp8": _fp8, "fp4": _nvfp4,
}  # fmt: skip
