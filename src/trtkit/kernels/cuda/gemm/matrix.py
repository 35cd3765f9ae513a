"""A matrix on the device, and the steps that every form of product shares."""

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.numerics import activate

GROUP = tl.constexpr(64)


class Matrix:
    """`activation(rows @ (values * scales).T + bias)`.

    A gated matrix holds the gate's rows and then the up projection's, and gives `activation(gate) * up`.
    """

    def __init__(
        self,
        values: torch.Tensor,
        scales: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        activation: str = "",
        gated: bool = False,
        input_scale: float | None = None,
    ) -> None:
        """`values` are [rows, inputs] or [experts, rows, inputs]."""
        self.rows, self.inputs = values.shape[-2:]
        self.outputs = self.rows // 2 if gated else self.rows
        self.values = values if scales is None else _shuffled(values)
        self.scales, self.bias, self.activation, self.gated = scales, bias, activation, gated
        self.input_scale = input_scale  # with which its input must first be rounded to FP8

    @property
    def width(self) -> int:
        """Of a stored row."""
        return self.values.shape[-1]


def _shuffled(codes: torch.Tensor) -> torch.Tensor:
    """Codes in the order that tensor cores take them, padded to whole groups.

    Four threads share a row's group of 64 inputs, taking turns at pairs. This puts each one's 16 codes side by side.
    """
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % GROUP.value))
    return codes.view(torch.int16).view(-1, 8, 4).mT.contiguous().view(codes.dtype).view(codes.shape)


@triton.jit
def shuffle(tile: tl.tensor) -> tl.tensor:
    """[rows, inputs], in the order of stored codes."""
    groups = tile.reshape(tile.shape[0], tile.shape[1] // GROUP, 8, 4, 2)
    return groups.permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def unshuffle(tile: tl.tensor) -> tl.tensor:
    """[rows, inputs] of widened codes, back in the inputs' order."""
    groups = tile.reshape(tile.shape[0], tile.shape[1] // GROUP, 4, 8, 2)
    return groups.permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def matrix_rows(
    first: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """The rows that make the outputs from `first` on. Gate and up rows alternate in runs."""
    index = tl.arange(0, ROWS)
    if GATED:
        rows = tl.minimum(first + index // (2 * RUN) * RUN + index % RUN, OUTPUTS - 1) + index // RUN % 2 * OUTPUTS
    else:
        rows = tl.minimum(first + index, OUTPUTS - 1)
    return rows


@triton.jit
def epilogue(
    sums: tl.tensor,
    rows: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    adds_bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """[outputs, tokens], from the raw sums [rows, tokens] of `matrix_rows`."""
    if scales is not None:
        sums *= tl.load(scales + rows)[:, None]
    if bias is not None:
        sums += tl.where(adds_bias, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
    if GATED:
        pairs = sums.reshape(sums.shape[0] // (2 * RUN), 2, RUN, sums.shape[1]).permute(0, 2, 3, 1)
        gate, up = pairs.split()
        result = (activate(gate, ACTIVATION) * up).reshape(sums.shape[0] // 2, sums.shape[1])
    else:
        result = activate(sums, ACTIVATION)
    return result
