"""Chooses each token's experts: top-k by softmax or sigmoid, within the best groups if there are groups."""

from __future__ import annotations

import math
from typing import NamedTuple

from trtkit.kernels.cpu.elementwise import sigmoid
from trtkit.kernels.cpu.jit.language import (
    LANES,
    Floats,
    Ints,
    exp,
    full,
    kernel,
    lane_maximum,
    lane_numbers,
    load,
    store,
    where_less,
)

LOWEST = -3e38


class RouterParams(NamedTuple):
    choice_bias: Floats  # this and the next may be null
    expert_scales: Floats
    experts: int
    top_k: int
    groups: int
    top_groups: int
    by_sigmoid: bool
    normalize: bool
    logit_scale: float
    scale: float
    scratch_stride: int  # a thread's scratch holds the scores, the experts' ranks and the groups' ranks


@kernel
def _argmax(values: Floats, count: int) -> int:
    """The first of the highest. Always below `count`, whatever the values are."""
    best, best_places = full(-math.inf), full(0.0)
    for at in range(0, count, LANES):
        places = lane_numbers() + at
        candidates = where_less(places, count, load(values + at, count - at), -math.inf)
        best_places = where_less(best, candidates, places, best_places)
        best = where_less(best, candidates, candidates, best)
    return -int(lane_maximum(where_less(best, lane_maximum(best), LOWEST, 0.0 - best_places)))


@kernel
def route(
    row: int,
    thread: int,
    expert_ids: Ints,
    routing_weights: Floats,
    logits: Floats,
    router: RouterParams,
    scratch: Floats,
) -> None:
    count, size = router.experts, router.experts // router.groups
    logits, expert_ids, routing_weights = (
        logits + row * count,
        expert_ids + row * router.top_k,
        routing_weights + row * router.top_k,
    )
    scores = scratch + thread * router.scratch_stride
    ranks, group_ranks = scores + count, scores + 2 * count

    # Score the experts. A softmax is divided by its total only at the end.
    for at in range(0, count, LANES):
        store(ranks + at, load(logits + at, count - at) * router.logit_scale, count - at)
    highest = ranks[_argmax(ranks, count)]
    for at in range(0, count, LANES):
        values = load(ranks + at, count - at)
        store(scores + at, sigmoid(values) if router.by_sigmoid else exp(values - highest), count - at)
    total = 1.0
    has_bias = True if router.choice_bias else False  # noqa: SIM210 (a pointer is no bool)
    if not router.by_sigmoid and (has_bias or not router.normalize):
        total = 0.0
        for expert in range(count):
            total += scores[expert]
    if has_bias:
        for at in range(0, count, LANES):
            left = count - at
            store(ranks + at, load(scores + at, left) / total + load(router.choice_bias + at, left), left)

    # Rule out the experts outside the best groups. A chosen group is marked by a rank of minus infinity.
    if router.top_groups < router.groups:
        for group in range(router.groups):
            best = second = LOWEST
            for expert in range(group * size, (group + 1) * size):
                best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
            group_ranks[group] = best + second if router.by_sigmoid and size > 1 else best
        for _ in range(router.top_groups):
            group_ranks[_argmax(group_ranks, router.groups)] = -math.inf
        for expert in range(count):
            if group_ranks[expert // size] != -math.inf:
                ranks[expert] = LOWEST

    # Take the top k, and weigh them.
    chosen_total = 0.0
    for choice in range(router.top_k):
        expert_ids[choice] = expert = _argmax(ranks, count)
        ranks[expert] = -math.inf
        chosen_total += scores[expert]
    factor = router.scale / (chosen_total if router.normalize else total)
    for choice in range(router.top_k):
        expert = expert_ids[choice]
        own_factor = factor * router.expert_scales[expert] if router.expert_scales else factor
        routing_weights[choice] = scores[expert] * own_factor
