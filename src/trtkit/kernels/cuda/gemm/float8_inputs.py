"""The FP8 activations of a W8A8 model, as codes for FP8 tensor cores."""

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.matrix import Matrix, shuffle
from trtkit.kernels.cuda.launch import await_inputs, card, ceil_div, launch
from trtkit.kernels.cuda.numerics import quantize

_BLOCK = 1024


def on_float8_cores(matrix: Matrix) -> bool:
    return matrix.path.fp8_inputs and card().has_float8


def quantize_inputs(x: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    """Codes that are shuffled and padded as the matrix's are. A dot product is the same in any order that both use."""
    codes = x.new_empty((len(x), matrix.width), dtype=torch.uint8)
    launch(
        _quantize_inputs,
        (len(x), ceil_div(matrix.width, _BLOCK)),
        x=x,
        codes=codes,
        scale=matrix.input_scale,
        INPUTS=matrix.inputs,
        WIDTH=matrix.width,
        BLOCK=_BLOCK,
        num_warps=2,
    )
    return codes.view(torch.float8_e4m3fn)


@triton.jit
def _quantize_inputs(
    x: tl.tensor,  # [tokens, INPUTS]
    codes: tl.tensor,  # [tokens, WIDTH]
    scale: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: (tokens, runs of `BLOCK` inputs). Static quantization to e4m3, with one scale for the whole tensor."""
    await_inputs(SM)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    scaled = tl.load(x + row * INPUTS + columns, columns < INPUTS, other=0.0).to(tl.float32) / scale
    tl.store(codes + row * WIDTH + columns, shuffle(quantize(scaled, "e4m3")), columns < WIDTH)
