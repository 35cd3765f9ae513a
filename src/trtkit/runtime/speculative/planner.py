"""Chooses which guesses are worth their place in a step.

Costs are in plain steps of the same requests, and come from the clock: what a further row costs differs tenfold between
machines, formats and batch sizes.
"""

from __future__ import annotations

import heapq
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from statistics import median
from typing import TYPE_CHECKING

from trtkit.runtime.kv_cache.manager import KVCacheManager
from trtkit.runtime.request import Request
from trtkit.runtime.scheduler import SchedulerOutput
from trtkit.runtime.speculative.estimates import CostEstimate
from trtkit.runtime.speculative.ngram import NgramProposer
from trtkit.runtime.speculative.verify import add_guesses

if TYPE_CHECKING:
    from trtkit.runtime.speculative.draft_model import DraftModel

MAX_DRAFT_TOKENS = 15  # for a request in a step
_MARGIN = 1.15  # by which a guess must promise to repay its cost, as both are only estimates
_BEATS_DRAFT_MODEL = 0.6  # a less likely quotation leaves the request to the draft model
_FRESH_STEPS = 48  # after which the time of a plain step is too old to compare with


class DraftPlan:
    """The guesses of one step, with the tokens that it should yield and what it should cost."""

    def __init__(self, step: SchedulerOutput, kv_cache: KVCacheManager, row_cost: float) -> None:
        self.draft_tokens: dict[Request, list[int]] = {}
        self.row_cost = row_cost
        self.rows = 0
        self._tokens, self._cost = float(step.decoding), 1.0
        self._budget, self._kv_cache = step.budget, kv_cache

    def pays(self, tokens: float, cost: float) -> bool:
        return tokens * self._cost > _MARGIN * cost * self._tokens

    def spend(self, cost: float) -> None:
        self._cost += cost

    def has_room(self, request: Request) -> bool:
        count = len(self.draft_tokens.get(request, ())) + 1
        length = len(request.tokens) + count
        if count > MAX_DRAFT_TOKENS or length >= request.max_length or self.rows == self._budget:
            return False
        return self._kv_cache.allocate_slots(request, length) == length

    def add(self, request: Request, token: int, chance: float) -> bool:
        """Takes a request's next guess, if it pays and fits."""
        if not (self.pays(chance, self.row_cost) and self.has_room(request)):
            return False
        self.draft_tokens.setdefault(request, []).append(token)
        self.rows += 1
        self._tokens += chance
        self._cost += self.row_cost
        return True


class Speculator:
    def __init__(
        self, lookup: bool, draft: DraftModel | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.draft = draft
        self.num_draft_tokens = self.num_accepted_tokens = 0  # tokens, since it was made
        self._uses_ngrams, self._clock = lookup, clock
        self._ngram_proposers: dict[Request, NgramProposer] = {}
        self._row_costs: dict[int, CostEstimate] = {}  # by the batch's size, in powers of two
        self._batch: list[Request] = []
        self._plain_seconds: deque[float] = deque(maxlen=3)  # of that batch
        self._since_plain = 0
        self._step_seconds = 0.0  # what a plain step would take now
        self._timing: tuple[float, int, CostEstimate] | None = (
            None  # the step under way: its start, guesses and their cost
        )

    # TRANSITIONAL: begin
    guessed = property(lambda self: self.num_draft_tokens)
    confirmed = property(lambda self: self.num_accepted_tokens)
    # TRANSITIONAL: end

    def propose(self, step: SchedulerOutput, kv_cache: KVCacheManager) -> None:
        """Adds guesses to a step, unless a prompt keeps the cores busy in it anyway."""
        self._timing = None
        if not step.chunks or step.decoding < len(step.chunks):
            return
        if step.sampling_requests != self._batch:
            self._batch = step.sampling_requests
            self._plain_seconds.clear()
        size = step.decoding.bit_length()
        if size not in self._row_costs:
            self._row_costs[size] = CostEstimate(step.decoding / (step.decoding + 8), patience=64)
        # Kept as a share of what a request costs, which varies less with the batch.
        plan = DraftPlan(step, kv_cache, self._row_costs[size].value / step.decoding)
        if self._plain_seconds and self._since_plain < _FRESH_STEPS:  # if not, this step is the one to compare with
            if self._uses_ngrams:
                self._propose_ngrams(step.sampling_requests, plan)
            if self.draft:
                self.draft.propose(step.sampling_requests, plan, self._step_seconds)
        if plan.rows:
            add_guesses(step, plan.draft_tokens)
            self.num_draft_tokens += plan.rows
        self._timing = (self._clock(), plan.rows, self._row_costs[size])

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
        offers: list[tuple[float, int, int, Iterator[tuple[int, float]]]] = []

        def offer(index: int, guesses: Iterator[tuple[int, float]], least: float = 0.0) -> None:
            token, chance = next(guesses, (0, 0.0))
            if chance >= least and plan.pays(chance, plan.row_cost):
                heapq.heappush(offers, (-chance, index, token, guesses))

        least = _BEATS_DRAFT_MODEL if self.draft and self.draft.is_in_use else 0.0
        for index, request in enumerate(requests):
            if request not in self._ngram_proposers:
                self._ngram_proposers[request] = NgramProposer(request.tokens)
            offer(index, self._ngram_proposers[request].propose(), least)
        while offers:
            doubt, index, token, guesses = heapq.heappop(offers)
            if plan.add(requests[index], token, -doubt):
                offer(index, guesses)
