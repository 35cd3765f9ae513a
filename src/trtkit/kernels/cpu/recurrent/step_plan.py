"""Checks a batch's `StateStep`s, and writes them where the kernels read them."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from trtkit.kernels.batch import MAX_TENTATIVE_TOKENS, Batch, StateStep
from trtkit.kernels.cpu.memory import reserve
from trtkit.kernels.cpu.recorder import Recorder
from trtkit.kernels.cpu.recurrent.layout import REQUEST_WORDS, StepPlan
from trtkit.kernels.cpu.recurrent.state_memory import StateSlots


class StepPlanner:
    def __init__(self, recorder: Recorder, slots: StateSlots) -> None:
        self._slots = slots
        self.max_rows = recorder.limits.max_num_tokens + slots.running * MAX_TENTATIVE_TOKENS
        self.plan = StepPlan(
            requests=reserve(slots.running * REQUEST_WORDS, np.int32),
            store_positions=reserve(slots.running + slots.saved, np.int32),
            store_slots=reserve(slots.running + slots.saved, np.int32),
            row_requests=reserve(self.max_rows, np.int32),
            row_count=recorder.program.counter(),
        )

    def assign(self, batch: Batch) -> None:
        if len(batch.states) != len(batch.lengths):
            raise ValueError("Each request of a model with recurrent layers needs a `StateStep`.")
        words: list[int] = []
        row_requests: list[int] = []
        stores: list[tuple[int, int]] = []
        requests = zip(batch.states, pairwise(batch.query_starts.tolist()), batch.lengths.tolist(), strict=True)
        for index, (state, (first_token, end_token), end) in enumerate(requests):
            start = end - (end_token - first_token)
            self._check(state, start, end)
            words += state.slot, state.source, state.position, state.settled, start, end
            words += (
                first_token - start,
                len(row_requests) - state.position,
                len(stores),
                len(stores) + len(state.stores),
            )
            row_requests += [index] * (end - state.position)
            stores += state.stores
        written = [slot for _, slot in stores]
        if len(set(written)) < len(written) or len({state.slot for state in batch.states}) < len(batch.states):
            raise ValueError("A step would write a state slot twice.")

        plan = self.plan
        plan.requests[: len(words)] = words
        plan.store_positions[: len(stores)] = [position for position, _ in stores]
        plan.store_slots[: len(stores)] = written
        plan.row_requests[: len(row_requests)] = row_requests
        plan.row_count[0] = len(row_requests)

    def _check(self, state: StateStep, start: int, end: int) -> None:
        """Kernels check no bounds."""
        slots = [state.source, *(slot for _, slot in state.stores)]
        if not 0 <= state.slot < self._slots.running or min(slots) < 0 or max(slots) >= sum(self._slots):
            raise ValueError(f"A state slot is outside {self._slots}.")
        positions = [state.position + 1, *(position for position, _ in state.stores)]
        if not 0 <= state.position <= start or state.settled > end or positions != sorted(positions):
            raise ValueError("A request's states must lie in order among its positions.")
        if max(start - state.position, end - state.settled) > MAX_TENTATIVE_TOKENS:
            raise ValueError(f"A request has more than {MAX_TENTATIVE_TOKENS} tentative tokens.")
