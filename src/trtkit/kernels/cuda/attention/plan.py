"""Cuts a step's attention into tiles on the host, so that one grid of programs serves any mix of requests."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch
from trtkit.kernels.cuda.attention import kernel
from trtkit.kernels.cuda.launch import ceil_div
from trtkit.model.cache_spec import one_group
from trtkit.model.layers import AttentionSpec
from trtkit.model.spec import ModelSpec

# A request with at most so many tokens in a step, such as draft tokens, gets the small tiles of decoding.
DECODING_TOKENS = 16

# The columns of a tile, as plain integers.
_FIRST_TOKEN, _FIRST_ROW = kernel.FIRST_TOKEN.value, kernel.FIRST_ROW.value
_QUERY_LEN, _SEQ_LEN, _BLOCK_TABLE = kernel.QUERY_LEN.value, kernel.SEQ_LEN.value, kernel.BLOCK_TABLE.value
_SPLIT, _SPLITS = kernel.SPLIT.value, kernel.SPLITS.value

Ints = NDArray[np.int32]


class AttentionPlan(NamedTuple):
    decode: Ints  # [tiles, TILE_FIELDS]
    merges: Ints  # the first of each run of decode tiles that split the same keys
    prefill: Ints


class PlanSize(NamedTuple):
    """The length of each array of an `AttentionPlan`."""

    decode: int
    merges: int
    prefill: int


class TileShape(NamedTuple):
    """All that a plan depends on in a layer's attention. Layers with the same shape use one plan."""

    group: int  # rows for each token
    decode_rows: int
    decode_keys: int
    prefill_rows: int
    tiles_to_fill_card: int


def tile_shape(attention: AttentionSpec, element_bytes: int) -> TileShape:
    decode, prefill = (kernel.choose_tiling(attention, element_bytes, decoding) for decoding in (True, False))
    return TileShape(
        kernel.group_size(attention), decode.rows, decode.keys, prefill.rows, kernel.tiles_to_fill_card(attention)
    )


class AttentionPlanner:
    def __init__(self, shape: TileShape, window: int) -> None:
        """`window` is the longest among the plan's layers, or 0 if one of them sees everything."""
        self._shape, self._window = shape, window

    def plan(self, batch: Batch) -> AttentionPlan:
        query_lens = np.diff(batch.query_starts)
        requests = np.zeros((len(query_lens), kernel.TILE_FIELDS.value), np.int32)
        requests[:, _FIRST_TOKEN] = batch.query_starts[:-1]
        requests[:, _QUERY_LEN] = query_lens
        requests[:, _SEQ_LEN] = batch.lengths
        requests[:, _BLOCK_TABLE] = np.arange(len(query_lens)) * batch.block_tables.shape[1]
        requests[:, _SPLITS] = 1
        # Long programs should start first. This also puts the tiles that are split before the others.
        requests = requests[np.argsort(-batch.lengths, kind="stable")]

        is_decoding = requests[:, _QUERY_LEN] <= DECODING_TOKENS
        decode, merges = self._split_keys(self._split_rows(requests[is_decoding], self._shape.decode_rows))
        return AttentionPlan(decode, merges, self._split_rows(requests[~is_decoding], self._shape.prefill_rows))

    def largest(self, tokens: int, prefill: bool) -> PlanSize:
        """A bound on the plan of any step of up to `tokens` tokens."""
        shape = self._shape
        unsplit = tokens * ceil_div(shape.group, shape.decode_rows)
        prompts = tokens // (DECODING_TOKENS + 1)
        return PlanSize(
            decode=min(unsplit + shape.tiles_to_fill_card, unsplit * kernel.MAX_SPLITS.value),
            merges=min(unsplit, shape.tiles_to_fill_card),
            prefill=tokens * shape.group // shape.prefill_rows + prompts if prefill else 0,
        )

    def _split_rows(self, requests: Ints, rows: int) -> Ints:
        """Tiles of `rows` rows. A request's last rows see the most keys, so they come first."""
        counts = -(-requests[:, _QUERY_LEN] * self._shape.group // rows)
        tiles = np.repeat(requests, counts, axis=0)
        request_ends = np.repeat(np.cumsum(counts), counts)
        tiles[:, _FIRST_ROW] = (request_ends - 1 - np.arange(len(tiles))) * rows
        return tiles

    def _split_keys(self, tiles: Ints) -> tuple[Ints, Ints]:
        """Splits long tiles, so that the step's keys are spread evenly over the card. Also returns the merges."""
        shape = self._shape
        keys = np.minimum(tiles[:, _SEQ_LEN], self._window) if self._window else tiles[:, _SEQ_LEN]
        turns = max(ceil_div(int(keys.sum()), shape.tiles_to_fill_card * shape.decode_keys), 1)  # of the kernel's loop
        splits = np.minimum(-(-keys // (turns * shape.decode_keys)), kernel.MAX_SPLITS.value)
        tiles[:, _SPLITS] = splits

        firsts = np.cumsum(splits, dtype=np.int32) - splits
        tiles = np.repeat(tiles, splits, axis=0)
        tiles[:, _SPLIT] = np.arange(len(tiles)) - np.repeat(firsts, splits)
        return tiles, firsts[splits > 1]


def attention_planners(spec: ModelSpec, element_bytes: int) -> tuple[list[AttentionPlanner], list[int]]:
    """A planner for each distinct `TileShape`, of which most models have one, and the index of each layer's."""
    shapes = [tile_shape(attention, element_bytes) for attention in spec.attentions.values()]
    distinct = list(dict.fromkeys(shapes))
    planners = []
    for shape in distinct:
        caches = [cache for cache, own in zip(spec.caches, shapes, strict=True) if own == shape]
        planners.append(AttentionPlanner(shape, one_group(caches).window))
    return planners, [distinct.index(shape) for shape in shapes]
