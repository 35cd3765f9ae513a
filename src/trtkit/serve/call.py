"""One client's request, and the output that waits for that client."""

from __future__ import annotations

import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Literal, NamedTuple

from trtkit.runtime.outputs import CompletionOutput, ReplyFinishReason, ToolCall
from trtkit.runtime.request import FinishReason, Request
from trtkit.runtime.step import Logprobs

# "refused" is for a fault of the request's own that shows only on the way.
Outcome = Literal["finished", "cancelled", "refused", "failed"]


class ScoredPrompt(NamedTuple):
    token_ids: list[int]
    logprobs: list[Logprobs]  # of each but the first; whole once a piece of one of its replies can be taken


class ReplyDelta:
    """What a reply has gained. It is kept in arrays: as objects, 20 log-probabilities take ten times the memory."""

    def __init__(self, index: int, has_logprobs: bool) -> None:
        self.index = index  # of the reply in its call
        self.texts: list[str] = []  # of the content: one for each token, and one more for an end without a token
        self.reasoning: list[str] = []
        self.new_calls: list[int] = []  # the indices of the tool calls that begin here
        self._calls: dict[int, tuple[ToolCall, list[str]]] = {}  # each one's last piece, and its arguments
        self.token_ids = array("i")
        self.finish_reason: ReplyFinishReason | None = None
        self.chosen = array("d") if has_logprobs else None  # each token's log-probability
        if has_logprobs:
            self._counts, self._top_ids, self._top_values = array("B"), array("i"), array("d")

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def tool_calls(self) -> list[ToolCall]:
        """What each has gained."""
        return [replace(last, arguments="".join(arguments)) for last, arguments in self._calls.values()]

    def add_to_call(self, piece: ToolCall) -> None:
        arguments = self._calls[piece.index][1] if piece.index in self._calls else []
        arguments.append(piece.arguments)
        self._calls[piece.index] = (piece, arguments)

    def logprobs(self) -> Iterator[tuple[int, Logprobs]]:
        """With each one's token."""
        assert self.chosen is not None
        alternatives = zip(self._top_ids, self._top_values, strict=True)
        for token, chosen, count in zip(self.token_ids, self.chosen, self._counts, strict=True):
            yield token, Logprobs(chosen, dict(islice(alternatives, count)))

    def add(self, output: CompletionOutput) -> None:
        self.texts.append(output.content)
        self.token_ids.extend(output.token_ids)
        self.finish_reason = output.finish_reason
        if self.chosen is not None:
            for entry in output.logprobs or ():
                self.chosen.append(entry.chosen)
                self._counts.append(len(entry.top))
                self._top_ids.extend(entry.top)
                self._top_values.extend(entry.top.values())


class ClientCall:
    """The replies to each of a request's prompts, numbered in order. The thread that steps the engine fills it."""

    wake: Callable[[], object]  # from its submission to its end

    def __init__(self, streams: bool, values_per_token: int) -> None:
        self.streams = streams
        self.replies = 0
        self.unstarted: deque[Request] = deque()  # not yet handed to the engine
        self.started: list[Request] = []  # and not known to have finished
        self.outcome: Outcome | None = None  # set after the last piece
        self.finish_reason: FinishReason | None = None  # of the reply that ended last
        self.error: str | None = None
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.reasoning_tokens = 0  # of those
        self.scored_prompts: list[ScoredPrompt] = []  # all or none
        self.arrival = time.monotonic()
        self.first_token: float | None = None
        self._values_per_token = values_per_token
        self._taken_tokens = 0
        self._has_begun = False  # its first piece has been offered
        self._cached: dict[int, int] = {}  # by the number of a prompt's first reply
        self._unscored: dict[int, range] = {}  # likewise: the replies that must wait for their prompt's scores
        self._reasoned: dict[int, int] = {}  # by reply: its length when it last reasoned
        self._calls_begun: dict[int, int] = {}  # by reply
        self._pieces: dict[int, ReplyDelta] = {}
        self._lock = threading.Lock()

    @property
    def cached_tokens(self) -> int:
        return sum(self._cached.values())

    @property
    def backlog(self) -> int:
        """The tokens and alternatives that have not been taken."""
        return (self.generated_tokens - self._taken_tokens) * self._values_per_token

    def add_prompt(self, requests: list[Request]) -> None:
        self._cached[self.replies] = 0
        if requests[0].prompt_top_k is not None:
            self.scored_prompts.append(ScoredPrompt(requests[0].tokens.copy(), requests[0].prompt_logprobs))
            self._unscored[self.replies] = range(self.replies, self.replies + len(requests))
        self.replies += len(requests)
        self.unstarted += requests
        self.prompt_tokens += requests[0].prompt_length

    def hear(self, first: int, output: CompletionOutput, request: Request) -> None:
        """`first` is the number of the prompt's first reply."""
        index = first + output.index
        with self._lock:
            if (piece := self._pieces.get(index)) is None:
                piece = self._pieces[index] = ReplyDelta(index, output.logprobs is not None)
                self.first_token = self.first_token or time.monotonic()
                if index == first:
                    self._cached[first] = request.cached_tokens
                    self._unscored.pop(first, None)
            piece.add(output)
            self.generated_tokens += len(output.token_ids)
            if output.reasoning or output.tool_calls:
                self._hear_parsed(piece, output, len(request.tokens) - request.prompt_length)

    def offer_pieces(self, flushes: bool) -> None:
        if self._pieces and (flushes or not self._has_begun):
            self._has_begun = True
            self.wake()

    def take(self) -> list[ReplyDelta]:
        """What each reply has gained since the last time. A slow reader gets fewer, longer pieces."""
        with self._lock:
            pieces, self._pieces, self._taken_tokens = self._pieces, {}, self.generated_tokens
            for replies in self._unscored.values():
                self._pieces |= {index: pieces.pop(index) for index in replies if index in pieces}
        return [pieces[index] for index in sorted(pieces)]

    def _hear_parsed(self, piece: ReplyDelta, output: CompletionOutput, length: int) -> None:
        if output.reasoning:
            piece.reasoning.append(output.reasoning)
            self.reasoning_tokens += length - self._reasoned.get(piece.index, 0)
            self._reasoned[piece.index] = length
        for call in output.tool_calls:
            if call.index >= self._calls_begun.get(piece.index, 0):
                self._calls_begun[piece.index] = call.index + 1
                piece.new_calls.append(call.index)
            piece.add_to_call(call)
