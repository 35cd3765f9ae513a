"""Choosing each token's experts, and grouping the tokens by expert."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.launch import await_inputs, launch, padded
from trtkit.kernels.cuda.numerics import load_sum, sigmoid
from trtkit.model.layers import Experts


@dataclass(frozen=True)
class Routes:
    experts: torch.Tensor  # [top_k, tokens]
    routing_weights: torch.Tensor  # [top_k, tokens]
    counts: torch.Tensor  # [experts]: how many tokens chose each
    members: torch.Tensor  # [experts, tokens]: a row starts with those choices, as flat indices into [top_k, tokens]


def route(logits: torch.Tensor, choice_bias: torch.Tensor | None, experts: Experts, counts: torch.Tensor) -> Routes:
    """From the router's logits [parts, tokens, experts]. `counts` must be zero."""
    parts, tokens, _ = logits.shape
    group_size = experts.count // experts.groups
    routes = Routes(
        experts=counts.new_empty((experts.top_k, tokens)),
        routing_weights=logits.new_empty((experts.top_k, tokens), dtype=torch.float32),
        counts=counts,
        members=counts.new_empty((experts.count, tokens)),
    )
    launch(
        _route,
        (tokens,),
        logits=logits,
        choice_bias=choice_bias,
        experts=routes.experts,
        routing_weights=routes.routing_weights,
        counts=counts,
        members=routes.members,
        tokens=tokens,
        PARTS=parts,
        GROUPS=experts.groups,
        GROUP_SIZE=group_size,
        TOP_GROUPS=experts.top_groups,
        TOP_K=experts.top_k,
        SIGMOID=experts.scoring == "sigmoid",
        NORMALIZE=experts.normalize,
        SCALE=experts.scale,
        GROUP_BLOCK=padded(experts.groups),
        SIZE_BLOCK=padded(group_size),
        CHOICE_BLOCK=padded(experts.top_k),
        num_warps=1,
    )
    return routes


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor,  # [PARTS, tokens, experts]
    choice_bias: tl.tensor,  # [experts] with sigmoid scores, else None
    experts: tl.tensor,  # this and the next three are those of `Routes`
    routing_weights: tl.tensor,
    counts: tl.tensor,
    members: tl.tensor,
    tokens: tl.tensor,
    PARTS: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
    SM: tl.constexpr,
) -> None:
    """Grid: tokens. One warp holds a token's scores as [groups, experts of a group], and takes the best `TOP_K` times.

    The token then joins each chosen expert's list by an atomic add, so nothing is sorted and a list has any order.
    """
    await_inputs(SM)
    COUNT: tl.constexpr = GROUPS * GROUP_SIZE
    token = tl.program_id(0)
    groups = tl.arange(0, GROUP_BLOCK)
    in_group = tl.arange(0, SIZE_BLOCK)
    ids = groups[:, None] * GROUP_SIZE + in_group[None, :]
    real = (groups < GROUPS)[:, None] & (in_group < GROUP_SIZE)[None, :]

    # Experts are chosen by `choice_scores`, and weighted by `scores`.
    scores = load_sum(logits + token * COUNT + ids, real, tokens * COUNT, PARTS)
    if SIGMOID:
        scores = sigmoid(scores)
        choice_scores = scores + tl.load(choice_bias + ids, real, other=0.0)
    else:
        scores = tl.where(real, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
        choice_scores = scores
    choice_scores = tl.where(real, choice_scores, -float("inf"))

    # Only the best groups stay. A group's rank is the number of groups that beat it; the earlier one wins a tie.
    if TOP_GROUPS < GROUPS:
        group_scores, best = tl.max(choice_scores, 1, return_indices=True)
        if SIGMOID:
            group_scores += tl.max(tl.where(in_group[None, :] == best[:, None], -float("inf"), choice_scores), 1)
        is_better = group_scores[None, :] > group_scores[:, None]
        wins_tie = (group_scores[None, :] == group_scores[:, None]) & (groups[None, :] < groups[:, None])
        ranks = tl.sum((is_better | wins_tie).to(tl.int32), 1)
        choice_scores = tl.where((ranks < TOP_GROUPS)[:, None], choice_scores, -float("inf"))

    choices = tl.arange(0, CHOICE_BLOCK)
    chosen = tl.zeros((CHOICE_BLOCK,), tl.int32)
    weights = tl.zeros((CHOICE_BLOCK,), tl.float32)
    free = real
    for choice in tl.static_range(TOP_K):
        # "Not below the best" also holds for NaN, so that a broken row still gets distinct, real experts.
        expert = tl.min(tl.where(free & ~(choice_scores < tl.max(choice_scores)), ids, COUNT))
        taken = real & (ids == expert)
        chosen = tl.where(choices == choice, expert, chosen)
        weights = tl.where(choices == choice, tl.sum(tl.where(taken, scores, 0.0)), weights)
        choice_scores = tl.where(taken, -float("inf"), choice_scores)
        free &= ~taken
    if NORMALIZE:
        weights /= tl.sum(weights) + 1e-20

    flat = choices * tokens + token
    used = choices < TOP_K
    tl.store(experts + flat, chosen, used)
    tl.store(routing_weights + flat, weights * SCALE, used)
    lists = members + chosen * tokens
    tl.store(lists + tl.atomic_add(counts + chosen, 1, used, sem="relaxed"), flat, used)
