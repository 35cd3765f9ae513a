"""Lets several threads use one engine, with their requests in the same steps."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from trtkit.errors import TrtkitError
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.request import Request


class SharedEngine:
    """Whichever thread is waiting for a result runs the next step, for all. A lone caller pays for no hand-over.

    Any thread may call it. A server's `Service` is one such caller, on behalf of its clients.
    """

    def __init__(self, engine: BaseEngine) -> None:
        self.engine = engine
        # These take no lock: the garbage collector may close an abandoned stream in the middle of a step.
        self._added: deque[Request] = deque()
        self._cancelled: deque[Request] = deque()
        self._turn = threading.Condition()
        self._driver: int | None = None  # the thread that has the engine
        self._steps = 0
        self._closed = False

    def add(self, requests: Iterable[Request]) -> None:
        """They join the next step."""
        self._added.extend(requests)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Takes effect before the next step."""
        unfinished = [request for request in requests if request.finish_reason is None]
        self._cancelled.extend(unfinished)
        for request in unfinished:
            self.engine.abandon(request)

    def wait_for_cancellations(self) -> None:
        """Returns once the cancelled requests have given up their slots and blocks, without running a step for that."""
        self._drive(self._apply_cancellations, lambda: self._closed or not self._cancelled)

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """Those that are unfinished when the block ends are cancelled."""
        try:
            self.add(requests)
            yield
        finally:
            self.cancel(requests)

    def run_until(self, done: Callable[[], object]) -> None:
        self._drive(self._step, done)

    def step(self) -> None:
        """Returns once a step has ended, whichever thread ran it."""
        before = self._steps
        self.run_until(lambda: self._steps > before)

    def close(self) -> None:
        """Waits for the step that is running. Threads that still wait for results get an error."""
        with self._turn:
            was_closed, self._closed = self._closed, True
            self._turn.wait_for(lambda: self._driver is None)
        if not was_closed:
            self.engine.release()

    def _drive(self, work: Callable[[], None], done: Callable[[], object]) -> None:
        """Repeats `work`, with the engine to itself, until this thread or another has brought about `done`."""
        me = threading.get_ident()
        while not done():
            try:
                with self._turn:
                    self._turn.wait_for(lambda: self._driver is None or done())
                    if done():
                        return
                    if self._closed:
                        raise TrtkitError("This model has been closed.")
                    self._driver = me
                work()
            finally:
                with self._turn:
                    if self._driver == me:
                        self._driver = None
                        self._turn.notify_all()

    def _step(self) -> None:
        self._apply_cancellations()
        while self._added:
            if self._added[0].finish_reason is None:
                self.engine.add(self._added[0])
            self._added.popleft()  # only now, so that Ctrl-C cannot lose another thread's request
        self.engine.step()
        self._steps += 1

    def _apply_cancellations(self) -> None:
        while self._cancelled:
            self.engine.cancel(self._cancelled.popleft())
