"""The slots of recurrent states that are kept for prefix reuse, and which prefix each one follows."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Container

from trtkit.runtime.kv_cache.block_pool import BlockHash
from trtkit.runtime.kv_cache.config import SAVED_PER_REQUEST, StatePoolConfig

_GUESSED_SHARE = 4  # one slot in so many


class SavedStates:
    """The least recently used goes first. Guesses have a share of their own, and so never push out other states."""

    def __init__(self, config: StatePoolConfig) -> None:
        self.slots: dict[BlockHash, int] = {}
        self._config = config
        self._max_guesses = min(config.num_saved, config.max_idle) // _GUESSED_SHARE
        self._kept: OrderedDict[BlockHash, None] = OrderedDict()
        self._guesses: OrderedDict[BlockHash, None] = OrderedDict()
        self._free: list[int] = []  # were used before, so their memory is touched already

    def touch(self, prefix: BlockHash) -> None:
        """Counts as a use, after which a guess is kept like any other state."""
        if prefix in self.slots:
            self._guesses.pop(prefix, None)
            self._kept[prefix] = None
            self._kept.move_to_end(prefix)

    def add(self, prefix: BlockHash, is_guess: bool, running: int, busy: Container[BlockHash]) -> int | None:
        """The slot in which to save a new state, if there is one. `running` counts requests, and `busy` states stay."""
        config = self._config
        if is_guess and len(self._guesses) >= self._max_guesses:
            self._evict(self._guesses, busy)
            if len(self._guesses) >= self._max_guesses:
                return None
        if not self._free:
            if len(self.slots) < min(config.num_saved, config.max_idle + SAVED_PER_REQUEST * running):
                self._free.append(config.num_running + len(self.slots))
            else:
                self._evict(self._kept, busy)
        if not self._free:
            return None
        (self._guesses if is_guess else self._kept)[prefix] = None
        self.slots[prefix] = self._free.pop()
        return self.slots[prefix]

    def discard(self, prefix: BlockHash) -> None:
        if prefix in self.slots:
            del (self._guesses if prefix in self._guesses else self._kept)[prefix]
            self._free.append(self.slots.pop(prefix))

    def _evict(self, prefixes: OrderedDict[BlockHash, None], busy: Container[BlockHash]) -> None:
        if oldest := next((prefix for prefix in prefixes if prefix not in busy), None):
            self.discard(oldest)
