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
    counts: torch.Tensor  # [experts]
    members: (
        torch.Tensor
    )  # [experts, tokens]: each row starts with `count` flat indices into `routing_weights`, in any order


def route(logits: torch.Tensor, choice_bias: torch.Tensor | None, spec: Experts, counts: torch.Tensor) -> Routes:
    """From the router's logits [parts, tokens, experts]. `counts` must be zero."""
    parts, tokens, _ = logits.shape
    routes = Routes(
        counts.new_empty((spec.top_k, tokens)),
        logits.new_empty((spec.top_k, tokens), dtype=torch.float32),
        counts,
        counts.new_empty((spec.count, tokens)),
    )
    launch(
        _route, (tokens,), logits, choice_bias, routes.experts, routes.routing_weights, counts, routes.members, tokens,
        PARTS=parts, GROUPS=spec.groups, SIZE=spec.count // spec.groups, TOP_GROUPS=spec.top_groups, TOP_K=spec.top_k,
        SIGMOID=spec.scoring == "sigmoid", NORMALIZE=spec.normalize, SCALE=spec.scale,
        GROUP_BLOCK=padded(spec.groups), SIZE_BLOCK=padded(spec.count // spec.groups), CHOICE_BLOCK=padded(spec.top_k),
        num_warps=1,
    )  # fmt: skip
    return routes


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tl.tensor, choice_bias: tl.tensor, experts: tl.tensor, routing_weights: tl.tensor,
    counts: tl.tensor, members: tl.tensor, tokens: tl.tensor,
    PARTS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, TOP_GROUPS: tl.constexpr, TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, SCALE: tl.constexpr,
    GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr, CHOICE_BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(SM)
    COUNT: tl.constexpr = GROUPS * SIZE
    token = tl.program_id(0)
    groups, places = tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)
    ids = groups[:, None] * SIZE + places[None, :]
    real = (groups < GROUPS)[:, None] & (places < SIZE)[None, :]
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

    if TOP_GROUPS < GROUPS:
        best, best_place = tl.max(choice_scores, 1, return_indices=True)
        if SIGMOID:
            best += tl.max(tl.where(places[None, :] == best_place[:, None], -float("inf"), choice_scores), 1)
        ahead = (best[None, :] > best[:, None]) | (best[None, :] == best[:, None]) & (groups[None, :] < groups[:, None])
        choice_scores = tl.where((tl.sum(ahead.to(tl.int32), 1) < TOP_GROUPS)[:, None], choice_scores, -float("inf"))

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

    flat, used = choices * tokens + token, choices < TOP_K
    tl.store(experts + flat, chosen, used)
    tl.store(routing_weights + flat, weights * SCALE, used)
    tl.store(members + chosen * tokens + tl.atomic_add(counts + chosen, 1, used, sem="relaxed"), flat, used)
