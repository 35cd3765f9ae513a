"""Lets several threads use one engine, with their requests in the same steps."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from trtkit.errors import TrtkitError
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.request import Request


class SharedEngine:
    """Whichever thread is waiting for a result runs the next step, for all. A lone caller pays for no hand-over."""

    def __init__(self, engine: BaseEngine) -> None:
        self.engine = engine
        # These take no lock: the garbage collector may close an abandoned stream in the middle of a step.
        self._added: deque[Request] = deque()
        self._cancelled: deque[Request] = deque()
        self._turn = threading.Condition()
        self._driver: int | None = None  # the thread that is running a step
        self._closed = False

    @contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """Those that are unfinished when the block ends are cancelled before the next step."""
        try:
            self._added.extend(requests)
            yield
        finally:
            unfinished = [request for request in requests if request.finish_reason is None]
            self._cancelled.extend(unfinished)
            for request in unfinished:
                self.engine.abandon(request)

    def run_until(self, done: Callable[[], object]) -> None:
        me = threading.get_ident()
        while not done():
            try:
                with self._turn:
                    self._turn.wait_for(lambda: self._driver is None or done())
                    if self._closed:
                        raise TrtkitError("This model has been closed.")
                    if done():
                        return
                    self._driver = me
                self._step()
            finally:
                with self._turn:
                    if self._driver == me:
                        self._driver = None
                        self._turn.notify_all()

    def close(self) -> None:
        """Waits for the step that is running. Threads that still wait for results get an error."""
        with self._turn:
            was_closed, self._closed = self._closed, True
            self._turn.wait_for(lambda: self._driver is None)
        if not was_closed:
            self.engine.release()

    def _step(self) -> None:
        while self._added:
            if self._added[0].finish_reason is None:
                self.engine.add(self._added[0])
            self._added.popleft()  # only now, so that Ctrl-C cannot lose another thread's request
        while self._cancelled:
            self.engine.cancel(self._cancelled.popleft())
        self.engine.step()
