"""Where each request's recurrent state is, and at which positions copies of it are saved.

A state cannot be wound back, so a prefix is reused only from a position at which one was saved. Those are ends of
blocks, since attention layers resume there too. A request saves its state:

- at the end of its prompt, for the same prompt again and for a chat's next turn;
- where it parts from another request, which shows that the prefix is a common one, as a system prompt is;
- at growing distances from its prompt's end, as guesses at where a further question about the same text would begin;
- at its latest full block, in place of the one before, for after a preemption and for a turn that quotes the reply.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto

from trtkit.kernels.batch import StateStep
from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.kv_cache.block_pool import BlockHash
from trtkit.runtime.kv_cache.config import StatePoolConfig
from trtkit.runtime.kv_cache.prefixes import prefix_hash
from trtkit.runtime.kv_cache.saved_states import SavedStates
from trtkit.runtime.request import Request
from trtkit.runtime.step import PENDING, Chunk

# A chat template may end a prompt with tokens that it leaves out of later turns, such as those that open thinking.
_REWRITTEN_TOKENS = 8
_GUESSED_DISTANCES = (64, 256, 1024, 4096)
_FIRST_GUESS = 128  # a shorter prefix is cheap to compute again


class _Reason(Enum):
    EXPECTED = auto()  # a prompt ends here, or two requests part
    GUESS = auto()
    LATEST = auto()


@dataclass(slots=True)
class _Progress:
    position: int  # of the state in the request's own slot, or in the saved one that it resumes from
    resumes_from: BlockHash | None  # until its first chunk
    marks: dict[int, _Reason] = field(default_factory=dict)  # the positions at which it is yet to save
    kept: list[BlockHash] = field(default_factory=list)  # saved states that later requests are expected to want
    latest: BlockHash | None = None


class StateManager:
    def __init__(self, config: StatePoolConfig) -> None:
        self.max_requests = config.num_running
        self.saved = SavedStates(config)
        self._progress: dict[Request, _Progress] = {}
        self._busy: set[BlockHash] = set()  # saved states that this step reads or writes, or a request is to read
        self._replaceable: set[BlockHash] = set()  # `latest` states that no other request has wanted

    def begin_step(self) -> None:
        self._busy = {own.resumes_from for own in self._progress.values() if own.resumes_from}

    def start(self, request: Request) -> None:
        """The state at `request.computed` is a saved one, unless that is 0."""
        resumes_from = prefix_hash(request, request.computed // BLOCK_SIZE - 1) if request.computed else None
        progress = self._progress[request] = _Progress(request.computed, resumes_from)
        if resumes_from:
            self._keep(resumes_from, progress)
            self._busy.add(resumes_from)
        for distance in _GUESSED_DISTANCES:
            if request.prompt_length - distance >= _FIRST_GUESS:
                self.save_at(request, request.prompt_length - distance, is_guess=True)
        self.save_at(request, request.prompt_length - _REWRITTEN_TOKENS)
        self.save_at(request, request.prompt_length - 1)

    def save_at(self, request: Request, position: int, is_guess: bool = False) -> None:
        """Or as close before it as a block ends."""
        progress, position = self._progress[request], position - position % BLOCK_SIZE
        if position > progress.position:
            progress.marks[position] = _Reason.GUESS if is_guess else _Reason.EXPECTED

    def advance(self, request: Request, chunk: Chunk, settled: int) -> list[BlockHash]:
        """Sets the chunk's `state`. Tokens from position `settled` on may be taken back. Returns what it saves."""
        progress = self._progress[request]
        source = self.saved.slots[progress.resumes_from] if progress.resumes_from else chunk.slot
        boundary = settled - settled % BLOCK_SIZE
        saves = self._plan_saves(request, progress, boundary) if boundary > progress.position else {}
        stores = sorted(saves.values())
        if settled > progress.position:
            stores.append((settled, chunk.slot))
        chunk.state = StateStep(chunk.slot, source, progress.position, stores)
        progress.position, progress.resumes_from = settled, None
        return list(saves)

    def free(self, request: Request) -> None:
        progress = self._progress.pop(request)
        for prefix in [*progress.kept, *filter(None, [progress.latest])]:
            self.saved.touch(prefix)
            self._replaceable.discard(prefix)

    def _plan_saves(self, request: Request, progress: _Progress, boundary: int) -> dict[BlockHash, tuple[int, int]]:
        """The position and the slot of each state that is to be saved, up to `boundary`."""
        if request.tokens[boundary - 1] == PENDING:
            return {}
        if progress.latest in self._replaceable:
            self._replaceable.remove(progress.latest)
            if progress.latest not in self._busy:
                self.saved.discard(progress.latest)
        progress.latest = None
        for prefix in progress.kept:  # or they would age during a long reply
            self.saved.touch(prefix)

        saves = {}
        # Later ones first, since they are worth more if slots run short.
        for position in sorted({boundary, *(mark for mark in progress.marks if mark <= boundary)}, reverse=True):
            prefix = prefix_hash(request, position // BLOCK_SIZE - 1)
            reason = progress.marks.pop(position, _Reason.LATEST)
            if prefix not in self.saved.slots:
                slot = self.saved.add(prefix, reason is _Reason.GUESS, len(self._progress), self._busy)
                if slot is None:
                    continue
                saves[prefix] = position, slot
                self._busy.add(prefix)
                if reason is _Reason.LATEST:
                    progress.latest = prefix
                    self._replaceable.add(prefix)
            if reason is _Reason.EXPECTED:
                self._keep(prefix, progress)
        return saves

    def _keep(self, prefix: BlockHash, progress: _Progress) -> None:
        self.saved.touch(prefix)
        self._replaceable.discard(prefix)
        progress.kept.append(prefix)
