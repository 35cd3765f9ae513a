"""A batch as the GPU's kernels read it: one array of integers, so that a step needs one copy."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.attention.kernel import TILE_FIELDS
from trtkit.kernels.cuda.attention.plan import Tiles
from trtkit.kernels.cuda.launch import ceil_div

_ALIGNMENT = 4  # integers; Triton would compile each kernel again for pointers that are not 16-byte aligned


class Sections(NamedTuple):
    """How much room the array has for each thing. It decides every launch of the step, and so names a CUDA graph."""

    tokens: int
    decode_tiles: int
    merges: int
    prefill_tiles: int

    def slices(self) -> list[slice]:
        """In the order of `DeviceBatch`. The block tables take the rest."""
        width = TILE_FIELDS.value
        lengths = [*4 * [self.tokens], self.decode_tiles * width, self.merges, self.prefill_tiles * width]
        starts = list(accumulate((ceil_div(length, _ALIGNMENT) * _ALIGNMENT for length in lengths), initial=0))
        return [*(slice(at, at + length) for at, length in zip(starts, lengths, strict=False)), slice(starts[-1], None)]

    @property
    def size(self) -> int:
        """Without the block tables."""
        return int(self.slices()[-1].start)


@dataclass(frozen=True)
class DeviceBatch:
    tokens: torch.Tensor
    positions: torch.Tensor
    cache_slots: torch.Tensor
    logit_rows: torch.Tensor
    decode_tiles: torch.Tensor
    merges: torch.Tensor
    prefill_tiles: torch.Tensor
    block_tables: torch.Tensor


def padding(sections: Sections, table_entries: int = 1) -> NDArray[np.int32]:
    """A step whose tokens read and write no cache."""
    flat = np.zeros(sections.size + table_entries, np.int32)
    _, _, cache_slots, _, _, merges, *_ = sections.slices()
    flat[cache_slots] = flat[merges] = -1
    return flat


def flatten(batch: Batch, tiles: Tiles, sections: Sections) -> NDArray[np.int32]:
    flat = padding(sections, batch.block_tables.size)
    parts = [batch.tokens, batch.positions, batch.cache_slots, batch.logit_rows, *tiles, batch.block_tables]
    for section, part in zip(sections.slices(), parts, strict=True):
        flat[section][: part.size] = part.ravel()
    return flat


def view(flat: torch.Tensor, sections: Sections) -> DeviceBatch:
    tokens, positions, slots, logit_rows, decode, merges, prefill, tables = (flat[part] for part in sections.slices())
    decode, prefill = decode.view(-1, TILE_FIELDS.value), prefill.view(-1, TILE_FIELDS.value)
    return DeviceBatch(tokens, positions, slots, logit_rows, decode, merges, prefill, tables)
