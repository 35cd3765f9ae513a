"""Runs requests of token ids on an executor: schedule, execute, update."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.limits import Limits
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.kv_cache.manager import PoolConfig
from trtkit.runtime.request import NO_SLOT, Request
from trtkit.runtime.scheduler import PromptShare, Scheduler, SchedulerOutput
from trtkit.runtime.speculative.planner import Speculator
from trtkit.runtime.speculative.verify import verified
from trtkit.runtime.step import PENDING, Chunk, Executor, StepOutput

# How long a step waits for masks. A request whose mask takes longer misses steps, and the others go on.
_MASK_PATIENCE_SECONDS = 0.005
_SECONDS_PER_MASK = 0.0002  # more for each that the last step asked for


class Engine(BaseEngine):
    def __init__(
        self,
        executor: Executor,
        limits: Limits,
        *,
        vocab_size: int,
        end_tokens: Iterable[int] = (),
        pools: Sequence[PoolConfig] = (),
        prompt_share: PromptShare | None = None,
    ) -> None:
        """Without `pools`, the executor has one, from which no page is freed before its request ends."""
        self.pools = pools or [PoolConfig(executor.num_blocks)]
        super().__init__(limits, min(pool.longest(limits.max_seq_len) for pool in self.pools), vocab_size, end_tokens)
        self.executor, self.prompt_share = executor, prompt_share
        self.speculator: Speculator | None = None  # set before the first step, and closed with the engine
        self._in_flight: tuple[SchedulerOutput, Callable[[], StepOutput]] | None = None
        self._awaiting_masks: dict[Request, float] = {}  # with the time until which each is waited for
        self._mask_deadline = 0.0  # the latest that this step has set
        self._restart()

    def add(self, request: Request) -> None:
        self._unfinished[request] = None
        self.scheduler.add(request)

    def step(self) -> None:
        """Submits a step and takes in a result: that step's, or the one before where the executor overlaps."""
        try:
            if self._awaiting_masks:
                self._take_masks()
            self._mask_deadline = 0.0
            step, speculator = self.scheduler.schedule(), self.speculator
            if speculator:
                speculator.propose(step, self.scheduler.kv_cache)
            due = (step, self.executor.submit(step.chunks)) if step.chunks else None
            if self.executor.overlaps and not speculator:  # a guess has to know the token before it
                due, self._in_flight = self._in_flight, due
            if due:
                step, wait = due
                self._update(step, wait())
            elif self._awaiting_masks and not step.chunks:  # with nothing else to do, waiting costs nobody
                self._take_mask(next(iter(self._awaiting_masks)), time.monotonic() + _MASK_PATIENCE_SECONDS)
            if speculator:
                speculator.learn()
        except BaseException:
            self._restart()
            raise

    def release(self) -> None:
        self._in_flight = None
        self.executor.close()
        if self.speculator:
            self.speculator.close()

    def _remove(self, request: Request) -> None:
        self.scheduler.remove(request)
        if request.constraint and request.sampling:
            self._awaiting_masks.pop(request, None)
            request.constraint.close()
            request.constraint = request.sampling.allowed = None
        if self.speculator:
            self.speculator.forget(request)

    def _update(self, step: SchedulerOutput, output: StepOutput) -> None:
        for index, logprobs in output.logprobs.items():
            if step.sampling_requests[index].finish_reason is None:
                step.sampling_requests[index].logprobs.append(logprobs)

        for request, token in zip(step.sampling_requests, output.tokens, strict=True):
            if request.finish_reason:
                continue  # it ended while this step was in flight
            if request.tokens[-1] == PENDING:
                request.tokens.pop()
            self._extend(request, token)
            if request.constraint:
                self._ask_for_mask(request)

        if step.scoring:
            self._take_logits(step, output)

    def _take_logits(self, step: SchedulerOutput, output: StepOutput) -> None:
        for (request, chunk), rows in zip(step.scoring, output.logits, strict=True):
            if request.finish_reason:
                continue
            if request.sampling and self.speculator:
                for token in verified(request, chunk, rows):
                    self._extend(request, token)
                    if request.constraint:
                        self._ask_for_mask(request)
                        if not self._take_mask(request, time.monotonic() + _MASK_PATIENCE_SECONDS):
                            break
                self.speculator.num_accepted_tokens += request.computed - chunk.start - 1
            else:
                self._keep_logits(request, chunk, rows)

    def _ask_for_mask(self, request: Request) -> None:
        assert request.constraint
        request.awaits_mask = True
        request.constraint.ask()
        self._mask_deadline = max(self._mask_deadline + _SECONDS_PER_MASK, time.monotonic() + _MASK_PATIENCE_SECONDS)
        self._awaiting_masks[request] = self._mask_deadline

    def _take_masks(self) -> None:
        for request in list(self._awaiting_masks):
            self._take_mask(request, 0)  # every constraint gets going before any is waited for
        for request, deadline in list(self._awaiting_masks.items()):
            self._take_mask(request, deadline)

    def _take_mask(self, request: Request, deadline: float) -> bool:
        assert request.constraint and request.sampling
        try:
            mask = request.constraint.mask(deadline)
        except TrtkitError as error:
            request.error, request.is_at_fault = str(error), True
            self._finish(request, "error")
            return False
        if mask is not None:
            request.sampling.allowed, request.awaits_mask = mask, False
            del self._awaiting_masks[request]
        return mask is not None

    def _keep_logits(self, request: Request, chunk: Chunk, rows: NDArray[np.float32]) -> None:
        if request.logits is None:
            request.logits = np.empty((request.prompt_length, rows.shape[1]), np.float32)
        request.logits[chunk.start : chunk.start + len(rows)] = rows
        if chunk.start + len(rows) == request.prompt_length:
            self._finish(request, "length")

    def _restart(self) -> None:
        """After a broken step, such as by Ctrl-C, nothing in the KV cache can be trusted: recompute it all."""
        self._in_flight = None
        self.scheduler = Scheduler(self.limits, self.pools, self.prompt_share)
        if self.speculator:
            self.speculator.restart()
        self._unfinished = {request: None for request in self._unfinished if request.finish_reason is None}
        for request in self._unfinished:
            if request.tokens[-1] == PENDING:
                request.tokens.pop()
            del request.logprobs[len(request.tokens) - request.prompt_length :]
            request.slot, request.preempted_in = NO_SLOT, 0
            self.scheduler.add(request)
        self._awaiting_masks.clear()
        for request in self._unfinished:
            if request.constraint:
                request.constraint.restart()
        for request in self._unfinished:
            if request.constraint and request.reply:
                self._ask_for_mask(request)
