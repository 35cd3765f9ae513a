"""Samples a token from a row of logits by temperature, top-p and min-p, in a few passes and without sorting.

A weight here is an unnormalized probability, exp((logit - max_logit) / temperature), so the likeliest token's is 1.
Min-p and top-p each become a floor on the weights, and the token is found by the inverse CDF of what is left.
"""

from __future__ import annotations

import math

from numpy import float32, float64

from trtkit.kernels.cpu.jit.language import (
    LANES,
    Float32,
    Floats,
    Longs,
    exp,
    full,
    kernel,
    lane_maximum,
    lane_numbers,
    lane_sum,
    load,
    maximum,
    store,
    where_less,
)

RUN = 512  # unnormalized probabilities that are summed together
UNIFORM_STEPS = 2**53  # a random number in [0, 1) is passed as an integer below this
NOT_FINITE = -1  # in place of a token
SPARSE = 256  # once only one weight in so many is still in question, gathering those beats more passes over all


@kernel
def _pad(weights: Floats, count: int) -> None:
    for at in range(count, (count + RUN - 1) // RUN * RUN):
        weights[at] = 0.0


@kernel
def _exponentiate(weights: Floats, logits: Floats, count: int, max_logit: float, inverse_temperature: float) -> float:
    """Returns the total. Sums are float32 only within a run."""
    total = 0.0
    for start in range(0, count, RUN):
        sums = full(0.0)
        for at in range(start, min(count, start + RUN), LANES):
            power = (load(logits + at, count - at) - max_logit) * inverse_temperature
            weight = where_less(power, -59.0, 0.0, exp(power))  # `exp` stops at -60, and a masked token must get 0
            store(weights + at, weight, LANES)
            if at + LANES > count:
                _pad(weights, count)
                weight = load(weights + at, LANES)
            sums += weight
        total += lane_sum(sums)
    _pad(weights, count)
    return total


@kernel
def _run_from(weights: Floats, floor: Float32) -> tuple[float, float]:
    """The sum and the number of a run's weights that reach `floor`."""
    sums, counts = full(0.0), full(0.0)
    for at in range(0, RUN, LANES):
        weight = load(weights + at, LANES)
        sums += where_less(weight, floor, 0.0, weight)
        counts += where_less(weight, floor, 0.0, 1.0)
    return lane_sum(sums), lane_sum(counts)


@kernel
def _gather(target: Floats, weights: Floats, count: int, low: Float32, high: Float32) -> int:
    found = 0
    for start in range(0, count, 4 * LANES):
        hits = full(0.0)
        for at in range(start, start + 4 * LANES, LANES):
            weight = load(weights + at, LANES)
            hits += where_less(weight, low, 0.0, where_less(weight, high, 1.0, 0.0))
        if lane_sum(hits):
            for at in range(start, start + 4 * LANES):
                target[found] = weights[at]
                found += (low <= weights[at]) & (weights[at] < high)
    _pad(target, found)
    return found


@kernel
def _nucleus_floor(weights: Floats, spare: Floats, count: int, total: float, fraction: float) -> float32:
    """The least of the fewest weights that together reach `fraction` of the total, by bisection."""
    wanted = fraction * total
    # Even all of the weights below `low` could not make up the rest of the total.
    low, high = float32(min(1.0, max((total - wanted) / count, 1e-30))), float32(2)
    from_low, from_high, above, gathered = float(count), 0.0, 0.0, False
    while True:
        middle = float32(math.sqrt(float64(low) * high))
        if not low < middle < high:
            return low
        mass, number = 0.0, 0.0
        for start in range(0, count, RUN):
            run_mass, run_number = _run_from(weights + start, middle)
            mass, number = mass + run_mass, number + run_number
        if mass >= wanted:
            low, from_low = middle, number
        else:
            high, from_high, above = middle, number, mass
        if not gathered and (from_low - from_high) * SPARSE <= count:
            count = _gather(spare, weights, count, low, high)
            weights, wanted, gathered = spare, wanted - above, True


@kernel
def _argmax(logits: Floats, count: int) -> int:
    max_logit, best, nan_flags = float32(0), 0, full(0.0)
    for start in range(0, count, RUN):
        maxima, zeros = full(logits[start]), full(0.0)
        for at in range(start, min(count, start + RUN), LANES):
            values = load(logits + at, count - at)
            if at + LANES > count:
                values = where_less(lane_numbers(), count - at, values, logits[start])
            # Zero for any finite value, and for the minus infinity of a masked token.
            maxima, zeros = maximum(maxima, values), zeros + where_less(values, 0.0, 0.0, values - values)
        own, nan_flags = lane_maximum(maxima), nan_flags + zeros
        if own > max_logit or not start:
            max_logit, best = own, start
    if lane_sum(nan_flags) != 0 or max_logit - max_logit != 0:
        return NOT_FINITE
    while logits[best] != max_logit:
        best += 1
    return best


@kernel
def _inverse_cdf(weights: Floats, sums: Floats, count: int, floor: float, fraction: float) -> int:
    """The first index at which the weights that reach `floor` pass `fraction` of their total."""
    runs, total = (count + RUN - 1) // RUN, 0.0
    for run in range(runs):
        sums[run] = _run_from(weights + run * RUN, floor)[0]
        total += sums[run]
    # Rounding can leave the target just past the end, and then the last that has any weight is taken.
    left, chosen, within, found = fraction * total, 0, 0.0, 0
    for run in range(runs):
        if sums[run] > 0 and left >= 0:
            chosen, within, left = run, left, left - sums[run]
    for at in range(chosen * RUN, (chosen + 1) * RUN):
        if weights[at] > 0 and weights[at] >= floor and within >= 0:
            found, within = at, within - weights[at]
    return found


@kernel
def sample(
    task: int, thread: int, logits: Floats, settings: Floats, places: Longs, tokens: Longs, scratch: Floats, stride: int
) -> None:
    """Carries out one of the tasks that `Sampler` has written down."""
    temperature, top_p, floor = settings[3 * task], settings[3 * task + 1], settings[3 * task + 2]
    logits, count, fraction = logits + places[3 * task], places[3 * task + 1], places[3 * task + 2] / UNIFORM_STEPS
    token = _argmax(logits, count)
    if temperature and token != NOT_FINITE:
        weights, spare = scratch + 2 * thread * stride, scratch + (2 * thread + 1) * stride
        total = _exponentiate(weights, logits, count, logits[token], 1 / temperature)
        if top_p < 1:
            floor = max(floor, _nucleus_floor(weights, spare, count, total, top_p))
        token = _inverse_cdf(weights, spare, count, floor, fraction)
    tokens[task] = token
