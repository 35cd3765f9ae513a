"""Decides which tokens of which requests make up each step. It knows integers and lists, never tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.kv_cache.block_pool import BlockHash
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.kv_cache.manager import KVCacheManager, chunk_of
from trtkit.runtime.kv_cache.prefixes import common_prefix
from trtkit.runtime.request import NO_SLOT, Request, RequestGroup
from trtkit.runtime.step import PENDING, Chunk, Scoring
from trtkit.runtime.waiting import WaitingQueue

# How many tokens of a prompt, from a given position, may join a step that others are waiting for.
PromptShare = Callable[[int], int]

MAX_SCORING_TOKENS = 512  # of a prompt in a step, since each has a row of logits as long as the vocabulary
_MAX_PASSED_OVER = 16  # in a step, so that a long queue costs no more than a short one
_MAX_COMPARED = 4  # waiting requests, in which one that starts looks for a prefix to save its recurrent state after


@dataclass(slots=True)
class SchedulerOutput:
    budget: int  # tokens that may still join
    decoding: int = 0  # the first so many chunks are each one token that samples the next, but for draft tokens
    chunks: list[Chunk] = field(default_factory=list)
    has_draft_tokens: bool = False
    # Whose each entry of the step's `StepOutput` is.
    sampling_requests: list[Request] = field(default_factory=list)  # of `tokens`
    scoring_requests: list[Request] = field(default_factory=list)  # of `scores`
    logits_requests: list[tuple[Request, int]] = field(default_factory=list)  # of `logits`, with the first position
    filling: set[BlockHash] = field(default_factory=set)  # cached blocks and states that this step has yet to write


class Scheduler:
    """Groups share the slots evenly, and within a group it is first come, first served.

    A step has a token for every decoding request, then the prompts that have begun, and then new ones. When slots or
    blocks run out, the youngest request of the largest group gives way, and is recomputed later.

    One step may be in flight when the next is scheduled. Steps run in order, so a slot or block that it still uses
    can be handed on at once.
    """

    def __init__(self, limits: Limits, pools: Sequence[PoolConfig], prompt_share: PromptShare | None = None) -> None:
        self.kv_cache = KVCacheManager(pools)
        self.waiting = WaitingQueue()
        self.running: dict[Request, None] = {}  # in the order of their admission
        self._held: dict[RequestGroup, int] = {}  # slots, by the groups that have any
        self._max_num_tokens = limits.max_num_tokens
        self.prompt_share = prompt_share
        slots = self.kv_cache.max_requests(min(limits.max_batch_size, limits.max_num_tokens))
        self._free_slots = list(reversed(range(slots)))
        self._steps = 0
        self._short_of_blocks: Request | None = None  # the first that the last step could not admit for that reason
        self._last_shortage = 0  # the last step in which a running request found no free block

    def add(self, request: Request) -> None:
        request.arrival = self._steps
        self.waiting.add(request)

    def remove(self, request: Request) -> None:
        if request.slot == NO_SLOT:
            self.waiting.discard(request)
            return
        self.kv_cache.free(request)
        self._free_slots.append(request.slot)
        request.slot = NO_SLOT
        del self.running[request]
        self._held[request.group] -= 1
        if not self._held[request.group]:
            del self._held[request.group]

    def schedule(self) -> SchedulerOutput:
        self._steps += 1
        if self.kv_cache.has_window:
            for request in self.running:
                self.kv_cache.free_out_of_window(request)
        if self.waiting.lines:
            self._share_slots()
            self._share_blocks()
        step = SchedulerOutput(self._max_num_tokens)
        prompts = self._decode(step)
        if states := self.kv_cache.states:
            states.begin_step()
            for request, chunk in zip(step.sampling_requests, step.chunks, strict=True):
                step.filling.update(states.advance(request, chunk, request.computed))
        if prompts:
            self._continue_prompts(step, prompts)
        if self.waiting.lines:
            self._admit(step, set())
        return step

    def _decode(self, step: SchedulerOutput) -> list[Request]:
        """Returns the running requests that are still in their prompts."""
        # The hot loop: it runs for every request in every step.
        chunks, sampling_requests, prompts = step.chunks, step.sampling_requests, []
        for request in list(self.running):
            slot = request.slot
            if slot == NO_SLOT:
                continue
            tokens, start, sampling = request.tokens, request.computed, request.sampling
            left = len(tokens) - start
            if not left and start + 1 >= request.max_length:
                self.remove(request)  # its last result is in flight
            elif request.constraint and (not left or request.awaits_mask):
                pass  # its next mask is not known yet
            elif start >= request.allocated and not self._grow(request):
                pass
            elif left > 1 or sampling is None:
                prompts.append(request)
            else:
                if not left:
                    tokens.append(PENDING)
                if request.is_random:
                    sampling.uniform = request.uniform(start + 1)
                request.computed = start + 1
                chunks.append(
                    Chunk(slot, start, [tokens[start]], request.tables, request.samples, None, False, request)
                )
                sampling_requests.append(request)
        step.decoding = len(chunks)
        step.budget -= step.decoding
        return prompts

    def _grow(self, request: Request) -> bool:
        """Allocates for one more token, unless the request is preempted. Those before it are in the step already."""
        self.kv_cache.cache_full_blocks(request)
        while self.kv_cache.allocate_slots(request, request.computed + 1) == request.computed:
            running = list(self.running)
            self._last_shortage = self._steps
            self._preempt(self._preemption_victim(running[running.index(request) :]))
            if request.slot == NO_SLOT:
                return False
        return True

    def _share_slots(self) -> None:
        """Frees a slot for each waiting group that has at least two fewer than another."""
        if len(self._held) == len(self.running):
            return
        for slots in sorted(self._held.get(group, 0) for group in self.waiting.lines)[len(self._free_slots) :]:
            if max(self._held.values()) < slots + 2:
                return
            self._preempt(self._preemption_victim(self.running))

    def _share_blocks(self) -> None:
        """Frees blocks for the request that lacked them: those of larger groups, or of requests that overtook it."""
        request, self._short_of_blocks = self._short_of_blocks, None
        if request is None or request not in self.waiting:
            return
        while self.running:
            is_outnumbered = max(self._held.values()) >= self._held.get(request.group, 0) + 2
            was_overtaken = request.group not in self._held and all(o.ticket > request.ticket for o in self.running)
            if not (is_outnumbered or was_overtaken):
                return
            if self.kv_cache.can_allocate(request, self._cache_hit(request), self.running):
                return
            self._preempt(self._preemption_victim(self.running))
            request.group.priority = -math.inf  # or another could take the room, and be preempted in turn, for ever

    def _preemption_victim(self, requests: Iterable[Request]) -> Request:
        return max(requests, key=lambda request: (self._held[request.group], request.ticket))

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        request.preemptions += 1
        request.preempted_in = self._steps
        self.waiting.put_back(request)

    def _continue_prompts(self, step: SchedulerOutput, prompts: list[Request]) -> None:
        """In order, but a prompt that would fill this step leaves half of it to shorter ones of other groups."""
        self._keep_to_share(prompts[0], step)
        if _left(prompts[0]) > step.budget:
            kept = step.budget - step.budget // 2
            step.budget -= kept
            shortest = min(prompts, key=_left)
            self._admit(step, {request.group for request in prompts}, shorter_than=_left(shortest))
            if shortest is not prompts[0] and step.budget:
                prompts.remove(shortest)
                self._prefill(shortest, step)
            step.budget += kept
        for request in prompts:
            if step.budget:
                self._prefill(request, step)

    def _admit(self, step: SchedulerOutput, passed_over: set[RequestGroup], shorter_than: float = math.inf) -> None:
        """A request that cannot start holds up only those that are nearly as long, or whose groups have more slots."""
        # After a shortage, a newcomer would only take the room that was just made.
        if not (step.budget and self._free_slots) or self._last_shortage == self._steps:
            return
        admitted, deferred, most_slots = [], 0, math.inf
        for slots, request in self.waiting.turns(self._held, passed_over):
            if not step.budget or len(self._free_slots) <= deferred:
                break
            if slots > most_slots or len(passed_over) > _MAX_PASSED_OVER:
                break
            if request.preempted_in == self._steps or request.awaits_mask:
                continue  # its last token, or the mask for its next, may be on the way
            hit = self._cache_hit(request)
            left = len(request.tokens) - len(hit) * BLOCK_SIZE
            if not step.filling.isdisjoint(hit):
                deferred += 1  # by the next step, its prefix will have been computed for it
            elif left < shorter_than and self.kv_cache.allocate(request, hit, self.running):
                self._start(request, step)
                admitted.append(request)
            else:
                if left < shorter_than:
                    self._short_of_blocks, shorter_than = self._short_of_blocks or request, left // 2
                passed_over.add(request.group)
                most_slots = slots
        for request in admitted:
            self.waiting.discard(request)

    def _cache_hit(self, request: Request) -> list[BlockHash]:
        """It ends before the first row whose logits are wanted, since the cache holds no logits."""
        first_wanted = 0 if request.wants_logits else request.scored if request.is_scoring else len(request.tokens) - 1
        return self.kv_cache.find_longest_cache_hit(request, first_wanted)

    def _start(self, request: Request, step: SchedulerOutput) -> None:
        request.is_long = _left(request) > self._max_num_tokens
        if not request.preemptions:
            request.cached_tokens = request.computed
        request.set_first_mask()
        request.group.priority = 0  # it buys an early start, and no larger share
        request.slot = self._free_slots.pop()
        self.running[request] = None
        self._held[request.group] = self._held.get(request.group, 0) + 1
        if states := self.kv_cache.states:
            for other in islice(self.waiting.next_up(request.group), _MAX_COMPARED):
                states.save_at(request, common_prefix(request, other))
        self._prefill(request, step)

    def _keep_to_share(self, request: Request, step: SchedulerOutput) -> None:
        """Limits the prefill in a step that decoding requests are waiting for."""
        if not (self.prompt_share and step.decoding):
            return
        # Short prompts that arrive together go at full speed, since all of them are waiting for the same thing.
        if request.is_long or request.arrival > step.sampling_requests[0].arrival:
            step.budget = min(step.budget, max(self.prompt_share(request.computed), step.decoding))

    def _prefill(self, request: Request, step: SchedulerOutput) -> None:
        start, cached_before = request.computed, request.cached_blocks
        self._keep_to_share(request, step)
        if request.is_scoring:
            step.budget = min(step.budget, MAX_SCORING_TOKENS)
        end = request.computed = self.kv_cache.allocate_slots(request, min(len(request.tokens), start + step.budget))
        step.chunks.append(chunk_of(request, start, end))
        if states := self.kv_cache.states:
            step.filling.update(states.advance(request, step.chunks[-1], end))
        _ask_for_rows(request, step)
        step.budget = step.budget - (end - start) if end == len(request.tokens) else 0
        self.kv_cache.cache_full_blocks(request)
        step.filling.update(request.block_hashes[cached_before : request.cached_blocks])


def _ask_for_rows(request: Request, step: SchedulerOutput) -> None:
    """Says what the step's last chunk, which is this request's, wants of its logits."""
    chunk, end = step.chunks[-1], request.computed
    if request.wants_logits:
        chunk.wants_logits = True
        step.logits_requests.append((request, chunk.start))
    # Row i scores token i + 1. Rows that were scored before a preemption are not scored again.
    scored = min(end, request.prompt_length - 1)
    if request.prompt_top_k is not None and request.scored < scored:
        chunk.scoring = Scoring(request.tokens[request.scored + 1 : scored + 1], request.prompt_top_k)
        request.scored = scored
        step.scoring_requests.append(request)
    if request.sampling and end == len(request.tokens):
        request.sampling.uniform = request.uniform(end) if request.is_random else 0.0
        chunk.samples = request.samples
        step.sampling_requests.append(request)


def _left(request: Request) -> int:
    return len(request.tokens) - request.computed
