"""Puts guessed tokens in a step, and keeps those that the model would have drawn anyway.

Each position is drawn from the model's own logits, as in a plain step, and the next row counts only if that draw equals
the guess which the row was computed from. So guesses decide how many tokens a step yields, and never which.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from trtkit.runtime.request import Request
from trtkit.runtime.sampling import logprobs_of, sample
from trtkit.runtime.scheduler import SchedulerOutput
from trtkit.runtime.step import Chunk


def add_guesses(step: SchedulerOutput, guesses: Mapping[Request, list[int]]) -> None:
    """For a step in which all decode. The tables must have room for the guesses."""
    owners, step.sampling_requests = step.sampling_requests, []
    for request, chunk in zip(owners, step.chunks, strict=True):
        if guessed := guesses.get(request):
            chunk.tokens += guessed
            chunk.sampling, chunk.wants_logits = None, True
            step.scoring.append((request, chunk))
        else:
            step.sampling_requests.append(request)


def verified(request: Request, chunk: Chunk, logits: NDArray[np.float32]) -> Iterator[int]:
    """The caller adds each token to the request before it takes the next, which brings penalties and masks up to date.

    `computed` never counts a guess before it is confirmed, so no block is published with a wrong token in it.
    """
    draw = request.sampling
    assert draw
    for row, fed in zip(logits, chunk.tokens, strict=True):
        if request.finish_reason or request.tokens[-1] != fed:
            return
        request.computed = len(request.tokens)
        if request.is_random:
            draw.uniform = request.uniform(request.computed)
        token = sample(row, draw)
        if draw.params.logprobs is not None:
            request.logprobs.append(logprobs_of(row, token, draw.params.logprobs))
        yield token
