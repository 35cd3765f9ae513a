"""Chooses each token's experts."""

from __future__ import annotations

import math

from trtkit.kernels.cpu.elementwise import sigmoid
from trtkit.kernels.cpu.jit.vectors import exp, kernel, load, store
from trtkit.kernels.cpu.records import LANES, Floats, Ints, Router

LOWEST = -3e38


@kernel
def _best(values: Floats, count: int) -> int:
    """Always below `count`, whatever the values are."""
    best = 0
    for index in range(1, count):
        if values[index] > values[best]:
            best = index
    return best


@kernel
def route(
    row: int, thread: int, choices: Ints, shares: Floats, logits: Floats, router: Router, scratch: Floats
) -> None:
    count, size = router.experts, router.experts // router.groups
    logits, choices, shares = logits + row * count, choices + row * router.top_k, shares + row * router.top_k
    scores = scratch + thread * router.scratch_stride
    ranks, group_ranks = scores + count, scores + 2 * count

    highest = logits[_best(logits, count)]
    for at in range(0, count, LANES):
        values = load(logits + at, count - at)
        store(scores + at, sigmoid(values) if router.by_sigmoid else exp(values - highest), count - at)
    total = 0.0
    for expert in range(count):
        total += scores[expert]
        ranks[expert] = scores[expert] + router.choice_bias[expert] if router.by_sigmoid else logits[expert]

    if router.top_groups < router.groups:
        for group in range(router.groups):
            best = second = LOWEST
            for expert in range(group * size, (group + 1) * size):
                best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
            group_ranks[group] = best + second if router.by_sigmoid and size > 1 else best
        for _ in range(router.top_groups):
            group_ranks[_best(group_ranks, router.groups)] = -math.inf
        for expert in range(count):
            if group_ranks[expert // size] != -math.inf:
                ranks[expert] = LOWEST

    chosen_total = 0.0
    for choice in range(router.top_k):
        choices[choice] = expert = _best(ranks, count)
        ranks[expert] = -math.inf
        chosen_total += scores[expert]
    factor = router.scale / (chosen_total if router.normalize else 1.0 if router.by_sigmoid else total)
    for choice in range(router.top_k):
        shares[choice] = scores[choices[choice]] * factor
