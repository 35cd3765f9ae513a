"""Simulates FP8 activations, so that a W8A8 model's accuracy can be measured. It gains no speed."""

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.launch import await_inputs, ceil_div, launch
from trtkit.kernels.cuda.numerics import nearest_float8

_BLOCK = 1024


def round_to_float8(values: torch.Tensor, scale: float) -> torch.Tensor:
    """The nearest multiples of `scale` by an e4m3 number."""
    out, count = torch.empty_like(values), values.numel()
    launch(_round_to_float8, (ceil_div(count, _BLOCK),), values, out, scale, count, BLOCK=_BLOCK)
    return out


@triton.jit(do_not_specialize=["count"])
def _round_to_float8(
    values: tl.tensor, out: tl.tensor, scale: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr, SM: tl.constexpr
) -> None:
    await_inputs(SM)
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(values + places, places < count).to(tl.float32) / scale
    tl.store(out + places, nearest_float8(scaled) * scale, places < count)
