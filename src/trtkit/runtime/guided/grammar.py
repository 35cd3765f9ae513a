"""Keeps replies to a JSON schema, by saying which tokens may come next. A worker process does the work."""

from __future__ import annotations

import json
import re
import select
import time
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.runtime.guided.worker import COMPILE_SECONDS, MASK_SECONDS, MEMORY, Mask, Orders
from trtkit.runtime.guided.worker_pool import WorkerPool
from trtkit.runtime.step import TokenMask

MAX_SCHEMA_BYTES = 2**20
MAX_REFERENCES = 1000  # different ones: llguidance follows a chain of them on its stack
_ENCODER = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, allow_nan=False)
_REFERENCE = re.compile(r'"\$ref":"([^"]*)"')
_KILLED = Mask(
    bits=b"",
    may_end=False,
    error=f"it nests too deeply, or takes more than {COMPILE_SECONDS:g} s to compile, {MASK_SECONDS:g} s for a token "
    f"or {MEMORY >> 20} MiB of memory. Make it simpler.",
    is_worn=True,
)


class Grammar(NamedTuple):
    """A schema that is known to compile."""

    schema: str
    first: Mask  # with its bits compressed, since thousands of requests may wait with one each


@dataclass(eq=False)
class _Lookahead:
    """A question for the masks that follow each of a reply's draft tokens."""

    key: int
    draft_tokens: list[int]
    found: list[Mask] | None = None


class JsonConstraint:
    """Follows one reply. Once the value is whole, only end tokens are allowed."""

    __slots__ = ("_lookahead", "_matchers", "found", "grammar", "key", "start", "tokens")

    def __init__(self, matchers: Matchers, grammar: Grammar, key: int, tokens: list[int]) -> None:
        self._matchers, self.grammar, self.key, self.tokens, self.start = matchers, grammar, key, tokens, len(tokens)
        self.found: Mask | None = None

    def first_mask(self) -> TokenMask:
        first = self.grammar.first
        return self._matchers.unpacked(first._replace(bits=zlib.decompress(first.bits)))

    def ask(self) -> None:
        self.found = None
        self._matchers.ask(self)

    def mask(self, deadline: float) -> TokenMask | None:
        self._matchers.wait(self, deadline)
        return self._matchers.unpacked(self.found) if self.found else None

    def ask_ahead(self, draft_tokens: Sequence[int]) -> None:
        self._lookahead = self._matchers.ask_ahead(self, list(draft_tokens))

    def masks_ahead(self, deadline: float) -> list[TokenMask]:
        return self._matchers.masks_ahead(self._lookahead, deadline)

    def restart(self) -> None:
        self._matchers.restart()

    def close(self) -> None:
        self._matchers.end(self)


class Matchers:
    """Those of one call. They live in one worker, which the call has only while some reply is under way.

    Orders go out only when the worker has answered all before, so that neither side can block in a write.
    It is for the thread that prepares the call, and then for the one that steps the engine.
    """

    def __init__(self, pool: WorkerPool) -> None:
        self._pool, self._keys = pool, count()
        self._grammars: dict[str, Grammar] = {}
        self._looks_ahead = True  # until that has cost a worker
        self.restart()

    def restart(self) -> None:
        self._worker: Connection | None = None
        self._readable = select.poll()  # the connection's own `poll` takes as long as a mask
        self._is_worn = False
        self._asked: dict[JsonConstraint, None] = {}  # and not yet sent
        self._lookaheads: dict[_Lookahead, None] = {}  # likewise
        self._sent: deque[JsonConstraint | _Lookahead] = deque()  # and not yet answered
        self._seen: dict[JsonConstraint, int] = {}  # of each reply's tokens, by the worker
        self._ended: list[int] = []

    def grammar(self, schema: Mapping[str, Any]) -> Grammar:
        """Tries a schema, once for all that are equal."""
        if (text := _schema_text(schema)) not in self._grammars:
            with closing(self.follow(Grammar(text, _KILLED), [])) as trial:
                trial.ask()
                while trial.mask(time.monotonic() + 1) is None:
                    pass
            assert trial.found
            self._grammars[text] = Grammar(text, trial.found._replace(bits=zlib.compress(trial.found.bits, 1)))
        return self._grammars[text]

    def follow(self, grammar: Grammar, tokens: list[int]) -> JsonConstraint:
        """`tokens` are a request's own, which hold its prompt and will grow by its reply."""
        return JsonConstraint(self, grammar, next(self._keys), tokens)

    def ask(self, reply: JsonConstraint) -> None:
        self._asked[reply] = None

    def ask_ahead(self, reply: JsonConstraint, draft_tokens: list[int]) -> _Lookahead:
        lookahead = _Lookahead(reply.key, draft_tokens)
        if self._looks_ahead and self._seen.get(reply) == len(reply.tokens):
            self._lookaheads[lookahead] = None
        else:
            lookahead.found = []
        return lookahead

    def masks_ahead(self, lookahead: _Lookahead, deadline: float) -> list[TokenMask]:
        self.wait(lookahead, deadline)
        self._lookaheads.pop(lookahead, None)  # the reply moves on, so it must not be sent later
        masks = []
        with suppress(TrtkitError):  # a dead end is an error only if the reply gets there
            for found in lookahead.found or ():
                masks.append(self.unpacked(found))
        return masks

    def wait(self, question: JsonConstraint | _Lookahead, deadline: float) -> None:
        while question.found is None:
            try:
                worker = self._worker if self._sent and self._worker else self._send()
                if not self._readable.poll(max(0, deadline - time.monotonic()) * 1000):
                    return
                found = worker.recv()
            except (EOFError, OSError) as error:
                if not self._sent:
                    raise TrtkitError(f"No process could be started for JSON output: {error}.") from None
                self._lose_worker()
            else:
                self._sent.popleft().found = found
                self._is_worn |= any(mask.is_worn for mask in (found if isinstance(found, list) else [found]))

    def end(self, reply: JsonConstraint) -> None:
        self._asked.pop(reply, None)
        if self._seen.pop(reply, None) is not None:
            self._ended.append(reply.key)
        if self._seen or self._asked:
            return
        worker, is_reusable = self._worker, not (self._sent or self._is_worn)
        self.restart()
        if worker and is_reusable:
            self._pool.give_back(worker)
        elif worker:
            worker.close()

    def unpacked(self, found: Mask) -> TokenMask:
        if found.error:
            raise _unfit(found.error)
        bits = np.frombuffer(found.bits, np.uint8)
        mask = np.unpackbits(bits, count=self._pool.vocab_size, bitorder="little").view(np.bool_)
        mask[self._pool.ends] = found.may_end  # the matcher knows only the first of them
        if not mask.any():
            raise _unfit("no token of this model can go on from here")
        return mask

    def _send(self) -> Connection:
        is_new_call = self._worker is None
        if self._worker is None:
            self._worker = self._pool.take()
            self._readable.register(self._worker, select.POLLIN)
        gained = [
            (reply.key, None, reply.tokens[self._seen[reply] :])
            if reply in self._seen
            else (reply.key, reply.grammar.schema, reply.tokens[reply.start :])
            for reply in self._asked
        ]
        lookaheads = [(lookahead.key, lookahead.draft_tokens) for lookahead in self._lookaheads]
        orders, self._ended = Orders(is_new_call, self._ended, gained, lookaheads), []
        self._seen.update((reply, len(reply.tokens)) for reply in self._asked)
        self._sent.extend([*self._asked, *self._lookaheads])
        self._asked.clear()
        self._lookaheads.clear()
        self._worker.send(orders)
        return self._worker

    def _lose_worker(self) -> None:
        """A reply whose own mask it was working on fails. Another worker reads the others from their beginnings."""
        if isinstance(self._sent[0], JsonConstraint):
            self._sent[0].found = _KILLED
            self._sent.popleft()
        else:
            self._looks_ahead = False
        unanswered = []
        for question in (*self._sent, *self._asked, *self._lookaheads):
            if isinstance(question, _Lookahead):
                question.found = []
            elif question in self._seen or question in self._asked:
                unanswered.append(question)
        self.restart()
        self._asked = dict.fromkeys(unanswered)


def _schema_text(schema: Mapping[str, Any]) -> str:
    """Refuses what is past the limits that need no compiling."""
    parts, size = [], 0
    try:
        for part in _ENCODER.iterencode(dict(schema)):  # `json.dumps` would hold up other threads to the end
            parts.append(part)
            if (size := size + len(part.encode())) > MAX_SCHEMA_BYTES:
                raise _unfit(f"it is over the limit of {MAX_SCHEMA_BYTES:,} bytes.")
    except (TypeError, ValueError, RecursionError) as error:
        raise _unfit(str(error)) from None
    text = "".join(parts)
    if (references := len(set(_REFERENCE.findall(text)))) > MAX_REFERENCES:
        raise _unfit(f"it has {references:,} different $refs, and the limit is {MAX_REFERENCES:,}.")
    return text


def _unfit(reason: str) -> TrtkitError:
    cause = reason.strip().partition("\n")[0]
    return TrtkitError(f"The JSON schema cannot be enforced: {cause:.300}")
