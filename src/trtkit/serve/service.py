"""Admits the calls of clients that come and go, and waits for their replies in a thread of its own."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from trtkit.errors import TrtkitError
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.shared import SharedEngine
from trtkit.runtime.text.prompts import Prompt
from trtkit.runtime.text.reply import Preparer
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.call import ClientCall, Outcome
from trtkit.serve.limits import (
    DEFAULT_MAX_QUEUE,
    MAX_BACKLOG,
    MAX_LOGIT_BIASES,
    MAX_PROMPT_LOGPROBS,
    MAX_PROMPT_TOKENS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
)

__all__ = ["DEFAULT_MAX_QUEUE", "Load", "Overloaded", "Service", "check_stops"]

# Sending every token by itself takes a tenth of a small machine. So streams are flushed together, at an interval
# that grows with each call up to a limit. In seconds.
_FLUSH_INTERVAL_PER_CALL = 0.01
_MAX_FLUSH_INTERVAL = 0.1
# A larger request can take seconds and hundreds of megabytes to prepare. So it has few threads, and its own.
_LARGE_BYTES = 2**16
_THREADS_FOR_LARGE, _THREADS_FOR_SMALL = 2, 16
_TOO_LARGE = (
    f"An answer may hold {MAX_BACKLOG:,} tokens and alternatives in all. Stream it, or lower n, max_tokens or the "
    "number of log-probabilities."
)
_TOO_MANY_SCORES = (
    f"The prompts' log-probabilities may hold {MAX_PROMPT_LOGPROBS:,} tokens and alternatives in all. Ask for fewer "
    "alternatives, or send the prompts in several requests."
)
_READ_TOO_SLOWLY = f"The stream was read so slowly that it fell {MAX_BACKLOG:,} tokens and alternatives behind."


class Overloaded(TrtkitError):
    """The same request may be taken later."""


@dataclass(frozen=True)
class Load:
    running: int  # replies that have begun
    waiting: int  # for their first token
    kv_blocks_used: int | None  # None where TensorRT-LLM keeps the cache
    kv_blocks_total: int | None


def check_stops(count: int) -> None:
    """A server calls it before it looks at each of them."""
    if count > MAX_STOPS:
        raise TrtkitError(f"A request may have at most {MAX_STOPS} stop strings and stop tokens.")


class Service:
    """Any thread may call it. It takes as many replies as a batch holds, and `max_queue` more.

    The largest call under way counts as one reply, so that no single call can fill the queue.
    """

    def __init__(self, shared: SharedEngine, tokenizer: Tokenizer | None, max_queue: int = DEFAULT_MAX_QUEUE) -> None:
        self._shared, self.engine, self.tokenizer = shared, shared.engine, tokenizer
        self.capacity = self.engine.limits.max_batch_size + max_queue
        self.failure: str | None = None  # why the engine takes no more steps
        self._changed = threading.Condition()
        self._calls: dict[ClientCall, None] = {}
        self._taken = 0  # of the capacity
        self._left: list[ClientCall] = []
        self._closed = False
        self._last_flush = 0.0
        # TensorRT-LLM serves in order of arrival, and cannot be told to make way. So a call leaves slots for others.
        batch = self.engine.limits.max_batch_size
        self._most_started = sys.maxsize if self.engine.preempts else max(1, batch * 7 // 8)
        self._for_large = ThreadPoolExecutor(_THREADS_FOR_LARGE, "trtkit-large")
        self._for_small = ThreadPoolExecutor(_THREADS_FOR_SMALL, "trtkit-small")
        self._thread = threading.Thread(target=self._run, name="trtkit-service", daemon=True)
        self._thread.start()

    def threads_for(self, request_bytes: int) -> ThreadPoolExecutor:
        """Where a request of that size is read and prepared."""
        return self._for_large if request_bytes > _LARGE_BYTES else self._for_small

    def prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        streams: bool,
        cache_salt: str | None = None,
        priority: int = 0,
    ) -> ClientCall:
        """Checks and tokenizes, unless there is no room anyway."""
        with self._changed:
            self._check_room(len(prompts) * params.n)
        check_stops(len(params.stop) + len(params.stop_token_ids))
        if any(len(stop) > MAX_STOP_LENGTH for stop in params.stop):
            raise TrtkitError(f"A stop string may have at most {MAX_STOP_LENGTH} characters.")
        if len(params.logit_bias or ()) > MAX_LOGIT_BIASES:
            raise TrtkitError(f"logit_bias may name at most {MAX_LOGIT_BIASES:,} tokens.")
        values_per_token = 1 + (params.logprobs or 0)
        call = ClientCall(streams, values_per_token)
        preparer = Preparer(self.engine, self.tokenizer, priority, MAX_PROMPT_TOKENS, cache_salt)
        for prompt in prompts:
            replies = preparer.replies(prompt, params, partial(call.hear, call.replies))
            call.add_prompt([reply.request for reply in replies])
            if call.scored_prompts and call.prompt_tokens * (1 + (params.prompt_logprobs or 0)) > MAX_PROMPT_LOGPROBS:
                raise TrtkitError(_TOO_MANY_SCORES)
        # Without a stated length, or without alternatives, replies mostly end long before the limit.
        most_tokens = sum(request.max_length - request.prompt_length for request in call.unstarted)
        if not streams and params.logprobs and params.max_tokens and most_tokens * values_per_token > MAX_BACKLOG:
            raise TrtkitError(_TOO_LARGE)
        return call

    def submit(self, call: ClientCall, wake: Callable[[], object]) -> None:
        """The service's thread calls `wake` when the call is over, and for a stream's first piece and each flush."""
        call.wake = wake
        with self._changed:
            self._check_room(call.replies)
            self._taken += call.replies
            self._calls[call] = None
            self._changed.notify()

    def cancel(self, call: ClientCall) -> None:
        """Takes effect before the next step."""
        with self._changed:
            if call in self._calls:
                self._left.append(call)

    def load(self) -> Load:
        with self._changed:
            requests = [request for call in self._calls for request in call.started if not request.finish_reason]
            unstarted = sum(len(call.unstarted) for call in self._calls)
        running = sum(len(request.tokens) > request.prompt_length for request in requests)
        used, total = self.engine.kv_cache_usage() or (None, None)
        return Load(running, len(requests) - running + unstarted, used, total)

    def close(self) -> None:
        """Fails the calls that are left, and leaves the engine open."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def finish_preparing(self) -> None:
        """Waits for what was handed to `threads_for`, and ends those threads."""
        self._for_large.shutdown()
        self._for_small.shutdown()

    def _check_room(self, replies: int) -> None:
        if replies > self.capacity:
            raise TrtkitError(f"The request asks for {replies} replies, and this server takes {self.capacity} at once.")
        if self._closed:
            raise Overloaded("The server is shutting down.")
        excess = self._taken + replies - self.capacity
        if excess > 0 and excess >= max(call.replies for call in self._calls):
            raise Overloaded(f"The server is full, with {self._taken} replies under way. Try again later.")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._calls or self._closed)
                calls, left, closed = list(self._calls), self._left, self._closed
                self._left = []
            if closed:
                self._end(calls, "failed", "The server shut down before the reply was whole.")
                return
            try:
                self._end(left, "cancelled")
                for call in calls:
                    while call.unstarted and len(call.started) < self._most_started:
                        call.started.append(call.unstarted.popleft())
                        self._shared.add(call.started[-1:])
                self._shared.step()
            except Exception as error:  # whatever it was, no client may be left waiting
                self._recover(calls, error)
            self._report(calls)

    def _report(self, calls: list[ClientCall]) -> None:
        now = time.monotonic()
        interval = min(len(calls) * _FLUSH_INTERVAL_PER_CALL, _MAX_FLUSH_INTERVAL)
        if flushes := now - self._last_flush >= interval:
            self._last_flush = now
        for call in calls:
            if call.outcome:
                continue
            if ended := [request for request in call.started if request.finish_reason]:
                call.started = [request for request in call.started if not request.finish_reason]
                call.finish_reason = ended[-1].finish_reason
                if failed := next((request for request in ended if request.error), None):
                    self._end([call], "refused" if failed.is_at_fault else "failed", failed.error)
                    continue
            if not (call.started or call.unstarted):
                self._end([call], "finished")
            elif call.backlog > MAX_BACKLOG:
                self._end([call], "refused", _READ_TOO_SLOWLY if call.streams else _TOO_LARGE)
            elif call.streams:
                call.offer_pieces(flushes)

    def _recover(self, calls: list[ClientCall], error: Exception) -> None:
        is_known = isinstance(error, TrtkitError)
        logging.getLogger("trtkit").error("A step failed. %s", error, exc_info=not is_known)
        self.failure = str(error) if is_known else f"The engine failed: {error!r}"
        self._end(calls, "failed", self.failure)
        with suppress(Exception):
            self._shared.step()  # with nothing to do, only an engine that is beyond repair fails again
            self.failure = None

    def _end(self, calls: list[ClientCall], outcome: Outcome, error: str | None = None) -> None:
        for call in calls:
            if call.outcome:
                continue
            self._shared.cancel(call.started)
            self._shared.wait_for_cancellations()
            with self._changed:
                del self._calls[call]
                self._taken -= call.replies
            call.started.clear()
            call.unstarted.clear()
            call.error, call.outcome = error, outcome
            call.wake()
            del call.wake  # it may refer back to the call, which would then wait for the garbage collector
