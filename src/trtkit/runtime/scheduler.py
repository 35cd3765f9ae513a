"""Decides which tokens of which requests make up each step. It knows integers and lists, never tensors."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field

from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.blocks import BlockAllocator
from trtkit.runtime.request import NO_SLOT, Request
from trtkit.runtime.step import PENDING, Chunk


@dataclass(slots=True)
class Step:
    budget: int  # tokens that may still join
    chunks: list[Chunk] = field(default_factory=list)
    drawing: list[Request] = field(default_factory=list)  # the owners of the chunks that draw
    scoring: list[tuple[Request, int]] = field(default_factory=list)  # of those that want logits, with their starts
    filling: set[int] = field(default_factory=set)  # published blocks that hold nothing until this step has run


class Scheduler:
    """First come, first served; when blocks run out, the youngest request gives way and is recomputed later.

    A request is admitted only once all before it have had their share of the step. So only the youngest can be part
    way through its prompt, and serving them in order gives every decoding request its token first.

    One step may be in flight when the next is scheduled. Steps run in order, so a slot or block that it still uses
    can be handed on at once.
    """

    def __init__(self, limits: Limits, allocator: BlockAllocator) -> None:
        self.allocator = allocator
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}  # oldest first
        self._max_num_tokens = limits.max_num_tokens
        self._free_slots = list(reversed(range(limits.max_batch_size)))

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if request.slot == NO_SLOT:
            return
        self._publish(request)
        self.allocator.release(request.blocks)
        self._free_slots.append(request.slot)
        request.slot, request.blocks = NO_SLOT, []
        del self.running[request]

    def schedule(self) -> Step:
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
            elif left > 1 or draw is None:
                self._prefill(request, step)
            elif not left and draw.allowed is not None:
                step.budget -= 1  # its next mask depends on the token in flight, and no newcomer may take its place
            elif start < len(request.blocks) * BLOCK_SIZE or self._grow(request):
                if not left:
                    tokens.append(PENDING)
                if request.is_random:
                    draw.uniform = request.uniform(start + 1)
                request.computed = start + 1
                chunks.append(Chunk(request.slot, start, [tokens[start]], request.blocks, draw))
                drawing.append(request)
                step.budget -= 1

    def _grow(self, request: Request) -> bool:
        """Adds a block, unless the request is itself the youngest and has to give way."""
        while not self.allocator.free_blocks:
            youngest = next(reversed(self.running))
            self.remove(youngest)
            youngest.preemptions += 1
            self.add(youngest)
            self.waiting.move_to_end(youngest, last=False)
            if youngest is request:
                return False
        self._publish(request)
        request.blocks.append(self.allocator.allocate())
        return True

    def _admit(self, step: Step) -> None:
        allocator, admitted, deferred = self.allocator, [], 0
        for request in self.waiting:
            if not step.budget or len(self._free_slots) <= deferred:
                break
            # The last token is always computed, since its logits are wanted.
            reusable = len(request.tokens) - 1 if request.draw else 0
            shared, prefix = allocator.match(request.tokens, reusable)
            if not step.filling.isdisjoint(shared):
                deferred += 1  # by the next step, its prefix will have been computed for it
                continue
            missing = -(-len(request.tokens) // BLOCK_SIZE) - len(shared)
            if not self._leaves_room(allocator.free_blocks - allocator.count_idle(shared) - missing):
                break
            allocator.share(shared)
            request.blocks = shared + [allocator.allocate() for _ in range(missing)]
            request.published, request.prefix, request.computed = len(shared), prefix, len(shared) * BLOCK_SIZE
            if not request.preemptions:
                request.cached_tokens = request.computed
            request.slot = self._free_slots.pop()
            self.running[request] = None
            admitted.append(request)
            self._prefill(request, step)
        for request in admitted:
            del self.waiting[request]

    def _leaves_room(self, spare_blocks: int) -> bool:
        """Whether each running request could take its next block. If not, a newcomer would soon be preempted."""
        if spare_blocks >= len(self.running):
            return True
        return spare_blocks >= sum(len(other.blocks) * BLOCK_SIZE < other.max_length - 1 for other in self.running)

    def _prefill(self, request: Request, step: Step) -> None:
        start = request.computed
        end = request.computed = min(len(request.tokens), start + step.budget)
        chunk = Chunk(request.slot, start, request.tokens[start:end], request.blocks)
        if request.draw is None:
            chunk.wants_logits = True
            step.scoring.append((request, start))
        elif end == len(request.tokens):
            chunk.draw = request.draw
            chunk.draw.uniform = request.uniform(end) if request.is_random else 0.0
            step.drawing.append(request)
        step.chunks.append(chunk)
        step.budget -= end - start
        step.filling.update(request.blocks[request.published : end // BLOCK_SIZE])
        self._publish(request)

    def _publish(self, request: Request) -> None:
        """Never called between a request's PENDING token and the update that replaces it."""
        for index in range(request.published, request.computed // BLOCK_SIZE):
            tokens = request.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
            request.prefix = self.allocator.publish(request.blocks[index], request.prefix, tokens)
            request.published = index + 1
