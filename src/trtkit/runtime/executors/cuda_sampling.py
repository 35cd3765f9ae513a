"""Draws a step's tokens on the GPU, without waiting for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from trtkit.errors import TrtkitError
from trtkit.kernels.cuda.penalties import IN_REPLY, penalize
from trtkit.kernels.cuda.sampling import BROKEN, sample
from trtkit.kernels.cuda.transfer import send
from trtkit.runtime.step import PENDING, Draw, Logprobs, StepOutput


class CudaSampler:
    def __init__(self, drawn: torch.Tensor, vocab_size: int) -> None:
        """`drawn` gets the token last drawn for each slot."""
        self._drawn, self._device = drawn, drawn.device
        self._counts = drawn.new_zeros((len(drawn), vocab_size))
        self._counted: dict[int, tuple[list[int], int]] = {}  # by slot: a history, and how much of it is in the counts

    def start(self, logits: torch.Tensor, draws: Sequence[Draw], slots: Sequence[int]) -> Callable[[], StepOutput]:
        """A token for each row of `logits`, which are overwritten. Call the result once the device has caught up."""
        device = self._device
        reporting = [row for row, draw in enumerate(draws) if draw.params.logprobs is not None]
        counts = [draws[row].params.logprobs or 0 for row in reporting]
        if reporting:
            rows = send(np.array(reporting), device)
            logprobs = logits[rows].log_softmax(-1)
        if masks := {row: draw.allowed for row, draw in enumerate(draws) if draw.allowed is not None}:
            masked, allowed = send(np.array(list(masks)), device), send(np.stack([*masks.values()]), device)
            logits[masked] = torch.where(allowed, logits[masked], -torch.inf)
        if penalized := [(row, slots[row], draw) for row, draw in enumerate(draws) if draw.params.has_penalties]:
            self._count_new_tokens([(slot, draw) for _, slot, draw in penalized])
            penalties = [
                (row, slot, draw.params.repetition_penalty, draw.params.presence_penalty, draw.params.frequency_penalty)
                for row, slot, draw in penalized
            ]
            penalize(logits, self._counts, send(np.array(penalties, np.float32), device))

        settings = [
            (draw.params.temperature, draw.params.top_k, draw.params.top_p, draw.params.min_p, draw.uniform, slot)
            for draw, slot in zip(draws, slots, strict=True)
        ]
        results = [sample(logits, send(np.array(settings, np.float32), device), self._drawn)]
        if reporting:
            chosen = logprobs.gather(1, results[0][rows, None].clamp(min=0).long())
            results += [chosen[:, 0], *logprobs.topk(min(max(counts), logits.shape[1]))]
        results = [result.to("cpu", non_blocking=True) for result in results]

        def collect() -> StepOutput:
            tokens, *reported = (result.tolist() for result in results)
            if BROKEN.value in tokens:
                raise TrtkitError(
                    "The model's logits are not finite. If it is stored in float16, it may overflow that type on a "
                    "GPU: convert it with --dtype bfloat16. Otherwise its weights are damaged."
                )
            output = StepOutput(tokens)
            for row, count, own, values, ids in zip(reporting, counts, *reported, strict=True):
                output.logprobs[row] = Logprobs(own, dict(zip(ids[:count], values, strict=False)))
            return output

        return collect

    def _count_new_tokens(self, draws: Sequence[tuple[int, Draw]]) -> None:
        """Usually one for each request, so a step's work does not grow with the histories."""
        slots: list[int] = []
        tokens: list[int] = []
        for slot, draw in draws:
            history, counted = self._counted.get(slot, (None, 0))
            # A history that has not grown was cut back after a broken step.
            if history is not draw.history or counted >= len(draw.history):
                counted = self._count_prompt(slot, draw)
            tokens += draw.history[counted:]
            slots += [slot] * (len(draw.history) - counted)
            self._counted[slot] = (draw.history, len(draw.history))
        if tokens:
            owners, ids = send(np.array([slots, tokens]), self._device)
            places = owners * self._counts.shape[1] + torch.where(ids == PENDING, self._drawn[owners], ids)
            self._counts.view(-1).index_add_(0, places, self._counts.new_full(places.shape, IN_REPLY.value))

    def _count_prompt(self, slot: int, draw: Draw) -> int:
        """Starts a slot's counts afresh. Those that the request left in another slot may no longer be true."""
        self._counted = {other: kept for other, kept in self._counted.items() if kept[0] is not draw.history}
        prompt = send(np.array(draw.history[: draw.prompt_length], np.int64), self._device)
        self._counts[slot].zero_().index_fill_(0, prompt, 1)
        return draw.prompt_length
