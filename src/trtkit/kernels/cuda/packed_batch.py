"""A batch as the GPU's kernels read it: one array of integers, so that a step needs one copy.

In order, it holds the tokens, positions, cache slots and logit rows, each attention plan, and the block tables.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.attention.kernel import TILE_FIELDS
from trtkit.kernels.cuda.attention.plan import AttentionPlan, PlanSize
from trtkit.kernels.cuda.launch import ceil_div

_ALIGNMENT = 4  # integers; Triton would compile each kernel again for pointers that are not 16-byte aligned


class Sections(NamedTuple):
    """How much room the array has for each thing. It decides every launch of the step, and so names a CUDA graph."""

    tokens: int
    plans: tuple[PlanSize, ...]

    @property
    def size(self) -> int:
        """Without the block tables."""
        return int(_slices(self).block_tables.start)


class DevicePlan(NamedTuple):
    """An `AttentionPlan` on the device, padded with unused tiles."""

    decode: torch.Tensor
    merges: torch.Tensor
    prefill: torch.Tensor


@dataclass(frozen=True)
class DeviceBatch:
    tokens: torch.Tensor
    positions: torch.Tensor
    cache_slots: torch.Tensor
    logit_rows: torch.Tensor
    plans: list[DevicePlan]
    block_tables: torch.Tensor


class _BatchSlices(NamedTuple):
    tokens: slice
    positions: slice
    cache_slots: slice
    logit_rows: slice
    plans: list[tuple[slice, slice, slice]]
    block_tables: slice


@lru_cache(maxsize=256)  # more than there are graphs
def _slices(sections: Sections) -> _BatchSlices:
    end = 0

    def take(length: int) -> slice:
        nonlocal end
        start = end
        end += ceil_div(length, _ALIGNMENT) * _ALIGNMENT
        return slice(start, start + length)

    tokens, positions, cache_slots, logit_rows = (take(sections.tokens) for _ in range(4))
    fields = TILE_FIELDS.value
    plans = [(take(plan.decode * fields), take(plan.merges), take(plan.prefill * fields)) for plan in sections.plans]
    return _BatchSlices(tokens, positions, cache_slots, logit_rows, plans, slice(end, None))


def padding(sections: Sections, table_entries: int = 1) -> NDArray[np.int32]:
    """A step whose tokens read and write no cache."""
    slices = _slices(sections)
    flat = np.zeros(sections.size + table_entries, np.int32)
    flat[slices.cache_slots] = -1
    for _, merges, _ in slices.plans:
        flat[merges] = -1
    return flat


def flatten(batch: Batch, plans: Sequence[AttentionPlan], sections: Sections) -> NDArray[np.int32]:
    slices = _slices(sections)
    placed = [
        (slices.tokens, batch.tokens),
        (slices.positions, batch.positions),
        (slices.cache_slots, batch.cache_slots),
        (slices.logit_rows, batch.logit_rows),
        (slices.block_tables, batch.block_tables),
    ]
    for plan_slices, plan in zip(slices.plans, plans, strict=True):
        placed += zip(plan_slices, plan, strict=True)

    flat = padding(sections, batch.block_tables.size)
    for section, array in placed:
        flat[section][: array.size] = array.ravel()
    return flat


def view(flat: torch.Tensor, sections: Sections) -> DeviceBatch:
    slices, fields = _slices(sections), TILE_FIELDS.value
    return DeviceBatch(
        tokens=flat[slices.tokens],
        positions=flat[slices.positions],
        cache_slots=flat[slices.cache_slots],
        logit_rows=flat[slices.logit_rows],
        plans=[
            DevicePlan(flat[decode].view(-1, fields), flat[merges], flat[prefill].view(-1, fields))
            for decode, merges, prefill in slices.plans
        ],
        block_tables=flat[slices.block_tables],
    )
