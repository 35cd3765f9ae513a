"""Draws a step's tokens on the GPU, without waiting for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from trtkit.errors import TrtkitError
from trtkit.kernels.cuda.penalties import IN_REPLY, penalize
from trtkit.kernels.cuda.sampling import NOT_FINITE, sample
from trtkit.kernels.cuda.transfer import send
from trtkit.runtime.step import PENDING, Logprobs, SamplingMetadata, StepOutput


class CudaSampler:
    def __init__(self, last_sampled: torch.Tensor, vocab_size: int) -> None:
        """`last_sampled` gets the token last last_sampled for each slot."""
        self._last_sampled, self._device = last_sampled, last_sampled.device
        self._counts = last_sampled.new_zeros((len(last_sampled), vocab_size))
        self._counted: dict[int, tuple[list[int], int]] = {}  # by slot: a history, and how much of it is in the counts

    def start(
        self, logits: torch.Tensor, samples: Sequence[SamplingMetadata], slots: Sequence[int]
    ) -> Callable[[], StepOutput]:
        """A token for each row of `logits`, which are overwritten. Call the result once the device has caught up."""
        device = self._device
        reporting = [row for row, sampling in enumerate(samples) if sampling.params.logprobs is not None]
        counts = [samples[row].params.logprobs or 0 for row in reporting]
        if reporting:
            rows = send(np.array(reporting), device)
            logprobs = logits[rows].log_softmax(-1)
        if masks := {row: sampling.allowed for row, sampling in enumerate(samples) if sampling.allowed is not None}:
            masked, allowed = send(np.array(list(masks)), device), send(np.stack([*masks.values()]), device)
            logits[masked] = torch.where(allowed, logits[masked], -torch.inf)
        if penalized := [
            (row, slots[row], sampling) for row, sampling in enumerate(samples) if sampling.params.has_penalties
        ]:
            self._count_new_tokens([(slot, sampling) for _, slot, sampling in penalized])
            penalties = [
                (
                    row,
                    slot,
                    sampling.params.repetition_penalty,
                    sampling.params.presence_penalty,
                    sampling.params.frequency_penalty,
                )
                for row, slot, sampling in penalized
            ]
            penalize(logits, self._counts, send(np.array(penalties, np.float32), device))

        settings = [
            (
                sampling.params.temperature,
                sampling.params.top_k,
                sampling.params.top_p,
                sampling.params.min_p,
                sampling.uniform,
                slot,
            )
            for sampling, slot in zip(samples, slots, strict=True)
        ]
        results = [sample(logits, send(np.array(settings, np.float32), device), self._last_sampled)]
        if reporting:
            chosen = logprobs.gather(1, results[0][rows, None].clamp(min=0).long())
            results += [chosen[:, 0], *logprobs.topk(min(max(counts), logits.shape[1]))]
        results = [result.to("cpu", non_blocking=True) for result in results]

        def collect() -> StepOutput:
            tokens, *reported = (result.tolist() for result in results)
            if NOT_FINITE.value in tokens:
                raise TrtkitError(
                    "The model's logits are not finite. If it is stored in float16, it may overflow that type on a "
                    "GPU: convert it with --dtype bfloat16. Otherwise its weights are damaged."
                )
            output = StepOutput(tokens)
            for row, count, own, values, ids in zip(reporting, counts, *reported, strict=True):
                output.logprobs[row] = Logprobs(own, dict(zip(ids[:count], values, strict=False)))
            return output

        return collect

    def _count_new_tokens(self, samples: Sequence[tuple[int, SamplingMetadata]]) -> None:
        """Usually one for each request, so a step's work does not grow with the histories."""
        slots: list[int] = []
        tokens: list[int] = []
        for slot, sampling in samples:
            history, counted = self._counted.get(slot, (None, 0))
            # A history that has not grown was cut back after a broken step.
            if history is not sampling.history or counted >= len(sampling.history):
                counted = self._count_prompt(slot, sampling)
            tokens += sampling.history[counted:]
            slots += [slot] * (len(sampling.history) - counted)
            self._counted[slot] = (sampling.history, len(sampling.history))
        if tokens:
            owners, ids = send(np.array([slots, tokens]), self._device)
            places = owners * self._counts.shape[1] + torch.where(ids == PENDING, self._last_sampled[owners], ids)
            self._counts.view(-1).index_add_(0, places, self._counts.new_full(places.shape, IN_REPLY.value))

    def _count_prompt(self, slot: int, sampling: SamplingMetadata) -> int:
        """Starts a slot's counts afresh. Those that the request left in another slot may no longer be true."""
        self._counted = {other: kept for other, kept in self._counted.items() if kept[0] is not sampling.history}
        prompt = send(np.array(sampling.history[: sampling.prompt_length], np.int64), self._device)
        self._counts[slot].zero_().index_fill_(0, prompt, 1)
        return sampling.prompt_length
