"""GEMM through cuBLAS, for many tokens. Quantized weights are first dequantized into a scratch matrix."""

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.float8_inputs import on_float8_cores
from trtkit.kernels.cuda.gemm.input_rounding import rounded_inputs
from trtkit.kernels.cuda.gemm.matrix import Matrix, matrix_rows, unshuffle
from trtkit.kernels.cuda.gemm.nibbles import PANEL_ROWS, dequantized_tile, matrix_panel
from trtkit.kernels.cuda.launch import await_inputs, card, ceil_div, launch
from trtkit.kernels.cuda.numerics import activate, dequantize

_BLOCK = 2048
_NIBBLE_ROWS, _NIBBLE_INPUTS = 16, 256


def suits_cublas(matrix: Matrix, tokens: int) -> bool:
    """Experts, and GEMMs on FP8 tensor cores, always stay with our own kernel."""
    if matrix.values.ndim == 3 or on_float8_cores(matrix):
        return False
    return tokens >= (matrix.path.cublas_tokens_with_tma if card().has_tma else matrix.path.cublas_tokens)


def cublas_gemm(
    x: torch.Tensor, matrix: Matrix, dtype: torch.dtype, routing_weights: torch.Tensor | None = None
) -> torch.Tensor:
    """[1, tokens, outputs]: `routing_weights * matrix(x)`."""
    x = rounded_inputs(x, matrix)
    values = matrix.values
    if matrix.format.quantized:
        values = (_dequantized if matrix.pack == 1 else _dequantized_nibbles)(matrix, x.dtype)
    if dtype == x.dtype:
        out = torch.nn.functional.linear(x, values, matrix.bias)
    elif x.is_cuda:  # routers and the head, which have no bias
        out = torch.mm(x, values.T, out_dtype=dtype)
    else:  # under Triton's interpreter: torch has no `out_dtype` on a CPU
        out = x.to(dtype) @ values.to(dtype).T
    if matrix.activation:
        out = _activated(out, matrix)
    if routing_weights is not None:
        out *= routing_weights.view(-1, 1)
    return out[None]


def _dequantized(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    out = matrix.values.new_empty((matrix.rows, matrix.inputs), dtype=dtype)
    launch(
        _dequantize_matrix,
        (matrix.rows, ceil_div(matrix.inputs, _BLOCK)),
        codes=matrix.values,
        scales=matrix.scales,
        out=out,
        ELEMENT=matrix.path.element,
        INPUTS=matrix.inputs,
        WIDTH=matrix.width,
        BLOCK=_BLOCK,
    )
    return out


def _dequantized_nibbles(matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    out = matrix.values.new_empty((matrix.rows, matrix.inputs), dtype=dtype)
    launch(
        _dequantize_nibbles,
        (ceil_div(matrix.rows, _NIBBLE_ROWS), ceil_div(matrix.inputs, _NIBBLE_INPUTS)),
        values=matrix.values,
        scales=matrix.scales,
        out=out,
        **matrix.group_arguments,
        ELEMENT=matrix.path.element,
        INPUTS=matrix.inputs,
        WIDTH=matrix.width,
        OUTPUTS=matrix.outputs,
        GATED=matrix.gated,
        ROWS=_NIBBLE_ROWS,
        STEP=_NIBBLE_INPUTS,
    )
    return out


def _activated(sums: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    out = sums.new_empty((len(sums), matrix.outputs))
    launch(
        _activate,
        (len(sums), ceil_div(matrix.outputs, _BLOCK)),
        sums=sums,
        out=out,
        OUTPUTS=matrix.outputs,
        ACTIVATION=matrix.activation,
        GATED=matrix.gated,
        BLOCK=_BLOCK,
    )
    return out


@triton.jit
def _dequantize_matrix(
    codes: tl.tensor,  # [rows, WIDTH], shuffled
    scales: tl.tensor,  # [rows]
    out: tl.tensor,  # [rows, INPUTS]
    ELEMENT: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: (rows, runs of `BLOCK` inputs). Only the store waits for the kernel before, which may still read `out`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    stored = tl.load(codes + row * WIDTH + columns, columns < WIDTH)
    values = dequantize(stored, ELEMENT, tl.float32, SM) * tl.load(scales + row)
    values = unshuffle(values.to(out.dtype.element_ty))
    await_inputs(SM)
    tl.store(out + row * INPUTS + columns, values, columns < INPUTS)


@triton.jit
def _dequantize_nibbles(
    values: tl.tensor,  # [rows, WIDTH]
    scales: tl.tensor,  # [rows]
    group_scales: tl.tensor,  # in panels
    zero_points: tl.tensor,  # likewise, or None
    out: tl.tensor,  # [rows, INPUTS]
    ELEMENT: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: (tiles of `ROWS` rows, runs of `STEP` inputs). As `_dequantize_matrix`, for 4-bit codes."""
    HALVES: tl.constexpr = 2 if GATED else 1
    first, start, index = tl.program_id(0) * (ROWS // HALVES), tl.program_id(1) * STEP, tl.arange(0, ROWS)
    rows = matrix_rows(first, OUTPUTS, GATED, ROWS, PANEL_ROWS)
    panels = matrix_panel(first, tl.arange(0, ROWS // PANEL_ROWS), 0, OUTPUTS, GATED)
    tile = dequantized_tile(
        values, group_scales, zero_points, rows, panels, start,
        ELEMENT, WIDTH, GROUP, GROUPS, STEP, INPUTS % STEP == 0, out.dtype.element_ty, SM,
    )  # fmt: skip
    tile = tile.to(tl.float32) * tl.load(scales + rows)[:, None]
    # Past the last output its row repeats, but not its group scales.
    outputs = first + index // (HALVES * PANEL_ROWS) * PANEL_ROWS + index % PANEL_ROWS
    columns = start + tl.arange(0, STEP)[None, :]
    await_inputs(SM)
    tl.store(
        out + rows.to(tl.int64)[:, None] * INPUTS + columns, tile, (outputs < OUTPUTS)[:, None] & (columns < INPUTS)
    )


@triton.jit
def _activate(
    sums: tl.tensor,  # [tokens, OUTPUTS], or with a gate [tokens, 2 * OUTPUTS]: the gate's, then the up projection's
    out: tl.tensor,  # [tokens, OUTPUTS]
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: (tokens, runs of `BLOCK` outputs). The part of the epilogue that cuBLAS cannot do."""
    await_inputs(SM)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums += token * (2 * OUTPUTS if GATED else OUTPUTS) + columns
    result = activate(tl.load(sums, columns < OUTPUTS).to(tl.float32), ACTIVATION)
    if GATED:
        result *= tl.load(sums + OUTPUTS, columns < OUTPUTS).to(tl.float32)
    tl.store(out + token * OUTPUTS + columns, result, columns < OUTPUTS)
