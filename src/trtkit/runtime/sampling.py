"""Draws a token from logits on the CPU. A sampler on any other device must agree with this one."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.runtime.step import Chunk, Logprobs, SamplingMetadata, StepOutput

Floats = NDArray[np.float32]


def logit_rows(chunks: Sequence[Chunk]) -> Iterator[tuple[int, Chunk]]:
    """The chunks that `pack` asks logits for, each with its first row among them."""
    row = 0
    for chunk in chunks:
        if chunk.sampling or chunk.wants_logits:
            yield row, chunk
            row += 1 if chunk.sampling else len(chunk.tokens)


def is_plain(sampling: SamplingMetadata) -> bool:
    """Whether the kernel can sampling from the logits as they are."""
    params = sampling.params
    return sampling.allowed is None and not params.has_penalties and not (params.top_k and params.temperature)


def reduce_logits(logits: Floats, chunks: Sequence[Chunk], last_sampled: Mapping[int, int] | None = None) -> StepOutput:
    """`logits` has the rows that `pack(chunks)` asks for. `last_sampled` has the tokens of some rows already."""
    output = StepOutput([])
    for row, chunk in logit_rows(chunks):
        if sampling := chunk.sampling:
            token = last_sampled[row] if last_sampled and row in last_sampled else sample(logits[row], sampling)
            if sampling.params.logprobs is not None:
                output.logprobs[len(output.tokens)] = logprobs_of(logits[row], token, sampling.params.logprobs)
            output.tokens.append(token)
        else:
            output.logits.append(logits[row : row + len(chunk.tokens)])
    return output


def sample(logits: Floats, sampling: SamplingMetadata) -> int:
    """`logits` is one row, and is left as it is."""
    params = sampling.params
    if sampling.allowed is not None:
        logits = np.where(sampling.allowed, logits, np.float32(-np.inf))
    if params.has_penalties:
        logits = _penalized(logits, sampling)
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        raise TrtkitError("The model's logits are not finite. Its weights are damaged: convert and build it again.")
    if not params.temperature:
        return best

    from trtkit.kernels.cpu import sampler

    kept = _largest(logits, params.top_k) if 0 < params.top_k < len(logits) else None
    order = sampler.SamplingTask(0, params.temperature, params.top_p, params.min_p, sampling.uniform)
    index = sampler.sample(logits if kept is None else logits[kept], order)
    return index if kept is None else int(kept[index])


def logprobs_of(logits: Floats, token: int, count: int) -> Logprobs:
    peak = logits.max()
    log_total = float(peak) + math.log(np.exp(logits - peak).sum())
    likeliest = _largest(logits, min(count, len(logits))).tolist() if count else []
    likeliest.sort(key=lambda other: -logits[other])
    top = {other: float(logits[other]) - log_total for other in likeliest[:count]}
    return Logprobs(float(logits[token]) - log_total, top)


def _penalized(logits: Floats, sampling: SamplingMetadata) -> Floats:
    params, logits, history = sampling.params, logits.copy(), np.array(sampling.history)
    seen = logits[history]
    logits[history] = np.where(seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty)
    replied, counts = np.unique(history[sampling.prompt_length :], return_counts=True)
    logits[replied] -= params.presence_penalty + params.frequency_penalty * counts
    return logits


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The ascending indices of the `count` largest values, and of any tied with the last."""
    # The edge within a sample is no higher than the true one, and rules out most values in one pass.
    some = values[::16] if len(values) >= 16 * count else values
    candidates = np.flatnonzero(values >= np.partition(some, -count)[-count])
    values = values[candidates]
    return candidates[np.flatnonzero(values >= np.partition(values, -count)[-count])]
