"""Runs requests of token ids on an executor: schedule, execute, update."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError
from trtkit.model.limits import Limits
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.request import MASK_PATIENCE_SECONDS, NO_SLOT, SECONDS_PER_MASK, Request
from trtkit.runtime.scheduler import PromptShare, Scheduler, SchedulerOutput
from trtkit.runtime.speculative.planner import Speculator
from trtkit.runtime.step import PENDING, Executor, StepOutput


class Engine(BaseEngine):
    preempts = True

    def __init__(
        self,
        executor: Executor,
        limits: Limits,
        *,
        vocab_size: int,
        end_tokens: Iterable[int] = (),
        prompt_share: PromptShare | None = None,
    ) -> None:
        max_length = min(pool.longest(limits.max_seq_len) for pool in executor.pools)
        super().__init__(limits, max_length, vocab_size, end_tokens)
        self.executor, self.prompt_share = executor, prompt_share
        self.speculator: Speculator | None = None  # set before the first step, and closed with the engine
        self._in_flight: tuple[SchedulerOutput, Callable[[], StepOutput]] | None = None
        self._awaiting_masks: dict[Request, float] = {}  # with the time until which each is waited for
        self._mask_deadline = 0.0  # the latest that this step has set
        self._restart()

    @property
    def can_speculate(self) -> bool:
        """If not, a `speculator` proposes nothing: a rejected draft token could not be taken out of the cache."""
        return self.scheduler.kv_cache.can_rewind

    def kv_cache_usage(self) -> tuple[int, int]:
        _, block_pool = self.scheduler.kv_cache.pools[0]
        return block_pool.num_blocks - block_pool.free_blocks, block_pool.num_blocks

    def add(self, request: Request) -> None:
        self._unfinished[request] = None
        self.scheduler.add(request)

    def step(self) -> None:
        """Submits a step and takes in a result: that step's, or the one before where the executor overlaps."""
        try:
            if self._awaiting_masks:
                self._take_masks()
            self._mask_deadline = 0.0
            step = self.scheduler.schedule()
            speculator = self.speculator if self.speculator and self.can_speculate else None
            if speculator:
                speculator.propose(step, self.scheduler.kv_cache)
            due = (step, self.executor.submit(step.chunks)) if step.chunks else None
            if self.executor.overlaps and not speculator:  # a draft token has to know the token before it
                due, self._in_flight = self._in_flight, due
            if due:
                step, wait = due
                self._update(step, wait())
            elif self._awaiting_masks and not step.chunks:  # with nothing else to do, waiting costs nobody
                self._take_mask(next(iter(self._awaiting_masks)), time.monotonic() + MASK_PATIENCE_SECONDS)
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
        """A request may have ended while the step was in flight."""
        if step.scoring_requests or step.logits_requests:
            self._take_prompt_rows(step, output)

        rows: Iterable[tuple[int, Request]] = enumerate(step.sampling_requests)
        if step.has_draft_tokens and self.speculator:
            rows = self.speculator.accepted_rows(step, output.tokens)
        tokens, logprobs = output.tokens, output.logprobs
        for index, request in rows:
            if request.finish_reason:
                continue
            if logprobs and index in logprobs:
                request.logprobs.append(logprobs[index])
            if request.tokens[-1] == PENDING:
                request.tokens.pop()
            self._extend(request, tokens[index])
            if request.constraint:
                self._ask_for_mask(request)

    def _take_prompt_rows(self, step: SchedulerOutput, output: StepOutput) -> None:
        for request, scores in zip(step.scoring_requests, output.scores, strict=True):
            if not request.finish_reason:
                request.prompt_logprobs += scores
        for (request, start), logits in zip(step.logits_requests, output.logits, strict=True):
            if not request.finish_reason:
                self._keep_logits(request, start, logits)

    def _ask_for_mask(self, request: Request) -> None:
        assert request.constraint
        request.awaits_mask = True
        request.constraint.ask()
        self._mask_deadline = max(self._mask_deadline + SECONDS_PER_MASK, time.monotonic() + MASK_PATIENCE_SECONDS)
        self._awaiting_masks[request] = self._mask_deadline

    def _take_masks(self) -> None:
        for request in list(self._awaiting_masks):
            self._take_mask(request, 0)  # every constraint gets going before any is waited for
        for request, deadline in list(self._awaiting_masks.items()):
            self._take_mask(request, deadline)

    def _take_mask(self, request: Request, deadline: float) -> None:
        assert request.constraint
        try:
            mask = request.constraint.mask(deadline)
        except TrtkitError as error:
            request.error, request.is_at_fault = str(error), True
            self._finish(request, "error")
            return
        if mask is not None:
            request.set_mask(mask)
            request.awaits_mask = False
            del self._awaiting_masks[request]

    def _keep_logits(self, request: Request, start: int, rows: NDArray[np.float32]) -> None:
        if request.on_logits:
            request.on_logits(rows[request.logit_rows - start :])  # a preempted request computes some again
        else:
            if request.logits is None:
                request.logits = np.empty((request.prompt_length, rows.shape[1]), np.float32)
            request.logits[start : start + len(rows)] = rows
        request.logit_rows = max(request.logit_rows, start + len(rows))
        if start + len(rows) == request.prompt_length:
            self._finish(request, "length")

    def _restart(self) -> None:
        """After a broken step, such as by Ctrl-C, nothing in the KV cache can be trusted: recompute it all."""
        self._in_flight = None
        self.scheduler = Scheduler(self.limits, self.executor.pools, self.prompt_share)
        if self.speculator:
            self.speculator.restart()
        self._unfinished = {request: None for request in self._unfinished if request.finish_reason is None}
        for request in self._unfinished:
            if request.tokens[-1] == PENDING:
                request.tokens.pop()
            del request.logprobs[len(request.tokens) - request.prompt_length :]
            request.scored = len(request.prompt_logprobs)
            request.slot, request.preempted_in = NO_SLOT, 0
            self.scheduler.add(request)
        self._awaiting_masks.clear()
        for request in self._unfinished:
            if request.constraint:
                request.constraint.restart()
        for request in self._unfinished:
            if request.constraint and request.reply:
                self._ask_for_mask(request)
