"""Runs an engine in a thread of its own, for clients that come and go."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from trtkit.errors import TrtkitError
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.engine import Engine
from trtkit.runtime.outputs import CompletionOutput
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.prompts import Prompt
from trtkit.runtime.reply import prepare_replies
from trtkit.runtime.request import Request
from trtkit.runtime.tokenizer import Tokenizer

DEFAULT_MAX_QUEUE = 1024
# Each is looked for after every token, in the thread that all clients share.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
# Sending every token by itself takes a tenth of a small machine. So streams go out together, on a beat that slows
# with each call up to a limit.
_BEAT_SECONDS_PER_CALL = 0.01
_LONGEST_BEAT_SECONDS = 0.1

Outcome = Literal["finished", "cancelled", "failed"]


class Overloaded(TrtkitError):
    """The same request may be taken later."""


@dataclass(frozen=True)
class Load:
    running: int  # replies that have begun
    waiting: int  # for their first token
    kv_blocks_used: int | None  # None where TensorRT-LLM keeps the cache
    kv_blocks_total: int | None


class Call:
    """One client's request: the replies to each of its prompts, numbered in order. The engine's thread fills it."""

    wake: Callable[[], object]  # from its submission to its end

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self.requests: list[Request] = []
        self.outcome: Outcome | None = None  # set after the last piece
        self.error: str | None = None
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.arrival = time.monotonic()
        self.first_token: float | None = None
        self._has_begun = False  # its first piece has been offered
        self._cached: dict[int, int] = {}  # by the number of a prompt's first reply
        self._pieces: deque[CompletionOutput] = deque()

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    def take(self) -> list[CompletionOutput]:
        """What each reply has gained since the last time. A slow reader gets fewer, longer pieces."""
        gained: dict[int, list[CompletionOutput]] = {}
        for _ in range(len(self._pieces)):
            piece = self._pieces.popleft()
            gained.setdefault(piece.index, []).append(piece)
        return [_joined(gained[index]) for index in sorted(gained)]

    def _add_prompt(self, engine: BaseEngine, tokenizer: Tokenizer | None, prompt: Prompt, how: SamplingParams) -> None:
        first = len(self.requests)
        self._cached[first] = 0
        self.requests += [
            reply.request for reply in prepare_replies(engine, tokenizer, prompt, how, partial(self._hear, first))
        ]
        self.prompt_tokens += self.requests[first].prompt_length

    def _offer_pieces(self, on_beat: bool) -> None:
        if self._pieces and (on_beat or not self._has_begun):
            self._has_begun = True
            self.wake()

    def _hear(self, first: int, piece: CompletionOutput, cached_tokens: int) -> None:
        if piece.index == 0:
            self._cached[first] = cached_tokens
        piece.index += first
        self.first_token = self.first_token or time.monotonic()
        self.generated_tokens += 1
        self._pieces.append(piece)


def _joined(pieces: list[CompletionOutput]) -> CompletionOutput:
    last = pieces[-1]
    tokens = [token for piece in pieces for token in piece.token_ids]
    logprobs = None if last.logprobs is None else [entry for piece in pieces for entry in piece.logprobs or ()]
    return CompletionOutput(last.index, "".join(piece.text for piece in pieces), tokens, last.finish_reason, logprobs)


class Service:
    """Any thread may call it. It takes as many replies as a batch holds, and `max_queue` more."""

    def __init__(self, engine: BaseEngine, tokenizer: Tokenizer | None, max_queue: int = DEFAULT_MAX_QUEUE) -> None:
        self.engine, self.tokenizer = engine, tokenizer
        self.capacity = engine.limits.max_batch_size + max_queue
        self.failure: str | None = None  # why the engine takes no more steps
        self._changed = threading.Condition()
        self._calls: dict[Call, None] = {}
        self._taken = 0  # of the capacity
        self._arrived: list[Call] = []
        self._left: list[Call] = []
        self._closed = False
        self._last_beat = 0.0
        self._thread = threading.Thread(target=self._run, name="trtkit-service", daemon=True)
        self._thread.start()

    def prepare(self, prompts: Sequence[Prompt], params: SamplingParams, streams: bool) -> Call:
        """Checks and tokenizes, unless there is no room anyway."""
        self._check_room(len(prompts) * params.n)
        if len(params.stop) + len(params.stop_token_ids) > MAX_STOPS:
            raise TrtkitError(f"A request may have at most {MAX_STOPS} stop strings and stop tokens.")
        if any(len(stop) > MAX_STOP_LENGTH for stop in params.stop):
            raise TrtkitError(f"A stop string may have at most {MAX_STOP_LENGTH} characters.")
        call = Call(streams)
        for prompt in prompts:
            call._add_prompt(self.engine, self.tokenizer, prompt, params)
        return call

    def submit(self, call: Call, wake: Callable[[], object]) -> None:
        """The engine's thread calls `wake` when the call is over, and for a stream's first piece and each beat."""
        call.wake = wake
        with self._changed:
            self._check_room(len(call.requests))
            self._taken += len(call.requests)
            self._calls[call] = None
            self._arrived.append(call)
            self._changed.notify()

    def cancel(self, call: Call) -> None:
        """Takes effect before the next step."""
        with self._changed:
            if call in self._calls:
                self._left.append(call)

    def load(self) -> Load:
        with self._changed:
            requests = [request for call in self._calls for request in call.requests if not request.finish_reason]
        running = sum(len(request.tokens) > request.prompt_length for request in requests)
        used = total = None
        if isinstance(self.engine, Engine):
            allocator = self.engine.scheduler.allocator
            used, total = allocator.num_blocks - allocator.free_blocks, allocator.num_blocks
        return Load(running, len(requests) - running, used, total)

    def close(self) -> None:
        """Fails the calls that are left, and leaves the engine open."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _check_room(self, replies: int) -> None:
        if replies > self.capacity:
            raise TrtkitError(f"The request asks for {replies} replies, and this server takes {self.capacity} at once.")
        if self._closed:
            raise Overloaded("The server is shutting down.")
        if self._taken + replies > self.capacity:
            raise Overloaded(f"The server is full, with {self._taken} of {self.capacity} replies. Try again later.")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._closed)
                calls, arrived, left, closed = list(self._calls), self._arrived, self._left, self._closed
                self._arrived, self._left = [], []
            if closed:
                self._end(calls, "failed", "The server shut down before the reply was whole.")
                return
            try:
                for call in arrived:
                    for request in call.requests:
                        self.engine.add(request)
                self._end(left, "cancelled")
                self.engine.step()
            except Exception as error:  # whatever it was, no client may be left waiting
                self._recover(calls, error)
            self._report(calls)

    def _report(self, calls: list[Call]) -> None:
        now = time.monotonic()
        if on_beat := now - self._last_beat >= min(len(calls) * _BEAT_SECONDS_PER_CALL, _LONGEST_BEAT_SECONDS):
            self._last_beat = now
        for call in calls:
            if call.outcome:
                continue
            if error := next((request.error for request in call.requests if request.error), None):
                self._end([call], "failed", error)
            elif all(request.finish_reason for request in call.requests):
                self._end([call], "finished")
            elif call.streams:
                call._offer_pieces(on_beat)

    def _recover(self, calls: list[Call], error: Exception) -> None:
        is_known = isinstance(error, TrtkitError)
        logging.getLogger("trtkit").error("A step failed. %s", error, exc_info=not is_known)
        self.failure = str(error) if is_known else f"The engine failed: {error!r}"
        self._end(calls, "failed", self.failure)
        with suppress(Exception):
            self.engine.step()  # with nothing to do, only an engine that is beyond repair fails again
            self.failure = None

    def _end(self, calls: list[Call], outcome: Outcome, error: str | None = None) -> None:
        for call in calls:
            if call.outcome:
                continue
            for request in call.requests:
                self.engine.cancel(request)
            with self._changed:
                del self._calls[call]
                self._taken -= len(call.requests)
            call.error, call.outcome = error, outcome
            call.wake()
            del call.wake  # it may refer back to the call, which would then wait for the garbage collector
