"""A batch as the GPU's kernels read it: one array of integers, so that a step needs one copy."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.attention import TILE_FIELDS, choose_tiling, group_size
from trtkit.kernels.cuda.launch import ceil_div
from trtkit.model.spec import ModelSpec

_ALIGNMENT = 4  # integers; Triton would compile each kernel again for pointers that are not 16-byte aligned


class Sections(NamedTuple):
    """The length of each part of the array. The block tables take the rest."""

    tokens: int
    positions: int
    cache_slots: int
    logit_rows: int
    decode_tiles: int
    prefill_tiles: int

    def starts(self) -> list[int]:
        starts = [0]
        for length in self:
            starts.append(starts[-1] + ceil_div(length, _ALIGNMENT) * _ALIGNMENT)
        return starts


@dataclass(frozen=True)
class DeviceBatch:
    tokens: torch.Tensor
    positions: torch.Tensor
    cache_slots: torch.Tensor
    logit_rows: torch.Tensor
    decode_tiles: torch.Tensor
    prefill_tiles: torch.Tensor
    block_tables: torch.Tensor


def flatten(batch: Batch, spec: ModelSpec, item: int, padding: int = 0) -> tuple[NDArray[np.int32], Sections]:
    """`padding` adds requests of one token that read and write no cache, and have logits."""
    tokens, requests = len(batch.tokens), len(batch.lengths)
    extra_rows = np.arange(tokens, tokens + padding)
    fields = np.zeros((requests + padding, TILE_FIELDS.value), np.int32)
    fields[:requests, 0] = batch.query_starts[:-1]
    fields[:requests, 2] = batch.query_starts[1:] - batch.query_starts[:-1]
    fields[:requests, 3] = batch.lengths
    fields[:requests, 4] = np.arange(requests) * batch.block_tables.shape[1]
    fields[requests:, 0] = extra_rows
    fields[requests:, 2] = 1
    decodes = fields[:, 2] == 1
    parts = [
        batch.tokens,
        batch.positions,
        batch.cache_slots,
        np.concatenate([batch.logit_rows, extra_rows]),
        _tiles(fields[decodes], group_size(spec), choose_tiling(spec, item, decoding=True).rows),
        _tiles(fields[~decodes], group_size(spec), choose_tiling(spec, item, decoding=False).rows),
    ]
    sections = Sections(*3 * [tokens + padding], *(len(part) for part in parts[3:]))
    starts = sections.starts()
    flat = np.zeros(starts[-1] + batch.block_tables.size, np.int32)
    for start, part in zip(starts, [*parts, batch.block_tables.ravel()], strict=True):
        flat[start : start + len(part)] = part
    flat[starts[2] + tokens : starts[3]] = -1
    return flat, sections


def _tiles(requests: NDArray[np.int32], group: int, rows: int) -> NDArray[np.int32]:
    counts = -(-requests[:, 2] * group // rows)
    tiles = np.repeat(requests, counts, axis=0)
    # A request's last rows see the most keys, and long programs should start first.
    tiles[:, 1] = (np.repeat(np.cumsum(counts), counts) - 1 - np.arange(len(tiles))) * rows
    return tiles.ravel()


def view(flat: torch.Tensor, sections: Sections) -> DeviceBatch:
    starts = sections.starts()
    tokens, positions, slots, logit_rows, decode, prefill = (
        flat[start : start + length] for start, length in zip(starts, sections, strict=False)
    )
    width = TILE_FIELDS.value
    return DeviceBatch(
        tokens, positions, slots, logit_rows, decode.view(-1, width), prefill.view(-1, width), flat[starts[-1] :]
    )
