"""Puts draft tokens in a step, so that the model samples at each of their rows.

Each row is sampled as in a plain step, and counts only if every draft token before it is the token that was sampled in
its place. So draft tokens decide how many tokens a step yields, and never which.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from trtkit.runtime.request import MASK_PATIENCE_SECONDS, SECONDS_PER_MASK, Request
from trtkit.runtime.scheduler import SchedulerOutput
from trtkit.runtime.step import SamplingMetadata, TokenMask


def add_draft_tokens(step: SchedulerOutput, proposed: Mapping[Request, list[int]]) -> None:
    """For a step in which all decode. The block tables must cover the draft tokens."""
    masks = _masks_ahead(proposed)
    requests, step.sampling_requests, step.has_draft_tokens = step.sampling_requests, [], True
    for request, chunk in zip(requests, step.chunks, strict=True):
        if draft_tokens := proposed.get(request):
            # A constrained request takes only the draft tokens that it has masks for.
            own_masks = masks.get(request, [None] * len(draft_tokens))
            rows = [_sampling_after(request, draft_tokens[:count], mask) for count, mask in enumerate(own_masks, 1)]
            chunk.tokens += draft_tokens[: len(rows)]
            chunk.samples = [*chunk.samples, *rows]
        step.sampling_requests += [request] * len(chunk.samples)


def _sampling_after(request: Request, draft_tokens: list[int], mask: TokenMask | None) -> SamplingMetadata:
    assert request.params
    uniform = request.uniform(len(request.tokens) + len(draft_tokens)) if request.is_random else 0.0
    return SamplingMetadata(request.params, uniform, request.tokens, request.prompt_length, mask, draft_tokens)


def _masks_ahead(proposed: Mapping[Request, list[int]]) -> dict[Request, Sequence[TokenMask | None]]:
    constraints = {request: request.constraint for request in proposed if request.constraint}
    for request, constraint in constraints.items():
        constraint.ask_ahead(proposed[request])
    count = sum(len(proposed[request]) for request in constraints)
    deadline = time.monotonic() + MASK_PATIENCE_SECONDS + count * SECONDS_PER_MASK
    return {request: constraint.masks_ahead(deadline) for request, constraint in constraints.items()}
