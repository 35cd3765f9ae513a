"""The processes in which llguidance runs. It can overflow its stack, or take any time and memory, on a small schema.

One process reads the vocabulary, and forks a worker for each socket that it is sent. A worker follows the replies of
one call at a time, and the system kills it if it passes a limit.
"""

from __future__ import annotations

import gc
import os
import resource
import signal
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

COMPILE_SECONDS = 2.0  # of CPU time, so that a busy machine refuses no more than an idle one
MASK_SECONDS = 1.0
MEMORY = 256 * 2**20  # beyond the vocabulary
MEMORY_PER_REPLY = 4 * 2**20
_LOOKAHEAD_SECONDS = 0.005  # after which no further mask is begun for draft tokens, since real ones wait behind it
_SLOW_SECONDS = 0.05  # a hundred times an ordinary mask
# llguidance's defaults fail in mid-reply on an object of 500 optional properties.
_PARSER_LIMITS: Any = {"max_items_in_row": 50_000, "step_max_items": 500_000}


class Orders(NamedTuple):
    """Each of `gained` is answered with a `Mask`, and then each of `lookaheads` with a list of them."""

    is_new_call: bool  # nothing of the one before is kept
    ended: list[int]  # replies, by their keys
    gained: Sequence[tuple[int, str | None, list[int]]]  # a key, its grammar if it is new, and its new tokens
    lookaheads: Sequence[tuple[int, list[int]]]  # a key, and draft tokens that may follow


class Mask(NamedTuple):
    bits: bytes
    may_end: bool
    error: str  # empty for none
    is_worn: bool  # the worker has been slow or has grown, and should serve no other call


def main(descriptor: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a worker
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    with Connection(os.dup(descriptor)) as parent:
        tokenizer_json, vocab_size, end_token = parent.recv()
        try:
            vocabulary = LLTokenizer(tokenizer_json, vocab_size, end_token, LLTokenizer.json_slices())
        except ValueError as error:
            parent.send(str(error))
            return
        parent.send(None)

    gc.freeze()  # or a collection in a worker would copy every page of objects
    control = socket.socket(fileno=descriptor)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _Worker(vocabulary).serve(connection)
                finally:
                    os._exit(0)


class _Worker:
    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary
        self._size_at_birth, self._peak_at_birth = psutil.Process().memory_info().vms, _peak_memory()
        self._compiled = lru_cache(maxsize=8)(self._compile)
        self._matchers: dict[int, LLMatcher] = {}
        self._is_slow = False

    def serve(self, connection: Connection) -> None:
        while True:
            orders: Orders = connection.recv()
            if orders.is_new_call:
                self._matchers.clear()
                self._compiled.cache_clear()
            for key in orders.ended:
                self._matchers.pop(key, None)
            for key, grammar, tokens in orders.gained:
                try:
                    if grammar is not None:
                        self._limit_memory()
                        self._matchers[key] = self._compiled(grammar).deep_copy()
                except ValueError as error:
                    connection.send(Mask(b"", False, str(error), is_worn=False))
                else:
                    connection.send(self._mask(self._matchers[key], tokens))
            for key, tokens in orders.lookaheads:
                connection.send(self._masks_ahead(self._matchers[key], tokens))

    def _compile(self, lark: str) -> LLMatcher:
        with _at_most(COMPILE_SECONDS):
            grammar = LLMatcher.grammar_from_lark(lark)
            return LLMatcher(self._vocabulary, grammar, log_level=0, limits=LLParserLimits(**_PARSER_LIMITS))

    def _masks_ahead(self, matcher: LLMatcher, draft_tokens: list[int]) -> list[Mask]:
        """On a copy, since a token that is not allowed leaves a matcher in error for good."""
        masks: list[Mask] = []
        deadline, copy = time.process_time() + _LOOKAHEAD_SECONDS, matcher.deep_copy()
        for token in draft_tokens:
            if copy.is_stopped() or time.process_time() > deadline or (mask := self._mask(copy, [token])).error:
                break
            masks.append(mask)
        return masks

    def _mask(self, matcher: LLMatcher, tokens: list[int]) -> Mask:
        started = time.process_time()
        with _at_most(MASK_SECONDS):
            for token in tokens:
                matcher.consume_token(token)
            bits = matcher.compute_bitmask()
        if time.process_time() - started > _SLOW_SECONDS and not self._is_slow:
            self._is_slow = True
            os.nice(10)  # the engine's threads need the cores more
        has_grown = _peak_memory() > 2 * self._peak_at_birth
        return Mask(bits, matcher.is_accepting(), matcher.get_error()[:1000], self._is_slow or has_grown)

    def _limit_memory(self) -> None:
        limit = self._size_at_birth + MEMORY + MEMORY_PER_REPLY * len(self._matchers)
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@contextmanager
def _at_most(seconds: float) -> Iterator[None]:
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
