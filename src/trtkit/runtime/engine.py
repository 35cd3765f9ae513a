"""Runs requests of token ids on an executor: schedule, execute, update."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.blocks import BlockAllocator
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import NO_SLOT, FinishReason, Request
from trtkit.runtime.scheduler import Scheduler, Step
from trtkit.runtime.step import PENDING, Executor, StepOutput


class Engine:
    """For one thread at a time, but for `prepare`. `SharedEngine` lends it to several."""

    def __init__(
        self,
        executor: Executor,
        limits: Limits,
        *,
        vocab_size: int,
        end_tokens: Iterable[int] = (),
        max_idle_blocks: int | None = None,
    ) -> None:
        self.executor = executor
        self.limits = limits
        self.max_length = min(limits.max_seq_len, executor.num_blocks * BLOCK_SIZE)
        self._vocab_size = vocab_size
        self._end_tokens = frozenset(end_tokens)
        self._max_idle_blocks = max_idle_blocks
        self._unfinished: dict[Request, None] = {}
        self._in_flight: tuple[Step, Callable[[], StepOutput]] | None = None
        self._restart()

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def prepare(self, prompt: Sequence[int], params: SamplingParams | None) -> Request:
        """Checks a prompt and makes its request, which without `params` asks for the logits of every position."""
        self._check_length(len(prompt), reply_room=1 if params else 0)
        tokens = self._checked_tokens(prompt)
        if params is None:
            return Request(tokens, None, len(tokens), frozenset())
        max_length = min(self.max_length, len(tokens) + (params.max_tokens or self.max_length))
        end_tokens = frozenset() if params.ignore_eos else self._end_tokens
        return Request(tokens, params, max_length, end_tokens.union(params.stop_token_ids))

    def add(self, request: Request) -> None:
        self._unfinished[request] = None
        self.scheduler.add(request)

    def cancel(self, request: Request) -> None:
        if request.finish_reason is None:
            self._finish(request, "cancelled")

    def step(self) -> None:
        """Submits a step and takes in a result: that step's, or the one before where the executor overlaps."""
        try:
            step = self.scheduler.schedule()
            due = (step, self.executor.submit(step.chunks)) if step.chunks else None
            if self.executor.overlaps:
                due, self._in_flight = self._in_flight, due
            if due:
                step, wait = due
                self._update(step, wait())
        except BaseException:
            self._restart()
            raise

    def generate(self, prompts: Iterable[Sequence[int]], params: SamplingParams | None) -> list[Request]:
        """Runs the prompts to their ends."""
        requests = [self.prepare(prompt, params) for prompt in prompts]
        for request in requests:
            self.add(request)
        while self.busy:
            self.step()
        return requests

    def close(self) -> None:
        for request in list(self._unfinished):
            self.cancel(request)
        self._in_flight = None
        self.executor.close()

    def _update(self, step: Step, output: StepOutput) -> None:
        for index, logprobs in output.logprobs.items():
            if step.drawing[index].finish_reason is None:
                step.drawing[index].logprobs.append(logprobs)

        for request, token in zip(step.drawing, output.tokens, strict=True):
            if request.finish_reason:
                continue  # it ended while this step was in flight
            tokens = request.tokens
            if tokens[-1] == PENDING:
                tokens[-1] = token
            else:
                tokens.append(token)
            reason: FinishReason | None = (
                "stop" if token in request.end_tokens else "length" if len(tokens) >= request.max_length else None
            )
            if request.listener and request.listener(token, reason):
                reason = "stop"
            if reason:
                self._finish(request, reason)

        for (request, start), rows in zip(step.scoring, output.logits, strict=True):
            if request.finish_reason:
                continue
            if request.logits is None:
                request.logits = np.empty((request.prompt_length, rows.shape[1]), np.float32)
            request.logits[start : start + len(rows)] = rows
            if start + len(rows) == request.prompt_length:
                self._finish(request, "length")

    def _finish(self, request: Request, reason: FinishReason) -> None:
        self.scheduler.remove(request)
        request.finish_reason = reason
        request.listener = None
        self._unfinished.pop(request, None)

    def _restart(self) -> None:
        """After a broken step, such as by Ctrl-C, nothing in the KV cache can be trusted: recompute it all."""
        self._in_flight = None
        self.scheduler = Scheduler(self.limits, BlockAllocator(self.executor.num_blocks, self._max_idle_blocks))
        self._unfinished = {request: None for request in self._unfinished if request.finish_reason is None}
        for request in self._unfinished:
            if request.tokens[-1] == PENDING:
                request.tokens.pop()
            del request.logprobs[len(request.tokens) - request.prompt_length :]
            request.slot = NO_SLOT
            self.scheduler.add(request)

    def _check_length(self, length: int, reply_room: int) -> None:
        if not length:
            raise TrtkitError("The prompt is empty.")
        if length + reply_room <= self.max_length:
            return
        if self.max_length < self.limits.max_seq_len:
            holder, remedy = "the KV cache holds", "give the KV cache more room (--kv-cache-tokens)"
        else:
            holder, remedy = "this engine's limit is", "raise --max-seq-len if the model allows it"
        raise TrtkitError(
            f"The prompt has {length} tokens, and {holder} {self.max_length} for prompt and reply together. "
            f"Shorten the prompt, or {remedy}."
        )

    def _checked_tokens(self, prompt: Sequence[int]) -> list[int]:
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError as error:
            raise TrtkitError(f"Token ids must be integers: {error}.") from None
        for extreme in (min(tokens), max(tokens)):
            if not 0 <= extreme < self._vocab_size:
                raise TrtkitError(f"Token id {extreme} is outside the vocabulary, 0 to {self._vocab_size - 1}.")
        return tokens
