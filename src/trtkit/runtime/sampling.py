"""Reduces rows of logits on the host: samples from them, or scores them. Any other device must agree with this."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.runtime.step import Chunk, Logprobs, SamplingMetadata, StepOutput

Floats = NDArray[np.float32]

_NOT_SAMPLED = -2  # in place of the token of a row that follows a rejected draft token


def reduce_logits(logits: Floats, chunks: Sequence[Chunk], sampled: Mapping[int, int] | None = None) -> StepOutput:
    """`logits` has the rows that `pack(chunks)` asks for. `sampled` has the tokens of some rows already."""
    output, row = StepOutput([]), 0
    for chunk in chunks:
        if chunk.wants_logits:
            output.logits.append(logits[row : row + len(chunk.tokens)])
            row += len(chunk.tokens)
        if scoring := chunk.scoring:
            targets = enumerate(scoring.targets, row)
            output.scores.append([logprobs_of(logits[at], token, scoring.top_k) for at, token in targets])
            row += len(scoring.targets)
        for sampling in chunk.samples:
            append_sample(output, logits[row], sampling, sampled.get(row) if sampled else None)
            row += 1
    return output


def append_sample(output: StepOutput, logits: Floats, sampling: SamplingMetadata, token: int | None = None) -> None:
    """Adds the result of one row, whose `token` may have been sampled already."""
    index = len(output.tokens)
    if sampling.is_rejected(output.tokens, index):
        token = _NOT_SAMPLED
    else:
        token = sample(logits, sampling) if token is None else token
        if sampling.params.logprobs is not None:
            output.logprobs[index] = logprobs_of(logits, token, sampling.params.logprobs)
    output.tokens.append(token)


def is_plain(sampling: SamplingMetadata) -> bool:
    """Whether the CPU's kernel can sample from the logits as they are."""
    params = sampling.params
    if params.has_penalties or params.logit_bias or (params.min_tokens and held_back(sampling)):
        return False
    return sampling.allowed is None and not (params.top_k and params.temperature)


def held_back(sampling: SamplingMetadata) -> Sequence[int]:
    """The tokens that would end the reply before `min_tokens`. None of them if its mask allows nothing else."""
    ends, allowed = sampling.params.stop_token_ids, sampling.allowed
    if len(sampling.history) - sampling.prompt_length + len(sampling.draft_tokens) >= sampling.params.min_tokens:
        return ()
    return () if allowed is not None and np.count_nonzero(allowed) == allowed[list(ends)].sum() else ends


def biases(sampling: SamplingMetadata) -> tuple[NDArray[np.int64], Floats]:
    """Tokens, which may repeat, and what `logit_bias` and `min_tokens` add to their logits."""
    (tokens, values), ends = sampling.params.bias_arrays, np.array(held_back(sampling), np.int64)
    return np.append(tokens, ends), np.append(values, np.full(len(ends), -np.inf, np.float32))


def sample(logits: Floats, sampling: SamplingMetadata) -> int:
    """`logits` is one row, and is left as it is."""
    params = sampling.params
    if sampling.allowed is not None:
        logits = np.where(sampling.allowed, logits, np.float32(-np.inf))
    if params.logit_bias or params.min_tokens:
        logits = logits.copy()
        np.add.at(logits, *biases(sampling))
    if params.has_penalties:
        logits = _penalized(logits, sampling)
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        raise TrtkitError("The model's logits are not finite. Its weights are damaged: convert and build it again.")
    if not params.temperature:
        return best

    from trtkit.kernels.cpu import sampler

    kept = _largest(logits, params.top_k) if 0 < params.top_k < len(logits) else None
    task = sampler.SamplingTask(0, params.temperature, params.top_p, params.min_p, sampling.uniform)
    index = sampler.sample(logits if kept is None else logits[kept], task)
    return index if kept is None else int(kept[index])


def logprobs_of(logits: Floats, token: int, count: int) -> Logprobs:
    max_logit = logits.max()
    log_total = float(max_logit) + math.log(np.exp(logits - max_logit).sum())
    likeliest = _largest(logits, min(count, len(logits))).tolist() if count else []
    likeliest.sort(key=lambda other: -logits[other])
    top = {other: float(logits[other]) - log_total for other in likeliest[:count]}
    return Logprobs(float(logits[token]) - log_total, top)


def _penalized(logits: Floats, sampling: SamplingMetadata) -> Floats:
    params, logits, history = sampling.params, logits.copy(), np.array([*sampling.history, *sampling.draft_tokens])
    seen = logits[history]
    logits[history] = np.where(seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty)
    replied, counts = np.unique(history[sampling.prompt_length :], return_counts=True)
    logits[replied] -= params.presence_penalty + params.frequency_penalty * counts
    return logits


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The ascending indices of the `count` largest values, and of any tied with the last."""
    # The k-th largest of a subset is no higher than the true one, and rules out most values in one pass.
    some = values[::16] if len(values) >= 16 * count else values
    candidates = np.flatnonzero(values >= np.partition(some, -count)[-count])
    values = values[candidates]
    return candidates[np.flatnonzero(values >= np.partition(values, -count)[-count])]
