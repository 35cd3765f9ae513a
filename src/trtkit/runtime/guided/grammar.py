"""Keeps replies to a grammar, by saying which tokens may come next. A worker process does the work."""

from __future__ import annotations

import select
import time
import zlib
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.runtime.guided.schema_text import unfit
from trtkit.runtime.guided.worker import COMPILE_SECONDS, MASK_SECONDS, MEMORY, Mask, Orders
from trtkit.runtime.guided.worker_pool import WorkerPool
from trtkit.runtime.step import TokenMask

_KILLED = Mask(
    bits=b"",
    may_end=False,
    error=f"it nests too deeply, or takes more than {COMPILE_SECONDS:g} s to compile, {MASK_SECONDS:g} s for a token "
    f"or {MEMORY >> 20} MiB of memory. Make it simpler.",
    is_worn=True,
)


class Grammar(NamedTuple):
    """One that is known to compile."""

    lark: str
    subject: str  # what the user gave, which a refusal names
    first: Mask  # with its bits compressed, since thousands of requests may wait with one each


@dataclass(eq=False)
class _Lookahead:
    """A question for the masks that follow each of a reply's draft tokens."""

    key: int
    draft_tokens: list[int]
    found: list[Mask] | None = None


class GrammarConstraint:
    """Follows one reply. Once the grammar is complete, only end tokens are allowed."""

    __slots__ = ("_lookahead", "_matchers", "found", "grammar", "key", "start", "tokens")

    def __init__(self, matchers: Matchers, grammar: Grammar, key: int, tokens: list[int]) -> None:
        self._matchers, self.grammar, self.key, self.tokens, self.start = matchers, grammar, key, tokens, len(tokens)
        self.found: Mask | None = None

    def first_mask(self) -> TokenMask:
        first = self.grammar.first
        return self._matchers.unpacked(first._replace(bits=zlib.decompress(first.bits)), self.grammar)

    def ask(self) -> None:
        self.found = None
        self._matchers.ask(self)

    def mask(self, deadline: float) -> TokenMask | None:
        self._matchers.wait(self, deadline)
        return self._matchers.unpacked(self.found, self.grammar) if self.found else None

    def ask_ahead(self, draft_tokens: Sequence[int]) -> None:
        self._lookahead = self._matchers.ask_ahead(self, list(draft_tokens))

    def masks_ahead(self, deadline: float) -> list[TokenMask]:
        return self._matchers.masks_ahead(self._lookahead, self.grammar, deadline)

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
        self.vocab_size, self.ends = pool.vocab_size, pool.ends
        self._grammars: dict[str, Grammar] = {}
        self._looks_ahead = True  # until that has cost a worker
        self.restart()

    def restart(self) -> None:
        self._worker: Connection | None = None
        self._readable = select.poll()  # the connection's own `poll` takes as long as a mask
        self._is_worn = False
        self._asked: dict[GrammarConstraint, None] = {}  # and not yet sent
        self._lookaheads: dict[_Lookahead, None] = {}  # likewise
        self._sent: deque[GrammarConstraint | _Lookahead] = deque()  # and not yet answered
        self._seen: dict[GrammarConstraint, int] = {}  # of each reply's tokens, by the worker
        self._ended: list[int] = []

    def grammar(self, lark: str, subject: str) -> Grammar:
        """Tries a grammar, once for all that are equal."""
        if lark not in self._grammars:
            with closing(self.follow(Grammar(lark, subject, _KILLED), [])) as trial:
                trial.ask()
                while trial.mask(time.monotonic() + 1) is None:
                    pass
            assert trial.found
            self._grammars[lark] = Grammar(lark, subject, trial.found._replace(bits=zlib.compress(trial.found.bits, 1)))
        return self._grammars[lark]

    def follow(self, grammar: Grammar, tokens: list[int]) -> GrammarConstraint:
        """`tokens` are a request's own, which hold its prompt and will grow by its reply."""
        return GrammarConstraint(self, grammar, next(self._keys), tokens)

    def ask(self, reply: GrammarConstraint) -> None:
        self._asked[reply] = None

    def ask_ahead(self, reply: GrammarConstraint, draft_tokens: list[int]) -> _Lookahead:
        lookahead = _Lookahead(reply.key, draft_tokens)
        if self._looks_ahead and self._seen.get(reply) == len(reply.tokens):
            self._lookaheads[lookahead] = None
        else:
            lookahead.found = []
        return lookahead

    def masks_ahead(self, lookahead: _Lookahead, grammar: Grammar, deadline: float) -> list[TokenMask]:
        self.wait(lookahead, deadline)
        self._lookaheads.pop(lookahead, None)  # the reply moves on, so it must not be sent later
        masks = []
        with suppress(TrtkitError):  # a dead end is an error only if the reply gets there
            for found in lookahead.found or ():
                masks.append(self.unpacked(found, grammar))
        return masks

    def wait(self, question: GrammarConstraint | _Lookahead, deadline: float) -> None:
        while question.found is None:
            try:
                worker = self._worker if self._sent and self._worker else self._send()
                if not self._readable.poll(max(0, deadline - time.monotonic()) * 1000):
                    return
                found = worker.recv()
            except (EOFError, OSError) as error:
                if not self._sent:
                    raise TrtkitError(f"No process could be started for llguidance: {error}.") from None
                self._lose_worker()
            else:
                # Accepted draft tokens can move a reply on before its answer is read. It has then asked again.
                if (answered := self._sent.popleft()) not in self._asked:
                    answered.found = found
                self._is_worn |= any(mask.is_worn for mask in (found if isinstance(found, list) else [found]))

    def end(self, reply: GrammarConstraint) -> None:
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

    def unpacked(self, found: Mask, grammar: Grammar) -> TokenMask:
        if found.error:
            raise unfit(grammar.subject, found.error)
        bits = np.frombuffer(found.bits, np.uint8)
        mask = np.unpackbits(bits, count=self.vocab_size, bitorder="little").view(np.bool_)
        mask[self.ends] = found.may_end  # the matcher knows only the first of them
        if not mask.any():
            raise unfit(grammar.subject, "no token of this model can go on from here")
        return mask

    def _send(self) -> Connection:
        is_new_call = self._worker is None
        if self._worker is None:
            self._worker = self._pool.take()
            self._readable.register(self._worker, select.POLLIN)
        gained = [
            (reply.key, None, reply.tokens[self._seen[reply] :])
            if reply in self._seen
            else (reply.key, reply.grammar.lark, reply.tokens[reply.start :])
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
        if isinstance(self._sent[0], GrammarConstraint):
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
