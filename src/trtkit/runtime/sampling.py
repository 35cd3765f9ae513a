"""Draws a token from logits on the CPU. A sampler on any other device must agree with this one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.runtime.step import Chunk, Draw, Logprobs, StepOutput

Floats = NDArray[np.float32]


def logit_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Chunk]]:
    """The chunks that `pack` asks logits for, each with its first row among them."""
    row = 0
    for chunk in chunks:
        if chunk.draw or chunk.wants_logits:
            yield row, chunk
            row += 1 if chunk.draw else len(chunk.tokens)


def is_plain(draw: Draw) -> bool:
    """Whether the kernel can draw from the logits as they are."""
    params = draw.params
    return draw.allowed is None and not params.has_penalties and not (params.top_k and params.temperature)


def draw_step(logits: Floats, chunks: Sequence[Chunk], drawn: Mapping[int, int] | None = None) -> StepOutput:
    """`logits` has the rows that `pack(chunks)` asks for. `drawn` has the tokens of some rows already."""
    output = StepOutput([])
    for row, chunk in logit_rows(chunks):
        if draw := chunk.draw:
            token = drawn[row] if drawn and row in drawn else sample(logits[row], draw)
            if draw.params.logprobs is not None:
                output.logprobs[len(output.tokens)] = logprobs_of(logits[row], token, draw.params.logprobs)
            output.tokens.append(token)
        else:
            output.logits.append(logits[row : row + len(chunk.tokens)])
    return output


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

    from trtkit.kernels.cpu import sampler

    kept = _largest(logits, params.top_k) if 0 < params.top_k < len(logits) else None
    order = sampler.Order(0, params.temperature, params.top_p, params.min_p, draw.uniform)
    index = sampler.draw(logits if kept is None else logits[kept], order)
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
