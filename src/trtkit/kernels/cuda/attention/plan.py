"""Cuts a step's attention into tiles on the host, so that one grid of programs serves any mix of requests."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.attention.kernel import MAX_SPLITS, TILE_FIELDS, choose_tiling, group_size, tiles_to_fill_card
from trtkit.kernels.cuda.launch import ceil_div
from trtkit.model.spec import ModelSpec

# A request with at most so many tokens in a step, such as draft tokens, gets the small tiles of decoding.
DECODING_TOKENS = 16

Ints = NDArray[np.int32]


class Tiles(NamedTuple):
    decode: Ints  # [tiles, TILE_FIELDS]
    merges: Ints  # the first of each run of decode tiles that split the same keys
    prefill: Ints


class AttentionPlanner:
    def __init__(self, spec: ModelSpec, item: int) -> None:
        self._group, self._enough = group_size(spec), tiles_to_fill_card(spec)
        self._decode, self._prefill = (choose_tiling(spec, item, decoding) for decoding in (True, False))
        self._reach = max(spec.windows) if spec.windows and all(spec.windows) else None

    def plan(self, batch: Batch) -> Tiles:
        counts = np.diff(batch.query_starts)
        requests = np.zeros((len(counts), TILE_FIELDS.value), np.int32)
        requests[:, 0] = batch.query_starts[:-1]
        requests[:, 2] = counts
        requests[:, 3] = batch.lengths
        requests[:, 4] = np.arange(len(counts)) * batch.block_tables.shape[1]
        requests[:, 6] = 1
        # Long programs should start first.
        requests = requests[np.argsort(-batch.lengths, kind="stable")]
        decodes = requests[:, 2] <= DECODING_TOKENS
        decode, merges = self._split_keys(self._split_rows(requests[decodes], self._decode.rows))
        return Tiles(decode, merges, self._split_rows(requests[~decodes], self._prefill.rows))

    def most(self, tokens: int, prefill: bool) -> tuple[int, int, int]:
        """The most decode tiles, merges and prefill tiles that a step of up to `tokens` tokens can have."""
        unsplit = tokens * ceil_div(self._group, self._decode.rows)
        prompts = tokens // (DECODING_TOKENS + 1)
        return (
            min(unsplit + self._enough, unsplit * MAX_SPLITS.value),
            min(unsplit, self._enough),
            tokens * self._group // self._prefill.rows + prompts if prefill else 0,
        )

    def _split_rows(self, requests: Ints, rows: int) -> Ints:
        counts = -(-requests[:, 2] * self._group // rows)
        tiles = np.repeat(requests, counts, axis=0)
        # A request's last rows see the most keys.
        tiles[:, 1] = (np.repeat(np.cumsum(counts), counts) - 1 - np.arange(len(tiles))) * rows
        return tiles

    def _split_keys(self, tiles: Ints) -> tuple[Ints, Ints]:
        """By length, so that no program reads more than an even share of all the step's keys."""
        keys = np.minimum(tiles[:, 3], self._reach) if self._reach else tiles[:, 3]
        share = max(ceil_div(int(keys.sum()), self._enough * self._decode.keys), 1) * self._decode.keys
        tiles[:, 6] = splits = np.minimum(-(-keys // share), MAX_SPLITS.value)
        firsts = np.cumsum(splits, dtype=np.int32) - splits
        tiles = np.repeat(tiles, splits, axis=0)
        tiles[:, 5] = np.arange(len(tiles)) - np.repeat(firsts, splits)
        return tiles, firsts[splits > 1]
