"""How much of the earlier rows' errors each row takes up, within the range where the curvature holds.

A neuron whose gate stayed shut on the calibration text seems to cost nothing, so plain LDLQ would heap other rows'
errors on it, until it opens on other text.
"""

from __future__ import annotations

import torch

from trtkit.quantize.tuning.curvature import ldl

_MOST_TAKEN_UP = 0.1  # of a row's own size
_TOLERATED_EXCESS = 1.5
_ATTEMPTS = 3  # what one row is spared, others may get
_PROBES = 64  # random errors, on which the feedback is tried


def row_feedback(moment: torch.Tensor, order: torch.Tensor, values: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
    """`ldl`'s L, after making overloaded rows dearer. `errors` are those of rounding `values` without feedback."""
    sizes = values.norm(dim=1)[order]
    allowed = _MOST_TAKEN_UP * sizes.clamp(min=sizes.median()).clamp(min=1e-30)
    noise = torch.randn(len(order), _PROBES, generator=torch.Generator().manual_seed(0))
    probes = errors.norm(dim=1)[order, None] * noise
    feedback, pivots = ldl(moment, order)
    for _ in range(_ATTEMPTS):
        taken_up = torch.linalg.solve_triangular(feedback, probes, upper=False) - probes
        excess = taken_up.square().mean(1).sqrt() / allowed
        if excess.max() <= _TOLERATED_EXCESS:
            break
        # A row takes up errors in inverse proportion to its pivot.
        moment = moment.clone()
        moment[order, order] += pivots * (excess - 1).clamp(min=0)
        feedback, pivots = ldl(moment, order)
    return feedback
