"""The FP8 activations of a W8A8 model: as codes for FP8 tensor cores, or rounded in their own type for the rest."""

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.matrix import Matrix, shuffle
from trtkit.kernels.cuda.launch import await_inputs, card, ceil_div, launch
from trtkit.kernels.cuda.numerics import nearest_float8, quantize

_BLOCK = 1024


def on_float8_cores(matrix: Matrix) -> bool:
    return bool(matrix.input_scale) and card().has_float8


def quantize_inputs(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Codes in the order and width of the matrix's own. A dot product is the same in any order that both share."""
    codes = x.new_empty((len(x), matrix.width), dtype=torch.uint8)
    launch(
        _quantize_inputs, (len(x), ceil_div(matrix.width, _BLOCK)), x, codes, matrix.input_scale,
        INPUTS=matrix.inputs, WIDTH=matrix.width, BLOCK=_BLOCK, num_warps=2,
    )  # fmt: skip
    return codes.view(torch.float8_e4m3fn)


@triton.jit
def _quantize_inputs(
    x: tl.tensor, codes: tl.tensor, scale: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(SM)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    scaled = tl.load(x + row * INPUTS + columns, columns < INPUTS, other=0.0).to(tl.float32) / scale
    tl.store(codes + row * WIDTH + columns, shuffle(quantize(scaled, tl.uint8)), columns < WIDTH)


def round_to_float8(values: torch.Tensor, scale: float | None) -> torch.Tensor:
    """The nearest multiples of `scale` by an e4m3 number. Without a scale, the values as they are."""
    if not scale:
        return values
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
