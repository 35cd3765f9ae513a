"""Asks the proposers for draft tokens, and learns what they cost.

Costs are in plain steps of the same requests, and come from the clock: what a further row costs differs tenfold between
machines, formats and batch sizes.
"""

from __future__ import annotations

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import Protocol

from trtkit.runtime.kv_cache.manager import KVCacheManager
from trtkit.runtime.request import Request
from trtkit.runtime.scheduler import SchedulerOutput
from trtkit.runtime.speculative.estimates import CostEstimate
from trtkit.runtime.speculative.ngram import NgramProposer
from trtkit.runtime.speculative.plan import DraftPlan
from trtkit.runtime.speculative.verify import add_draft_tokens

_BEATS_DRAFT_MODEL = 0.6  # an n-gram match with a lower acceptance rate leaves the request to the draft model
_FRESH_STEPS = 48  # after which the time of a plain step is too old to compare with


class DraftProposer(Protocol):
    """A source of draft tokens that takes time to ask, such as a draft model."""

    is_in_use: bool  # it paid, the last time that it was asked

    def propose(self, requests: Sequence[Request], plan: DraftPlan, step_seconds: float) -> None: ...

    def forget(self, request: Request) -> None: ...

    def restart(self) -> None: ...

    def close(self) -> None: ...


class Speculator:
    def __init__(
        self, lookup: bool, draft: DraftProposer | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.draft = draft
        self.num_draft_tokens = self.num_accepted_tokens = 0  # since it was made
        self._uses_ngrams, self._clock = lookup, clock
        self._ngram_proposers: dict[Request, NgramProposer] = {}
        self._row_costs: dict[int, CostEstimate] = {}  # by the batch's size, in powers of two
        self._batch: list[Request] = []
        self._plain_seconds: deque[float] = deque(maxlen=3)  # of that batch
        self._since_plain = 0
        self._step_seconds = 0.0  # what a plain step would take now
        self._timing: tuple[float, int, CostEstimate] | None = (
            None  # the step under way: its start, draft rows and row cost
        )

    def propose(self, step: SchedulerOutput, kv_cache: KVCacheManager) -> None:
        """Adds draft tokens to a step, unless a prompt keeps the cores busy in it anyway."""
        self._timing = None
        if not step.chunks or step.decoding < len(step.chunks):
            return
        if step.sampling_requests != self._batch:
            self._batch = step.sampling_requests
            self._plain_seconds.clear()
        size = step.decoding.bit_length()
        if size not in self._row_costs:
            self._row_costs[size] = CostEstimate(step.decoding / (step.decoding + 8), patience=64)
        # Kept as a fraction of what a request costs, which varies less with the batch.
        plan = DraftPlan(step, kv_cache, self._row_costs[size].value / step.decoding)
        if self._plain_seconds and self._since_plain < _FRESH_STEPS:  # if not, this step is the one to compare with
            if self._uses_ngrams:
                self._propose_ngrams(step.sampling_requests, plan)
            if self.draft:
                self.draft.propose(step.sampling_requests, plan, self._step_seconds)
        self._timing = (self._clock(), plan.rows, self._row_costs[size])
        if plan.rows:
            add_draft_tokens(step, plan.draft_tokens)
            self.num_draft_tokens += plan.rows

    def accepted_rows(self, step: SchedulerOutput, tokens: list[int]) -> Iterator[tuple[int, Request]]:
        """The indices of the sampled `tokens` that count. The caller adds each to its request before it takes the next.

        `computed` never counts a draft token before it is accepted, so no block is cached with a wrong token in it.
        """
        samples = (sampling for chunk in step.chunks for sampling in chunk.samples)
        for index, (request, sampling) in enumerate(zip(step.sampling_requests, samples, strict=True)):
            if sampling.draft_tokens:
                if request.finish_reason or sampling.is_rejected(tokens, index):
                    continue
                request.computed += 1
                self.num_accepted_tokens += 1
            yield index, request

    def learn(self) -> None:
        """Called when the step has been executed."""
        if not self._timing:
            return
        started, rows, cost = self._timing
        seconds, requests = self._clock() - started, len(self._batch)
        self._since_plain = self._since_plain + 1 if rows else 0
        if not rows:
            self._plain_seconds.append(seconds)
            cost.fade()
        elif plain := median(self._plain_seconds):
            # No row is free, and none costs more than one of another request would.
            cost.note(min(max((seconds / plain - 1) / rows * requests, 0.04), 1))
        self._step_seconds = seconds / (1 + rows * cost.value / requests)

    def forget(self, request: Request) -> None:
        self._ngram_proposers.pop(request, None)
        if self.draft:
            self.draft.forget(request)

    def restart(self) -> None:
        self._ngram_proposers.clear()
        if self.draft:
            self.draft.restart()

    def close(self) -> None:
        if self.draft:
            self.draft.close()

    def _propose_ngrams(self, requests: Sequence[Request], plan: DraftPlan) -> None:
        """Likeliest first, over all the requests."""
        candidates: list[tuple[float, int, int, Iterator[tuple[int, float]]]] = []  # a heap of each one's next token

        def push_next(index: int, proposals: Iterator[tuple[int, float]], least: float = 0.0) -> None:
            token, chance = next(proposals, (0, 0.0))
            if chance >= least and plan.pays(chance, plan.row_cost):
                heapq.heappush(candidates, (-chance, index, token, proposals))

        least = _BEATS_DRAFT_MODEL if self.draft and self.draft.is_in_use else 0.0
        for index, request in enumerate(requests):
            if request not in self._ngram_proposers:
                self._ngram_proposers[request] = NgramProposer(request.tokens)
            push_next(index, self._ngram_proposers[request].propose(), least)
        while candidates:
            negated_chance, index, token, proposals = heapq.heappop(candidates)
            if plan.add(requests[index], token, -negated_chance):
                push_next(index, proposals)
