"""Finds the tokens that rounding alone could send to another expert, which two right kernels may disagree about."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.model.layers import Experts

Floats = NDArray[np.floating[Any]]


def near_ties(router_logits: Floats, choice_bias: Floats | None, experts: Experts, margin: float) -> NDArray[np.bool_]:
    """For each row, whether its choice is won by less than `margin`, as a fraction of its logits' RMS."""
    scores, reach = router_logits, margin * np.sqrt(np.mean(router_logits**2, axis=1))
    counted = 1  # of a group's best experts, in its score
    if experts.scoring == "sigmoid":
        scores = 0.5 + 0.5 * np.tanh(router_logits / 2) + (0 if choice_bias is None else choice_bias)
        reach, counted = reach / 4, 2  # a sigmoid's slope is at most a quarter
    groups = scores.reshape(len(scores), experts.groups, -1)
    group_scores = np.sort(groups)[..., -counted:].sum(-1)
    is_open = group_scores >= np.sort(group_scores)[:, -experts.top_groups, None]
    candidates = np.where(is_open[..., None], groups, -np.inf).reshape(scores.shape)
    close_groups = _lead(group_scores, experts.top_groups) < counted * reach
    return np.asarray(close_groups | (_lead(candidates, experts.top_k) < reach))


def _lead(scores: Floats, chosen: int) -> Floats:
    """How far the last score that is chosen lies above the first that is not."""
    ranked = np.pad(np.sort(scores), ((0, 0), (1, 0)), constant_values=-np.inf)
    return ranked[:, -chosen] - ranked[:, -chosen - 1]
