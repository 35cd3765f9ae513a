"""Runs requests of token ids on an executor: schedule, execute, update."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.blocks import BlockAllocator
from trtkit.runtime.request import NO_SLOT, Request
from trtkit.runtime.scheduler import Scheduler, Step
from trtkit.runtime.step import PENDING, Executor, StepOutput


class Engine(BaseEngine):
    def __init__(
        self,
        executor: Executor,
        limits: Limits,
        *,
        vocab_size: int,
        end_tokens: Iterable[int] = (),
        max_idle_blocks: int | None = None,
    ) -> None:
        super().__init__(limits, min(limits.max_seq_len, executor.num_blocks * BLOCK_SIZE), vocab_size, end_tokens)
        self.executor = executor
        self._max_idle_blocks = max_idle_blocks
        self._in_flight: tuple[Step, Callable[[], StepOutput]] | None = None
        self._restart()

    def add(self, request: Request) -> None:
        self._unfinished[request] = None
        self.scheduler.add(request)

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

    def release(self) -> None:
        self._in_flight = None
        self.executor.close()

    def _remove(self, request: Request) -> None:
        self.scheduler.remove(request)

    def _update(self, step: Step, output: StepOutput) -> None:
        for index, logprobs in output.logprobs.items():
            if step.drawing[index].finish_reason is None:
                step.drawing[index].logprobs.append(logprobs)

        for request, token in zip(step.drawing, output.tokens, strict=True):
            if request.finish_reason:
                continue  # it ended while this step was in flight
            if request.tokens[-1] == PENDING:
                request.tokens.pop()
            self._extend(request, token)

        for (request, start), rows in zip(step.scoring, output.logits, strict=True):
            if request.finish_reason:
                continue
            if request.logits is None:
                request.logits = np.empty((request.prompt_length, rows.shape[1]), np.float32)
            request.logits[start : start + len(rows)] = rows
            if start + len(rows) == request.prompt_length:
                self._finish(request, "length")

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
