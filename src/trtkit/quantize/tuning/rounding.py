"""Two-sided LDLQ: each weight makes up for the errors of those before it, in its row and in its column.

With the identity for G, this is GPTQ.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from trtkit.model.formats import WeightFormat
from trtkit.model.weights import Weight, join_rows
from trtkit.quantize.tuning.curvature import Curvature, ldl
from trtkit.quantize.tuning.grids import Floats, grids_of, nearest, round_groups, round_tile
from trtkit.quantize.tuning.row_feedback import row_feedback

_TILE = 64
# The error of rounding a GEMM's inputs, as a share of their square.
_INPUT_ERRORS = {"float": 0.0, "fp8": 7e-4, "nvfp4": 9e-3}


class Rounder:
    """For matrices that multiply one input. `amax` is that of all the weights that share a tensor scale."""

    def __init__(self, weight_format: WeightFormat, input_moment: torch.Tensor, amax: float) -> None:
        self._format, self._grids, self._amax = weight_format, grids_of(weight_format), amax
        self._order = _column_order(input_moment, weight_format.group_size)
        feedback, costs = ldl(input_moment, self._order)
        self._costs = (costs / costs.max()).numpy()
        width = weight_format.group_size or _TILE
        self._strips = []  # of columns: each with its feedback from earlier strips, and that within it
        for start in range(0, len(feedback), width):
            strip = slice(start, start + width)
            within = feedback[strip, strip].contiguous()
            from_earlier = torch.linalg.solve_triangular(within, feedback[strip, :start], upper=False).T
            self._strips.append((strip, from_earlier.numpy(), within.numpy()))

    def round(self, values: torch.Tensor, output_moments: Sequence[torch.Tensor] = ()) -> Weight:
        """Without its input scale, if the format has one."""
        return join_rows([self._round_block(*block) for block in _blocks(values, output_moments)])

    def _round_block(self, values: torch.Tensor, moment: torch.Tensor | None) -> Weight:
        own = self._format.weight_only
        scales = _outer_scales(values, own, self._amax)
        row_order, feedback = torch.arange(len(values)), None
        if moment is not None:
            row_order = _row_order(values, moment)
            ordered = scales[row_order]
            errors = _nearest_errors(values, own, self._amax)
            feedback = (row_feedback(moment, row_order, values, errors) * ordered / ordered[:, None]).numpy()
        codes, group_scales = self._round_ordered((values / scales[:, None])[row_order][:, self._order], feedback)
        rows, columns = row_order.argsort().numpy(), self._order.argsort().numpy()
        codes = codes[rows].take(columns, axis=1)
        return Weight(
            (codes.astype(np.int8) if own.is_integer else codes).astype(own.dtype),
            own,
            None if own.granularity == "none" else scales.numpy(),
            group_scales=group_scales[columns[:: own.group_size] // own.group_size].T[rows] if own.group_size else None,
        )

    def _round_ordered(self, ordered: torch.Tensor, feedback: Floats | None) -> tuple[Floats, Floats]:
        """The codes, and the group scales as [groups, rows]."""
        values, grids = ordered.numpy(), self._grids
        codes, errors = np.empty_like(values), np.empty_like(values)
        all_scales = np.ones((len(self._strips), len(values)), np.float32)
        grid, peak_codes = grids.codes.packed(), np.array(grids.peak_codes, np.float32)
        scale_grid = None if grids.group_scales is None else grids.group_scales.packed()
        tiles = [slice(start, start + _TILE) for start in range(0, len(values), _TILE)]
        unrelated = np.zeros((_TILE, _TILE), np.float32)
        within_tiles = [unrelated if feedback is None else feedback[tile, tile].copy() for tile in tiles]
        for (strip, from_earlier, within), scales in zip(self._strips, all_scales, strict=True):
            # What the strip should be, given the strips before it. Each row becomes its error once it is rounded.
            left = values[:, strip] + errors[:, : strip.start] @ from_earlier
            chosen = np.empty_like(left)
            for tile, within_tile in zip(tiles, within_tiles, strict=True):
                targets = left[tile].copy()
                if feedback is not None:
                    targets += feedback[tile, : tile.start] @ left[: tile.start]
                arguments = (targets, left[tile], within_tile, within, grid, chosen[tile])
                if scale_grid is None:
                    round_tile(*arguments)
                else:
                    round_groups(*arguments, self._costs[strip], peak_codes, scale_grid, scales[tile])
            codes[:, strip], errors[:, strip] = chosen, values[:, strip] - chosen * scales[:, None]
        return codes, all_scales


def expected_kl(
    values: torch.Tensor, curvature: Curvature, formats: Sequence[WeightFormat], amax: float
) -> list[float]:
    """For each format, without rounding: feedback leaves of each weight's error the share that the LDL pivots give."""
    inputs, totals = curvature.inputs, [0.0] * len(formats)
    column_costs = _pivots(inputs, _column_order(inputs, 0))
    for block, moment in _blocks(values, curvature.outputs):
        assert moment is not None
        row_costs = _pivots(moment, _row_order(block, moment))
        for index, own in enumerate(formats):
            totals[index] += float(row_costs @ _nearest_errors(block, own, amax).square_() @ column_costs) / 2
            if share := _INPUT_ERRORS[own.activations]:
                totals[index] += share * float((moment @ block * block).sum(0) @ inputs.diagonal()) / 2
    return totals


def _nearest_errors(values: torch.Tensor, own: WeightFormat, amax: float) -> torch.Tensor:
    grids, scales = grids_of(own), _outer_scales(values, own, amax)[:, None]
    if own.group_size:
        groups = values.reshape(len(values), -1, own.group_size)
        peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True))[..., 0]
        scales = (peaks / grids.usual_peak_code).where(peaks != 0, 1).repeat_interleave(own.group_size, dim=1)
    codes = nearest((values / scales).flatten().numpy(), grids.codes.packed())
    return values - torch.from_numpy(codes).view(values.shape) * scales


def _outer_scales(values: torch.Tensor, own: WeightFormat, amax: float) -> torch.Tensor:
    """For each row: its own scale, its tensor's, or 1."""
    if own.granularity == "none":
        return torch.ones(len(values))
    peaks = values.abs().amax(1) if own.granularity == "channel" else torch.full((len(values),), amax)
    return (peaks / grids_of(own).top).clamp(min=1e-18).where(peaks > 0, 1)


def _blocks(
    values: torch.Tensor, moments: Sequence[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor | None]]:
    if moments:
        yield from zip(values.split([len(moment) for moment in moments]), moments, strict=True)
    else:
        yield values, None


def _column_order(moment: torch.Tensor, group_size: int) -> torch.Tensor:
    """The largest inputs go first, while most others are left to take up their error. Groups stay together."""
    groups = moment.diagonal().reshape(-1, group_size or 1)
    within = groups.argsort(dim=1, descending=True, stable=True) + groups.shape[1] * torch.arange(len(groups))[:, None]
    return within[groups.sum(1).argsort(descending=True, stable=True)].flatten()


def _row_order(values: torch.Tensor, moment: torch.Tensor) -> torch.Tensor:
    return (moment.diagonal() * values.square().mean(1)).argsort(descending=True, stable=True)


def _pivots(moment: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    return ldl(moment, order)[1][order.argsort()]
