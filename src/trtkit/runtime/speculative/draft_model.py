"""Proposes draft tokens with a smaller model, which follows each request in a KV cache of its own."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from trtkit.errors import TrtkitError
from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.manager import KVCacheManager, chunk_of
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import Request
from trtkit.runtime.speculative.estimates import AcceptanceRates, CostEstimate
from trtkit.runtime.speculative.plan import DraftPlan
from trtkit.runtime.step import Chunk, SamplingMetadata

MAX_REQUESTS = 4  # a larger batch leaves the device no idle time for a draft to use
_GREEDY = SamplingMetadata(SamplingParams(temperature=0, logprobs=0), 0.0, [], 0)
# Acceptance rates are kept for so many ranges of the draft model's own probability, and a last one for all together.
_ANY = 5
_PRIORS = [*((step + 0.5) / _ANY for step in range(_ANY)), 0.8]


class _DraftState:
    """A request as the draft model has seen it: its tokens, and after them the draft tokens."""

    def __init__(self, sequence: Request) -> None:
        self.sequence = sequence
        self.known = len(sequence.tokens)  # how many are the request's
        self.kinds: list[int] = []  # of the draft tokens
        self.acceptance = AcceptanceRates(_PRIORS)
        self.chance = 1.0  # that all the draft tokens are accepted


class DraftModel:
    """Of `engine`, only the executor runs. `vocab_size` is the main model's, which may be padded differently."""

    def __init__(self, engine: Engine, vocab_size: int, clock: Callable[[], float] = time.perf_counter) -> None:
        if not engine.can_speculate:
            raise TrtkitError("This model cannot be a draft model, since its cache cannot drop a rejected token.")
        self._engine, self._vocab_size, self._clock = engine, vocab_size, clock
        self._pass_cost = CostEstimate(0.2, patience=8)
        self.is_in_use = False  # it paid, the last time that it was asked
        self.restart()

    def restart(self) -> None:
        self._kv_cache = KVCacheManager(self._engine.executor.pools)
        self._states: dict[Request, _DraftState] = {}
        self._max_requests = self._kv_cache.max_requests(min(MAX_REQUESTS, self._engine.limits.max_batch_size))

    def forget(self, request: Request) -> None:
        if state := self._states.pop(request, None):
            state.sequence.computed = min(state.sequence.computed, state.known)
            self._kv_cache.free(state.sequence)

    def close(self) -> None:
        self._engine.release()

    def propose(self, requests: Sequence[Request], plan: DraftPlan, step_seconds: float) -> None:
        """A token at a time, for the requests that have no draft token yet, while another pass promises to pay."""
        if len(requests) > self._max_requests:
            self.is_in_use = False
            return
        for request in self._states.keys() - requests:
            self.forget(request)
        active = {
            request: state
            for request in requests
            if request not in plan.draft_tokens and plan.has_room(request) and (state := self._catch_up(request))
        }
        if active:
            self.is_in_use = self._pays(active, plan)
        if active and not self.is_in_use:
            self._pass_cost.fade()
            for state in active.values():
                state.acceptance.fade(_ANY)
        while active and self._pays(active, plan):
            # Catching up with a prompt goes a piece in each step, and a small one if others are waiting.
            proposed = self._run(active, self._engine.prompt_share if len(requests) > 1 else None, step_seconds)
            plan.spend(self._pass_cost.value)
            active = {
                request: active[request]
                for request, token, probability in proposed
                if self._take(request, active[request], token, probability, plan)
            }

    def _pays(self, active: dict[Request, _DraftState], plan: DraftPlan) -> bool:
        tokens = sum(state.chance * state.acceptance.rate(_ANY) for state in active.values())
        return plan.pays(tokens, self._pass_cost.value + len(active) * plan.row_cost)

    def _catch_up(self, request: Request) -> _DraftState | None:
        """Learns from the last draft tokens, and drops the rejected ones."""
        if len(request.tokens) >= self._engine.max_length:
            return None
        if request not in self._states:
            sequence = Request(self._in_own_vocabulary(request.tokens), None, self._engine.max_length, frozenset())
            sequence.cache_salt, sequence.prompt_length = request.cache_salt, request.prompt_length
            sequence.slot = min(set(range(self._max_requests)) - {own.sequence.slot for own in self._states.values()})
            hit = self._kv_cache.find_longest_cache_hit(sequence, len(sequence.tokens) - 1)
            if not self._kv_cache.allocate(sequence, hit):
                return None
            self._states[request] = _DraftState(sequence)
        state = self._states[request]
        sequence, agreed = state.sequence, state.known
        new = self._in_own_vocabulary(request.tokens[agreed:])
        for drafted, token, kind in zip(sequence.tokens[agreed:], new, state.kinds, strict=False):
            state.acceptance.note(kind, drafted == token)
            state.acceptance.note(_ANY, drafted == token)
            if drafted != token:
                break
            agreed += 1
        sequence.tokens[state.known :] = new
        sequence.computed = min(sequence.computed, agreed, len(sequence.tokens) - 1)
        state.known, state.kinds, state.chance = len(sequence.tokens), [], 1.0
        self._kv_cache.cache_full_blocks(sequence)
        self._kv_cache.free_out_of_window(sequence)
        return state

    def _in_own_vocabulary(self, tokens: Sequence[int]) -> list[int]:
        last = self._engine.vocab_size - 1
        return [min(token, last) for token in tokens]

    def _run(
        self, active: dict[Request, _DraftState], share: Callable[[int], int] | None, step_seconds: float
    ) -> list[tuple[Request, int, float]]:
        """One pass: the likeliest next token and its probability, for each request that it gets to the end of."""
        chunks: list[Chunk] = []
        sampling_requests, budget = [], self._engine.limits.max_num_tokens
        if recurrent := self._kv_cache.states:
            recurrent.begin_step()
        for request, state in active.items():
            sequence = state.sequence
            start = sequence.computed
            most = min(budget, share(start)) if share else budget
            end = self._kv_cache.allocate_slots(sequence, min(len(sequence.tokens), start + most, sequence.max_length))
            if end > start:
                chunks.append(chunk_of(sequence, start, end))
                if recurrent:
                    recurrent.advance(sequence, chunks[-1], min(end, state.known))
                if end == len(sequence.tokens):
                    chunks[-1].samples = [_GREEDY]
                    sampling_requests.append(request)
                sequence.computed, budget = end, budget - (end - start)
        if not chunks:
            return []
        started = self._clock()
        output = self._engine.executor.submit(chunks)()
        if step_seconds and all(len(chunk.tokens) < BLOCK_SIZE for chunk in chunks):
            self._pass_cost.note((self._clock() - started) / step_seconds)
        return [
            (request, output.tokens[i], math.exp(output.logprobs[i].chosen))
            for i, request in enumerate(sampling_requests)
        ]

    def _take(self, request: Request, state: _DraftState, token: int, probability: float, plan: DraftPlan) -> bool:
        """Returns whether the request can take a further draft token."""
        kind = min(int(probability * _ANY), _ANY - 1)
        state.sequence.tokens.append(token)
        state.kinds.append(kind)
        state.chance *= state.acceptance.rate(kind)
        return token < self._vocab_size and plan.add(request, token, state.chance) and plan.has_room(request)
