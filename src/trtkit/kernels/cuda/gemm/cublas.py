"""The product through cuBLAS, with 8-bit weights widened into a scratch matrix first."""

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.float8_inputs import on_float8_cores, round_to_float8
from trtkit.kernels.cuda.gemm.matrix import Matrix, unshuffle
from trtkit.kernels.cuda.launch import await_inputs, ceil_div, launch
from trtkit.kernels.cuda.numerics import activate, dequantize

_BLOCK = 2048
# From these numbers of tokens on, products go to cuBLAS. Widening 8-bit weights for it moves three bytes for each,
# which takes as long as multiplying by about 400 tokens.
_TOKENS_FLOAT = 65
_TOKENS_QUANTIZED = 1024


def suits_cublas(matrix: Matrix, tokens: int) -> bool:
    if matrix.values.ndim == 3 or on_float8_cores(matrix):
        return False
    return tokens >= (_TOKENS_FLOAT if matrix.scales is None else _TOKENS_QUANTIZED)


def cublas_gemm(
    x: torch.Tensor, matrix: Matrix, dtype: torch.dtype, routing_weights: torch.Tensor | None = None
) -> torch.Tensor:
    """[1, tokens, outputs]: `routing_weights * matrix(x)`."""
    x, values = round_to_float8(x, matrix.input_scale), matrix.values
    if matrix.scales is not None:
        values = x.new_empty((matrix.rows, matrix.inputs))
        grid = (matrix.rows, ceil_div(matrix.inputs, _BLOCK))
        launch(
            _dequantize_matrix, grid, matrix.values, matrix.scales, values,
            INPUTS=matrix.inputs, WIDTH=matrix.width, BLOCK=_BLOCK,
        )  # fmt: skip
    if dtype == x.dtype:
        out = torch.nn.functional.linear(x, values, matrix.bias)
    elif x.is_cuda:  # routers and the head, which have no bias
        out = torch.mm(x, values.T, out_dtype=dtype)
    else:  # beside Triton's interpreter, torch has no mixed product
        out = x.to(dtype) @ values.to(dtype).T
    if matrix.activation:
        sums, out = out, out.new_empty((len(x), matrix.outputs))
        launch(
            _activate, (len(x), ceil_div(matrix.outputs, _BLOCK)), sums, out,
            OUTPUTS=matrix.outputs, ACTIVATION=matrix.activation, GATED=matrix.gated, BLOCK=_BLOCK,
        )  # fmt: skip
    if routing_weights is not None:
        out *= routing_weights.view(-1, 1)
    return out[None]


@triton.jit
def _dequantize_matrix(
    codes: tl.tensor, scales: tl.tensor, out: tl.tensor,
    INPUTS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = dequantize(tl.load(codes + row * WIDTH + columns, columns < WIDTH), tl.float32, SM) * tl.load(scales + row)
    values = unshuffle(values.to(out.dtype.element_ty))
    await_inputs(SM)
    tl.store(out + row * INPUTS + columns, values, columns < INPUTS)


@triton.jit
def _activate(
    sums: tl.tensor, out: tl.tensor,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(SM)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums += token * (2 * OUTPUTS if GATED else OUTPUTS) + columns
    result = activate(tl.load(sums, columns < OUTPUTS).to(tl.float32), ACTIVATION)
    if GATED:
        result *= tl.load(sums + OUTPUTS, columns < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + columns, result, columns < OUTPUTS)
