"""Quantized activations for 16-bit arithmetic: rounded as their format would, and left in their own type."""

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.matrix import Matrix
from trtkit.kernels.cuda.launch import await_inputs, ceil_div, launch
from trtkit.kernels.cuda.numerics import nearest_float4, nearest_float8
from trtkit.model.formats import NVFP4

_BLOCK = 1024


def rounded_inputs(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """What the matrix multiplies where FP8 tensor cores are not used."""
    if not matrix.format.quantizes_activations:
        return x
    return {"fp8": round_to_float8, "nvfp4": round_to_nvfp4}[matrix.format.activations](x, matrix.input_scale)


def round_to_float8(values: torch.Tensor, scale: float | None) -> torch.Tensor:
    """Each value becomes the nearest e4m3 number times `scale`, in its own type."""
    assert scale is not None
    out, count = torch.empty_like(values), values.numel()
    launch(_round_to_float8, (ceil_div(count, _BLOCK),), values, out, scale, count, BLOCK=_BLOCK)
    return out


@triton.jit(do_not_specialize=["count"])
def _round_to_float8(
    values: tl.tensor, out: tl.tensor, scale: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, SM: tl.constexpr
) -> None:
    """Grid: runs of `BLOCK` values of a flat tensor. Quantizes and dequantizes in one pass."""
    await_inputs(SM)
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(values + offsets, offsets < count).to(tl.float32) / scale
    tl.store(out + offsets, nearest_float8(scaled) * scale, offsets < count)


def round_to_nvfp4(values: torch.Tensor, scale: float | None) -> torch.Tensor:
    """Each value becomes the nearest e2m1 number times its group's e4m3 scale times `scale`, in its own type."""
    assert scale is not None and values.shape[-1] % NVFP4.group_size == 0
    out, groups, size = torch.empty_like(values), values.numel() // NVFP4.group_size, NVFP4.group_size
    grid = (ceil_div(values.numel(), _BLOCK),)
    launch(_round_to_nvfp4, grid, values, out, scale, groups, GROUP=size, GROUPS=_BLOCK // size)
    return out


@triton.jit(do_not_specialize=["count"])
def _round_to_nvfp4(
    values: tl.tensor,  # [count, GROUP]
    out: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: runs of `GROUPS` groups. A group's scale takes its amax to 6. Where that rounds to zero, so does it."""
    await_inputs(SM)
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    offsets = groups * GROUP + tl.arange(0, GROUP)[None, :]
    x = tl.load(values + offsets, groups < count, other=0.0).to(tl.float32)
    scales = nearest_float8(tl.max(tl.abs(x), 1, keep_dims=True) / (6 * scale)) * scale
    tl.store(out + offsets, nearest_float4(x / tl.where(scales > 0, scales, 1.0)) * scales, groups < count)
