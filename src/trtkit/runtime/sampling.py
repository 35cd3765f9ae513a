"""Draws a token from logits on the CPU. A sampler on any other device must agree with this one."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.runtime.step import Draw, Logprobs

Floats = NDArray[np.float32]

_RUN = 512  # so few values are cheap to sort or to sum one by one


def sample(logits: Floats, draw: Draw) -> int:
    """`logits` is one row, and is left as it is."""
    params = draw.params
    if draw.allowed is not None:
        logits = np.where(draw.allowed, logits, np.float32(-np.inf))
    if params.has_penalties:
        logits = _penalized(logits, draw)
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        raise TrtkitError("The model's logits are not finite. Its weights are damaged: convert and build it again.")
    if not params.temperature:
        return best

    peak, kept = logits[best], None
    if 0 < params.top_k < len(logits):
        kept = _largest(logits, params.top_k)
        logits = logits[kept]
    weights = logits - peak
    weights /= np.float32(params.temperature)
    np.exp(weights, out=weights)
    floor = max(params.min_p, _nucleus_floor(weights, params.top_p) if params.top_p < 1 else 0)
    if floor:
        weights *= weights >= floor
    index = _passing(weights, draw.uniform)
    return index if kept is None else int(kept[index])


def logprobs_of(logits: Floats, token: int, count: int) -> Logprobs:
    peak = logits.max()
    log_total = float(peak) + math.log(np.exp(logits - peak).sum())
    likeliest = _largest(logits, min(count, len(logits))).tolist() if count else []
    likeliest.sort(key=lambda other: -logits[other])
    top = {other: float(logits[other]) - log_total for other in likeliest[:count]}
    return Logprobs(float(logits[token]) - log_total, top)


def _penalized(logits: Floats, draw: Draw) -> Floats:
    params, logits, history = draw.params, logits.copy(), np.array(draw.history)
    seen = logits[history]
    logits[history] = np.where(seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty)
    replied, counts = np.unique(history[draw.prompt_length :], return_counts=True)
    logits[replied] -= params.presence_penalty + params.frequency_penalty * counts
    return logits


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The ascending indices of the `count` largest values, and of any tied with the last."""
    # The edge within a sample is no higher than the true one, and rules out most values in one pass.
    some = values[::16] if len(values) >= 16 * count else values
    candidates = np.flatnonzero(values >= np.partition(some, -count)[-count])
    values = values[candidates]
    return candidates[np.flatnonzero(values >= np.partition(values, -count)[-count])]


def _nucleus_floor(weights: Floats, share: float) -> float:
    """The least of the fewest weights that together reach `share` of the total."""
    total = float(weights.sum())
    wanted = share * total
    # Even all of the weights below this could not make up the rest of the total.
    weights = weights[weights >= min(1, (total - wanted) / len(weights))]
    while len(weights) > _RUN:
        middle = len(weights) // 2
        weights.partition(middle)
        upper = float(weights[middle:].sum())
        weights, wanted = (weights[middle:], wanted) if upper >= wanted else (weights[:middle], wanted - upper)
    descending = np.sort(weights)[::-1]
    last = int(descending.cumsum(dtype=np.float64).searchsorted(wanted))
    return float(descending[min(last, len(descending) - 1)])


def _passing(weights: Floats, share: float) -> int:
    """The first index at which the running sum passes `share` of the total; never one of weight 0."""
    ends = np.add.reduceat(weights, np.arange(0, len(weights), _RUN)).cumsum(dtype=np.float64)
    target = share * ends[-1]
    run = _first_above(ends, target)
    within = weights[run * _RUN : (run + 1) * _RUN].cumsum(dtype=np.float64)
    return run * _RUN + _first_above(within, target - (ends[run - 1] if run else 0))


def _first_above(sums: NDArray[np.float64], target: float) -> int:
    # Rounding can leave the target just past the end.
    return int(sums.searchsorted(min(target, math.nextafter(sums[-1], 0)), side="right"))
