"""Decides which tokens of which requests make up each step. It knows integers and lists, never tensors."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trtkit.model.limits import Limits
from trtkit.runtime.blocks import Prefix
from trtkit.runtime.pages import Pages, Pool, chunk_of
from trtkit.runtime.request import NO_SLOT, Request
from trtkit.runtime.step import PENDING, Chunk

# How many tokens of a prompt, from a given position, may join a step that others are waiting for.
PromptShare = Callable[[int], int]


@dataclass(slots=True)
class Step:
    budget: int  # tokens that may still join
    decoding: int = 0  # the first so many chunks are each one token that draws the next
    chunks: list[Chunk] = field(default_factory=list)
    drawing: list[Request] = field(default_factory=list)  # the owners of the chunks that draw
    scoring: list[tuple[Request, Chunk]] = field(default_factory=list)  # those that want logits, with their owners
    filling: set[Prefix] = field(default_factory=set)  # published blocks that hold nothing until this step has run


class Scheduler:
    """First come, first served; when blocks run out, the youngest request gives way and is recomputed later.

    A request is admitted only once all before it have had their share of the step. So only the youngest can be part
    way through its prompt, and serving them in order gives every decoding request its token first.

    One step may be in flight when the next is scheduled. Steps run in order, so a slot or block that it still uses
    can be handed on at once.
    """

    def __init__(self, limits: Limits, pools: Sequence[Pool], prompt_share: PromptShare | None = None) -> None:
        self.pages = Pages(pools)
        self.allocator = self.pages.pools[0][1]
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}  # oldest first
        self._max_num_tokens = limits.max_num_tokens
        self.prompt_share = prompt_share
        self._free_slots = list(reversed(range(limits.max_batch_size)))
        self._steps = 0

    def add(self, request: Request) -> None:
        request.arrival = self._steps
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if request.slot == NO_SLOT:
            return
        self.pages.close(request)
        self._free_slots.append(request.slot)
        request.slot = NO_SLOT
        del self.running[request]

    def schedule(self) -> Step:
        self._steps += 1
        if self.pages.slides:
            for request in self.running:
                self.pages.slide(request)
        step = Step(self._max_num_tokens)
        waiting_before = len(self.waiting)
        self._continue_running(step)
        # A request preempted just now may have a token in flight, and would only take back the room that it left.
        if self.waiting and len(self.waiting) == waiting_before:
            self._admit(step)
        return step

    def _continue_running(self, step: Step) -> None:
        # The hot loop: it runs for every request in every step.
        chunks, drawing = step.chunks, step.drawing
        for request in list(self.running):
            if request.slot == NO_SLOT:
                break
            tokens, start, draw = request.tokens, request.computed, request.draw
            left = len(tokens) - start
            if not left and start + 1 >= request.max_length:
                self.remove(request)  # its last result is in flight
            elif not left and draw and draw.allowed is not None:
                step.budget -= 1  # its next mask depends on the token in flight, and no newcomer may take its place
            elif start >= request.room and not self._grow(request):
                break
            elif left > 1 or draw is None:
                self._prefill(request, step)
            else:
                if not left:
                    tokens.append(PENDING)
                if request.is_random:
                    draw.uniform = request.uniform(start + 1)
                request.computed = start + 1
                chunks.append(chunk_of(request, start, start + 1, draw))
                drawing.append(request)
                step.budget -= 1
                step.decoding += 1

    def _grow(self, request: Request) -> bool:
        """Makes room for a token, unless the request is itself the youngest and has to give way."""
        self.pages.publish(request)
        while self.pages.extend(request, request.computed + 1) == request.computed:
            youngest = next(reversed(self.running))
            self.remove(youngest)
            youngest.preemptions += 1
            self.waiting[youngest] = None
            self.waiting.move_to_end(youngest, last=False)
            if youngest is request:
                return False
        return True

    def _admit(self, step: Step) -> None:
        admitted, deferred = [], 0
        for request in self.waiting:
            if not step.budget or len(self._free_slots) <= deferred:
                break
            # The last token is always computed, since its logits are wanted.
            matched = self.pages.match(request, len(request.tokens) - 1 if request.draw else 0)
            if not step.filling.isdisjoint(matched):
                deferred += 1  # by the next step, its prefix will have been computed for it
                continue
            if not self.pages.open(request, matched, self.running):
                break
            request.is_long = len(request.tokens) - request.computed > self._max_num_tokens
            if not request.preemptions:
                request.cached_tokens = request.computed
            request.slot = self._free_slots.pop()
            self.running[request] = None
            admitted.append(request)
            self._prefill(request, step)
        for request in admitted:
            del self.waiting[request]

    def _prefill(self, request: Request, step: Step) -> None:
        start, published = request.computed, request.published
        # Short prompts that arrive together go at full speed, since all of them are waiting for the same thing.
        if self.prompt_share and step.decoding and (request.is_long or request.arrival > step.drawing[0].arrival):
            step.budget = min(step.budget, max(self.prompt_share(start), step.decoding))
        end = request.computed = self.pages.extend(request, min(len(request.tokens), start + step.budget))
        chunk = chunk_of(request, start, end)
        if request.draw is None:
            chunk.wants_logits = True
            step.scoring.append((request, chunk))
        elif end == len(request.tokens):
            chunk.draw = request.draw
            chunk.draw.uniform = request.uniform(end) if request.is_random else 0.0
            step.drawing.append(request)
        step.chunks.append(chunk)
        step.budget = step.budget - (end - start) if end == len(request.tokens) else 0
        self.pages.publish(request)
        step.filling.update(request.prefixes[published : request.published])
