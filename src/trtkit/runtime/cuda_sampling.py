"""Draws a step's tokens on the GPU, without waiting for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch

from trtkit.errors import TrtkitError
from trtkit.kernels.cuda.sampling import BROKEN, sample
from trtkit.kernels.cuda.transfer import send
from trtkit.runtime.step import PENDING, Draw, Logprobs, StepOutput


def start_draws(
    logits: torch.Tensor, draws: Sequence[Draw], slots: Sequence[int], drawn: torch.Tensor
) -> Callable[[], StepOutput]:
    """A token for each row of `logits`, which are overwritten. Call the result once the device has caught up."""
    reporting = [row for row, draw in enumerate(draws) if draw.params.logprobs is not None]
    counts = [draws[row].params.logprobs or 0 for row in reporting]
    if reporting:
        rows = send(np.array(reporting), logits.device)
        logprobs = logits[rows].log_softmax(-1)
    if masks := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}:
        masked, allowed = send(np.array(list(masks)), logits.device), send(np.stack([*masks.values()]), logits.device)
        logits[masked] = torch.where(allowed, logits[masked], -torch.inf)
    if penalized := [row for row, draw in enumerate(draws) if draw.params.has_penalties]:
        _penalize(logits, penalized, [draws[row] for row in penalized], [slots[row] for row in penalized], drawn)

    settings = [
        (draw.params.temperature, draw.params.top_k, draw.params.top_p, draw.params.min_p, draw.uniform, slot)
        for draw, slot in zip(draws, slots, strict=True)
    ]
    results = [sample(logits, send(np.array(settings, np.float32), logits.device), drawn)]
    if reporting:
        chosen = logprobs.gather(1, results[0][rows, None].clamp(min=0).long())
        results += [chosen[:, 0], *logprobs.topk(min(max(counts), logits.shape[1]))]
    results = [result.to("cpu", non_blocking=True) for result in results]

    def collect() -> StepOutput:
        tokens, *reported = (result.tolist() for result in results)
        if BROKEN.value in tokens:
            raise TrtkitError(
                "The model's logits are not finite. If it is stored in float16, it may overflow that type on a GPU: "
                "convert it with --dtype bfloat16. Otherwise its weights are damaged."
            )
        output = StepOutput(tokens)
        for row, count, own, values, ids in zip(reporting, counts, *reported, strict=True):
            output.logprobs[row] = Logprobs(own, dict(zip(ids[:count], values, strict=False)))
        return output

    return collect


def _penalize(logits: torch.Tensor, rows: list[int], draws: list[Draw], slots: list[int], drawn: torch.Tensor) -> None:
    """Works on the histories' tokens alone. Where a token repeats, each of its copies writes the same value."""
    lengths = [len(draw.history) for draw in draws]
    history = np.fromiter(chain.from_iterable(draw.history for draw in draws), np.int64, sum(lengths))
    owners = np.repeat(np.arange(len(draws)), lengths)
    replied = np.concatenate([np.arange(len(draw.history)) >= draw.prompt_length for draw in draws])
    penalties = [(p.repetition_penalty, p.presence_penalty, p.frequency_penalty) for p in (d.params for d in draws)]

    device, flat = logits.device, logits.view(-1)
    tokens, token_rows, token_slots = send(np.stack([history, np.take(rows, owners), np.take(slots, owners)]), device)
    repetition, presence, frequency = send(np.array(penalties, np.float32)[owners].T.copy(), device)
    in_reply = send(np.flatnonzero(replied), device)

    places = token_rows * logits.shape[1] + torch.where(tokens == PENDING, drawn[token_slots], tokens)
    seen = flat[places]
    flat[places] = torch.where(seen > 0, seen / repetition, seen * repetition)
    flat[places[in_reply]] -= presence[in_reply]
    flat.index_add_(0, places[in_reply], frequency[in_reply], alpha=-1)
