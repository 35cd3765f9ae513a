"""Samples a step's tokens on the GPU, without waiting for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from trtkit.errors import TrtkitError
from trtkit.kernels.cuda.penalties import IN_REPLY, penalize
from trtkit.kernels.cuda.sampling import NOT_FINITE, sample
from trtkit.kernels.cuda.transfer import send
from trtkit.runtime.executors.torch_reduction import start_scoring
from trtkit.runtime.sampling import biases
from trtkit.runtime.step import PENDING, SamplingMetadata, StepOutput


class CudaSampler:
    def __init__(self, last_sampled: torch.Tensor, vocab_size: int) -> None:
        """`last_sampled` gets the token last sampled for each slot."""
        self._last_sampled, self._device = last_sampled, last_sampled.device
        self._counts = last_sampled.new_zeros((len(last_sampled), vocab_size))
        self._counted: dict[int, tuple[list[int], int]] = {}  # by slot: a history, and how much of it is in the counts

    def start(
        self, logits: torch.Tensor, samples: Sequence[SamplingMetadata], slots: Sequence[int]
    ) -> Callable[[], StepOutput]:
        """A token for each row of `logits`, which are overwritten. Call the result once the device has caught up."""
        device = self._device
        top_ks = {row: own.params.logprobs for row, own in enumerate(samples) if own.params.logprobs is not None}
        if top_ks:
            reporting = send(np.array(list(top_ks)), device)
            logprobs = logits[reporting].log_softmax(-1)
        if masks := {row: own.allowed for row, own in enumerate(samples) if own.allowed is not None}:
            masked, allowed = send(np.array(list(masks)), device), send(np.stack([*masks.values()]), device)
            logits[masked] = torch.where(allowed, logits[masked], -torch.inf)
        if biased := [(row, own) for row, own in enumerate(samples) if own.params.logit_bias or own.params.min_tokens]:
            self._add_biases(logits, biased)
        if penalized := [(row, slots[row], own) for row, own in enumerate(samples) if own.params.has_penalties]:
            self._penalize(logits, penalized)

        settings = [
            (own.params.temperature, own.params.top_k, own.params.top_p, own.params.min_p, own.uniform, slot)
            for own, slot in zip(samples, slots, strict=True)
        ]
        sampled = sample(logits, send(np.array(settings, np.float32), device), self._last_sampled)
        scores = start_scoring(logprobs, sampled[reporting].clamp(min=0), list(top_ks.values())) if top_ks else None
        on_host = sampled.to("cpu", non_blocking=True)

        def collect() -> StepOutput:
            tokens = on_host.tolist()
            if NOT_FINITE.value in tokens:
                _check_finite(tokens, samples)
            return StepOutput(tokens, dict(zip(top_ks, scores(), strict=True)) if scores else {})

        return collect

    def _add_biases(self, logits: torch.Tensor, rows: Sequence[tuple[int, SamplingMetadata]]) -> None:
        tokens, values = zip(*(biases(sampling) for _, sampling in rows), strict=True)
        owners = np.repeat([row for row, _ in rows], [len(own) for own in tokens])
        if len(owners):
            places = send(np.stack([owners, np.concatenate(tokens)]), self._device)
            added = send(np.concatenate(values), self._device).to(logits.dtype)
            logits.index_put_((places[0], places[1]), added, accumulate=True)

    def _penalize(self, logits: torch.Tensor, rows: Sequence[tuple[int, int, SamplingMetadata]]) -> None:
        """Each of `rows` is an index into `logits`, with its request's slot."""
        self._count_new_tokens([(slot, sampling) for _, slot, sampling in rows if not sampling.draft_tokens])
        counts = self._counts
        drafted = [
            index * counts.shape[1] + token for index, (*_, own) in enumerate(rows) for token in own.draft_tokens
        ]
        if drafted:
            # Draft tokens may be rejected, so each row counts its own in a copy.
            counts = counts[send(np.array([slot for _, slot, _ in rows]), self._device)]
            _count_in_reply(counts, send(np.array(drafted), self._device))
            rows = [(row, index, sampling) for index, (row, _, sampling) in enumerate(rows)]
        penalties = [
            (row, slot, own.params.repetition_penalty, own.params.presence_penalty, own.params.frequency_penalty)
            for row, slot, own in rows
        ]
        penalize(logits, counts, send(np.array(penalties, np.float32), self._device))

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
            _count_in_reply(self._counts, places)

    def _count_prompt(self, slot: int, sampling: SamplingMetadata) -> int:
        """Starts a slot's counts afresh. Those that the request left in another slot may no longer be true."""
        self._counted = {other: kept for other, kept in self._counted.items() if kept[0] is not sampling.history}
        prompt = send(np.array(sampling.history[: sampling.prompt_length], np.int64), self._device)
        self._counts[slot].zero_().index_fill_(0, prompt, 1)
        return sampling.prompt_length


def _count_in_reply(counts: torch.Tensor, places: torch.Tensor) -> None:
    """`places` index the flattened counts, and may repeat."""
    counts.view(-1).index_add_(0, places, counts.new_full(places.shape, IN_REPLY.value))


def _check_finite(tokens: list[int], samples: Sequence[SamplingMetadata]) -> None:
    for index, (token, sampling) in enumerate(zip(tokens, samples, strict=True)):
        if token == NOT_FINITE.value and not sampling.is_rejected(tokens, index):
            raise TrtkitError(
                "The model's logits are not finite. If it is stored in float16, it may overflow that type on a "
                "GPU: convert it with --dtype bfloat16. Otherwise its weights are damaged."
            )
