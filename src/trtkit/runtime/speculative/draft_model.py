"""Guesses with a smaller model, which follows each request in a KV cache of its own."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.engine import Engine
from trtkit.runtime.kv_cache.manager import Pages, chunk_of
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import Request
from trtkit.runtime.speculative.estimates import Cost, Odds
from trtkit.runtime.speculative.planner import Plan
from trtkit.runtime.step import Chunk, Draw

MAX_REQUESTS = 4  # a larger batch leaves the device no idle time for a draft to use
_LIKELIEST = Draw(SamplingParams(temperature=0, logprobs=0), 0.0, [], 0)
# Guesses go by the probability that the draft gives them, in so many steps. The last kind is any guess.
_ANY = 5
_PRIORS = [*((step + 0.5) / _ANY for step in range(_ANY)), 0.8]


class _Follower:
    """A request as the draft has seen it: its tokens, and after them the draft's own guesses."""

    def __init__(self, shadow: Request) -> None:
        self.shadow = shadow
        self.known = len(shadow.tokens)  # how many are the request's
        self.kinds: list[int] = []  # of the guesses
        self.odds = Odds(_PRIORS)
        self.chance = 1.0  # that all the guesses are right


class DraftModel:
    """Of `engine`, only the executor runs. `vocab_size` is the main model's, which may be padded differently."""

    def __init__(self, engine: Engine, vocab_size: int, clock: Callable[[], float] = time.perf_counter) -> None:
        self._engine, self._vocab_size, self._clock = engine, vocab_size, clock
        self._pass_cost = Cost(0.2, patience=8)
        self.is_in_use = False  # it paid, the last time that it was asked
        self.restart()

    def restart(self) -> None:
        self._pages = Pages(self._engine.pools)
        self._followers: dict[Request, _Follower] = {}

    def forget(self, request: Request) -> None:
        if follower := self._followers.pop(request, None):
            follower.shadow.computed = min(follower.shadow.computed, follower.known)
            self._pages.close(follower.shadow)

    def close(self) -> None:
        self._engine.release()

    def propose(self, requests: Sequence[Request], plan: Plan, step_seconds: float) -> None:
        """Guesses a token at a time for the requests that have no guess yet, while another pass promises to pay."""
        if len(requests) > min(MAX_REQUESTS, self._engine.limits.max_batch_size):
            self.is_in_use = False
            return
        for request in self._followers.keys() - requests:
            self.forget(request)
        active = {
            request: follower
            for request in requests
            if request not in plan.guesses and plan.has_room(request) and (follower := self._follow(request))
        }
        if active:
            self.is_in_use = self._pays(active, plan)
        if active and not self.is_in_use:
            self._pass_cost.fade()
            for follower in active.values():
                follower.odds.fade(_ANY)
        while active and self._pays(active, plan):
            # Catching up with a prompt goes a piece in each step, and a small one if others are waiting.
            drawn = self._run(active, self._engine.prompt_share if len(requests) > 1 else None, step_seconds)
            plan.spend(self._pass_cost.value)
            active = {
                request: active[request]
                for request, token, probability in drawn
                if self._take(request, active[request], token, probability, plan)
            }

    def _pays(self, active: dict[Request, _Follower], plan: Plan) -> bool:
        tokens = sum(follower.chance * follower.odds.chance(_ANY) for follower in active.values())
        return plan.pays(tokens, self._pass_cost.value + len(active) * plan.row_cost)

    def _follow(self, request: Request) -> _Follower | None:
        """Learns from the guesses of last time, and drops the wrong ones."""
        if len(request.tokens) >= self._engine.max_length:
            return None
        if request not in self._followers:
            shadow = Request(self._own(request.tokens), None, self._engine.max_length, frozenset())
            shadow.cache_salt = request.cache_salt
            if not self._pages.open(shadow, self._pages.match(shadow, len(shadow.tokens) - 1)):
                return None
            self._followers[request] = _Follower(shadow)
        follower = self._followers[request]
        shadow, right = follower.shadow, follower.known
        new = self._own(request.tokens[right:])
        for guess, token, kind in zip(shadow.tokens[right:], new, follower.kinds, strict=False):
            follower.odds.note(kind, guess == token)
            follower.odds.note(_ANY, guess == token)
            if guess != token:
                break
            right += 1
        shadow.tokens[follower.known :] = new
        shadow.computed = min(shadow.computed, right, len(shadow.tokens) - 1)
        follower.known, follower.kinds, follower.chance = len(shadow.tokens), [], 1.0
        self._pages.publish(shadow)
        self._pages.slide(shadow)
        return follower

    def _own(self, tokens: Sequence[int]) -> list[int]:
        last = self._engine.vocab_size - 1
        return [min(token, last) for token in tokens]

    def _run(
        self, active: dict[Request, _Follower], share: Callable[[int], int] | None, step_seconds: float
    ) -> list[tuple[Request, int, float]]:
        """One pass: the likeliest next token and its probability, for each request that it gets to the end of."""
        chunks: list[Chunk] = []
        drawing, budget = [], self._engine.limits.max_num_tokens
        for request, follower in active.items():
            shadow = follower.shadow
            shadow.slot, start = len(chunks), shadow.computed
            most = min(budget, share(start)) if share else budget
            end = self._pages.extend(shadow, min(len(shadow.tokens), start + most, shadow.max_length))
            if end > start:
                chunks.append(chunk_of(shadow, start, end, _LIKELIEST if end == len(shadow.tokens) else None))
                drawing += [request] * (end == len(shadow.tokens))
                shadow.computed, budget = end, budget - (end - start)
        if not chunks:
            return []
        started = self._clock()
        output = self._engine.executor.submit(chunks)()
        if step_seconds and all(len(chunk.tokens) < BLOCK_SIZE for chunk in chunks):
            self._pass_cost.note((self._clock() - started) / step_seconds)
        return [(request, output.tokens[i], math.exp(output.logprobs[i].chosen)) for i, request in enumerate(drawing)]

    def _take(self, request: Request, follower: _Follower, token: int, probability: float, plan: Plan) -> bool:
        """Returns whether the request can take a further guess."""
        kind = min(int(probability * _ANY), _ANY - 1)
        follower.shadow.tokens.append(token)
        follower.kinds.append(kind)
        follower.chance *= follower.odds.chance(kind)
        return token < self._vocab_size and plan.add(request, token, follower.chance) and plan.has_room(request)
