"""A matrix on the device, and the steps that the GEMM and GEMV kernels share."""

from typing import Any

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.gemm.nibbles import PACK, Groups, in_panels
from trtkit.kernels.cuda.gemm.paths import GEMM_PATHS
from trtkit.kernels.cuda.numerics import activate
from trtkit.model.formats import WeightFormat

SHUFFLE_GROUP = tl.constexpr(64)  # consecutive codes of a row that are reordered among themselves


class Matrix:
    """`activation(x @ (values * scales).T + bias)`.

    A gated matrix holds the gate's rows and then the up projection's, and gives `activation(gate) * up`.
    """

    def __init__(
        self,
        values: torch.Tensor,
        weight_format: WeightFormat,
        scales: torch.Tensor | None = None,
        bias: torch.Tensor | None = None,
        activation: str = "",
        gated: bool = False,
        input_scale: float | None = None,
        groups: Groups | None = None,
    ) -> None:
        """`values` are [rows, inputs] or [experts, rows, inputs], and `scales` have one for each row.

        4-bit codes come with `groups`, as `nibbles.read_records` gives them.
        """
        assert (groups is not None) == (weight_format.bits == 4)
        self.format, self.path = weight_format, GEMM_PATHS[weight_format]
        self.rows, self.inputs = values.shape[-2], groups.inputs if groups else values.shape[-1]
        self.outputs = self.rows // 2 if gated else self.rows
        self.values = _shuffled(values) if weight_format.bits == 8 else values
        self.scales, self.bias, self.activation, self.gated = scales, bias, activation, gated
        self.input_scale = input_scale  # where the format quantizes activations
        self.pack = PACK.value if groups else 1  # weights in each element of `values`
        # What every kernel takes beside 4-bit codes.
        self.group_arguments: dict[str, Any] = {
            "group_scales": in_panels(groups.scales, gated) if groups else None,
            "zero_points": in_panels(groups.zero_points, gated) if groups and groups.zero_points is not None else None,
            "GROUP": groups.size if groups else 0,
            "GROUPS": groups.scales.shape[-1] if groups else 0,
        }

    @property
    def width(self) -> int:
        """The elements of a stored row, with its padding."""
        return self.values.shape[-1]

    def row_bytes(self, inputs: int) -> int:
        """Of the values for that many inputs."""
        return inputs * self.values.element_size() // self.pack


def _shuffled(codes: torch.Tensor) -> torch.Tensor:
    """8-bit codes in the order that tensor cores take them, padded to whole groups.

    In an MMA operand, four threads hold a row's 64 inputs, two at a time in turn. This puts each thread's 16 codes side
    by side, so that it loads them at once.
    """
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % SHUFFLE_GROUP.value))
    pairs = codes.view(torch.int16).view(-1, 8, 4)  # [groups, a thread's pairs, threads]
    return pairs.mT.contiguous().view(codes.dtype).view(codes.shape)


@triton.jit
def shuffle(tile: tl.tensor) -> tl.tensor:
    """Puts [rows, inputs] in the order of stored codes."""
    groups = tile.reshape(tile.shape[0], tile.shape[1] // SHUFFLE_GROUP, 8, 4, 2)
    return groups.permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def unshuffle(tile: tl.tensor) -> tl.tensor:
    """Puts [rows, inputs] of dequantized codes back in the inputs' order."""
    groups = tile.reshape(tile.shape[0], tile.shape[1] // SHUFFLE_GROUP, 4, 8, 2)
    return groups.permute(0, 1, 3, 2, 4).reshape(tile.shape)


@triton.jit
def matrix_rows(
    first: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """The `ROWS` rows that make the outputs from `first` on. Past the last output, its row repeats.

    In a gated matrix, `RUN` gate rows alternate with the `RUN` up rows of the same outputs.
    """
    index = tl.arange(0, ROWS)
    if GATED:
        outputs = tl.minimum(first + index // (2 * RUN) * RUN + index % RUN, OUTPUTS - 1)
        is_up = index // RUN % 2
        rows = outputs + is_up * OUTPUTS
    else:
        rows = tl.minimum(first + index, OUTPUTS - 1)
    return rows


@triton.jit
def by_row(table: tl.tensor, rows: tl.tensor, MISSING: tl.constexpr) -> tl.tensor:
    """Scales or biases as [rows, 1]. Kernels load them before their loop, so that the epilogue waits for nothing."""
    if table is None:
        found = tl.full((rows.shape[0], 1), MISSING, tl.float32)
    else:
        found = tl.load(table + rows).to(tl.float32)[:, None]
    return found


@triton.jit
def epilogue(
    sums: tl.tensor,  # [rows, tokens]
    scales: tl.tensor,  # this and `bias` are from `by_row`
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tensor:
    """Applies the rows' scales, the bias, the activation and the gate. Returns [outputs, tokens]."""
    sums = sums * scales + bias
    if GATED:
        pairs = sums.reshape(sums.shape[0] // (2 * RUN), 2, RUN, sums.shape[1]).permute(0, 2, 3, 1)
        gate, up = pairs.split()
        result = (activate(gate, ACTIVATION) * up).reshape(sums.shape[0] // 2, sums.shape[1])
    else:
        result = activate(sums, ACTIVATION)
    return result
