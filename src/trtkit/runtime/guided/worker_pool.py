"""Starts the processes of `worker.py`, and lends them out."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection

from trtkit.errors import TrtkitError
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.guided import worker as grammar_worker
from trtkit.runtime.text.tokenizer import Tokenizer

_MAX_IDLE_WORKERS = 16
# It imports what this process would, and nothing from the working directory, which may be a model's folder.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {grammar_worker.__name__} import main; main(int(sys.argv[1]))"


class WorkerPool:
    """For any thread. A process ends when its socket is closed, so none outlives this one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self.vocab_size = vocab_size
        self.ends = sorted(token for token in end_tokens if 0 <= token < vocab_size)
        if not self.ends:
            raise TrtkitError("This model has no end token, which a reply needs when it is held to a grammar.")
        self.owner = os.getpid()
        self._tokenizer = tokenizer
        self._idle: deque[Connection] = deque()
        self._lock = threading.Lock()
        self._forker: _Forker | None = None

    def take(self) -> Connection:
        with self._lock:
            while self._idle:
                if not (worker := self._idle.pop()).poll():  # only one that was killed has something to say
                    return worker
            with suppress(OSError):
                if self._forker:
                    return self._forker.fork()
            self._forker = _Forker(self._tokenizer.as_json(), max(self.vocab_size, self._tokenizer.size), self.ends[0])
            return self._forker.fork()

    def give_back(self, worker: Connection) -> None:
        if len(self._idle) < _MAX_IDLE_WORKERS:
            self._idle.append(worker)
        else:
            worker.close()


_pools: weakref.WeakKeyDictionary[BaseEngine, WorkerPool] = weakref.WeakKeyDictionary()


def pool_of(engine: BaseEngine, tokenizer: Tokenizer) -> WorkerPool:
    if engine in _pools and _pools[engine].owner != os.getpid():
        del _pools[engine]  # a forked process must not talk to its parent's workers
    return _pools.get(engine) or _pools.setdefault(engine, WorkerPool(tokenizer, engine.vocab_size, engine.end_tokens))


class _Forker:
    def __init__(self, tokenizer_json: str, vocab_size: int, end_token: int) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(theirs.fileno()), *map(str, filter(None, sys.path))],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        weakref.finalize(self, _stop, self._control, process)
        try:
            with Connection(os.dup(self._control.fileno())) as connection:
                connection.send((tokenizer_json, vocab_size, end_token))
                error = connection.recv()
        except (EOFError, OSError):
            raise TrtkitError(f"llguidance did not start. Check that {sys.executable} can import it.") from None
        if error:
            raise TrtkitError(f"JSON output and tools do not work with this model's tokenizer: {error}")

    def fork(self) -> Connection:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
            return Connection(ours.detach())


def _stop(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    process.kill()  # in a forked process, which has no such child, neither does anything
    process.wait()
