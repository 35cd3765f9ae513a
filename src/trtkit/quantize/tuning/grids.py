"""The values that each format's codes and scales can take, and the kernels that round a tile to them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from trtkit.model.formats import WeightFormat

Floats = NDArray[np.float32]

_jit: Any = numba.njit(nogil=True, fastmath={"contract", "nnan", "ninf", "nsz"}, error_model="numpy")
_EXPONENT_BITS = 0x7F800000


class Grid(NamedTuple):
    """Floating-point numbers. Integers are those whose step never grows."""

    lowest: float
    highest: float
    least_step: float
    relative_step: float = 0.0  # of the power of two below a value

    def packed(self) -> Floats:
        return np.array(self, np.float32)


@dataclass(frozen=True)
class Grids:
    codes: Grid
    top: float  # what the largest weight under a row's or a tensor's scale is divided to
    group_scales: Grid | None = None
    peak_codes: tuple[float, ...] = ()  # a group's scale is chosen among those that take its largest weight to these
    usual_peak_code: float = 1.0


_E4M3 = Grid(-448, 448, 2**-9, 2**-3)
_GRIDS = {
    "int8": Grids(Grid(-127, 127, 1), 127),
    "fp8": Grids(_E4M3, 448),
    # A negative scale lets a positive peak have the code -8. Scales are exact in both float16 and bfloat16.
    "int4": Grids(
        Grid(-8, 7, 1),
        1,
        Grid(-65280, 65280, 2**-24, 2**-7),
        (*np.linspace(-6.6, -9.6, 20), *np.linspace(6.2, 8.4, 12)),
        -8,
    ),
    # Half of e4m3's range stays free, for scales that take a peak to 3 or 4 instead of to 6.
    "fp4": Grids(Grid(-6, 6, 0.5, 0.5), 3 * 448, _E4M3._replace(lowest=0), (*np.geomspace(2.9, 7.6, 32),), 6),
}


def grids_of(weight_format: WeightFormat) -> Grids:
    return _GRIDS[weight_format.element]


@_jit
def _nearest(value: Any, lowest: Any, highest: Any, least_step: Any, relative_step: Any) -> Any:
    power = np.int32(np.float32(value).view(np.int32) & _EXPONENT_BITS).view(np.float32)
    step = max(power * relative_step, least_step)
    return min(max(np.rint(value / step) * step, lowest), highest)


@_jit
def nearest(values: Floats, grid: Floats) -> Floats:
    """Of a vector."""
    rounded = np.empty_like(values)
    for index in range(len(values)):
        rounded[index] = _nearest(values[index], grid[0], grid[1], grid[2], grid[3])
    return rounded


@_jit
def _take_up_rows(targets: Floats, errors: Floats, row_feedback: Floats, row: int) -> None:
    target = targets[row]
    for earlier in range(row):
        share, error = row_feedback[row, earlier], errors[earlier]
        if share != 0:
            for column in range(len(target)):
                target[column] += share * error[column]


@_jit
def round_tile(
    targets: Floats, errors: Floats, row_feedback: Floats, column_feedback: Floats, grid: Floats, codes: Floats
) -> None:
    """Fills `codes`, and subtracts them from `errors`. `targets` have taken up the errors of all earlier tiles."""
    rows, columns = targets.shape
    to_later = np.ascontiguousarray(np.tril(column_feedback, -1).T)
    wanted = np.empty(columns, np.float32)
    for row in range(rows):
        _take_up_rows(targets, errors, row_feedback, row)
        wanted[:] = targets[row]
        for column in range(columns):
            code = _nearest(wanted[column], grid[0], grid[1], grid[2], grid[3])
            codes[row, column] = code
            errors[row, column] -= code
            error, shares = targets[row, column] - code, to_later[column]
            for later in range(columns):
                wanted[later] += error * shares[later]


@_jit
def round_groups(
    targets: Floats,
    errors: Floats,
    row_feedback: Floats,
    column_feedback: Floats,
    grid: Floats,
    codes: Floats,
    column_costs: Floats,
    peak_codes: Floats,
    scale_grid: Floats,
    scales: Floats,
) -> None:
    """`round_tile` where each row is a group. It is rounded with every candidate scale, and the cheapest is kept."""
    rows, columns = targets.shape
    count = len(peak_codes)
    lowest, highest, least_step, relative_step = grid[0], grid[1], grid[2], grid[3]
    # The candidates lie along the last axis, so that each is a SIMD lane.
    tried, missed = np.empty((columns, count), np.float32), np.empty((columns, count), np.float32)
    candidates, costs, wanted = np.empty(count, np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    for row in range(rows):
        _take_up_rows(targets, errors, row_feedback, row)
        peak = np.float32(0)
        for value in targets[row]:
            if abs(value) > abs(peak):
                peak = value
        if scale_grid[0] == 0:
            peak = abs(peak)
        for lane in range(count):
            scale = _nearest(peak / peak_codes[lane], scale_grid[0], scale_grid[1], scale_grid[2], scale_grid[3])
            candidates[lane], costs[lane] = scale if scale != 0 else scale_grid[2], 0
        for column in range(columns):
            target, shares, cost = targets[row, column], column_feedback[column], column_costs[column]
            for lane in range(count):
                wanted[lane] = target
            in_fours = column - column % 4  # four at a time keeps the sums in registers
            for at in range(0, in_fours, 4):
                first, second, third, fourth = shares[at], shares[at + 1], shares[at + 2], shares[at + 3]
                for lane in range(count):
                    pair = first * missed[at, lane] + second * missed[at + 1, lane]
                    wanted[lane] += pair + third * missed[at + 2, lane] + fourth * missed[at + 3, lane]
            for at in range(in_fours, column):
                share = shares[at]
                for lane in range(count):
                    wanted[lane] += share * missed[at, lane]
            for lane in range(count):
                code = _nearest(wanted[lane] / candidates[lane], lowest, highest, least_step, relative_step)
                value = code * candidates[lane]
                tried[column, lane], missed[column, lane] = code, target - value
                costs[lane] += cost * (wanted[lane] - value) * (wanted[lane] - value)
        best = costs.argmin()
        scales[row] = candidates[best]
        for column in range(columns):
            codes[row, column] = tried[column, best]
            errors[row, column] -= tried[column, best] * candidates[best]
