"""What the scheduler hands to an executor, and what comes back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch
from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.params import SamplingParams

# Stands for the token that the step before is still drawing for the same slot.
PENDING = -1

TokenMask = NDArray[np.bool_]  # as long as the vocabulary


@dataclass(slots=True)
class Draw:
    """An order to sample a token from a chunk's last position."""

    params: SamplingParams
    uniform: float  # in [0, 1): the token is the first, in id order, at which the kept probability passes this share
    history: list[int]  # prompt and reply so far, for penalties; the last may be PENDING
    prompt_length: int
    allowed: TokenMask | None = None  # no other token can be drawn; it follows the last token, so that is never PENDING


@dataclass(slots=True)
class Chunk:
    """One request's share of a step."""

    slot: int  # below max_batch_size, and the request's own for as long as it runs
    start: int  # position of the first token
    tokens: list[int]  # PENDING only ever comes alone
    blocks: list[int]  # the request's block table, covering these tokens; entries before its window are stale
    draw: Draw | None = None
    wants_logits: bool = False  # of every position; such a chunk has no draw
    window_blocks: list[int] | None = None  # its table in the second pool, where the windowed layers have one


@dataclass(slots=True)
class Logprobs:
    """Of the model's own distribution, before masks, penalties, temperature and filters."""

    chosen: float
    top: dict[int, float]


@dataclass(slots=True)
class StepOutput:
    tokens: list[int]  # one for each chunk that has a draw, in order
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by index into `tokens`, where asked for
    logits: list[NDArray[np.float32]] = field(default_factory=list)  # one for each chunk that wants them


class Executor(Protocol):
    num_blocks: int
    # Whether a step may be submitted while the one before is still running. Steps always run in order.
    overlaps: bool

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        """Starts a step and returns the function that waits for it. Nothing in `chunks` is read after the return."""

    def close(self) -> None: ...


def pack(chunks: Sequence[Chunk]) -> Batch:
    counts = np.array([len(chunk.tokens) for chunk in chunks], np.int32)
    lengths = np.array([chunk.start for chunk in chunks], np.int32) + counts
    query_starts = np.zeros(len(chunks) + 1, np.int32)
    np.cumsum(counts, out=query_starts[1:])
    owners = np.repeat(np.arange(len(chunks)), counts)
    positions = np.arange(len(owners), dtype=np.int32) + (lengths - query_starts[1:])[owners]

    pools = [[chunk.blocks for chunk in chunks]]
    if chunks[0].window_blocks is not None:
        pools.append([chunk.window_blocks or [] for chunk in chunks])
    width = -(-max(chunk.start + len(chunk.tokens) for chunk in chunks) // BLOCK_SIZE)
    tables = np.zeros((len(pools), len(chunks), width), np.int32)
    for number, pool in enumerate(pools):
        for owner, blocks in enumerate(pool):
            tables[number, owner, : len(blocks)] = blocks[:width]
    slots = np.ascontiguousarray(tables[:, owners, positions // BLOCK_SIZE]) * BLOCK_SIZE + positions % BLOCK_SIZE

    logit_rows: list[int] = []
    for chunk, end in zip(chunks, query_starts[1:].tolist(), strict=True):
        if chunk.draw:
            logit_rows.append(end - 1)
        elif chunk.wants_logits:
            logit_rows += range(end - len(chunk.tokens), end)

    return Batch(
        tokens=np.fromiter(chain.from_iterable(chunk.tokens for chunk in chunks), np.int32, len(owners)),
        positions=positions,
        cache_slots=slots[0],
        query_starts=query_starts,
        lengths=lengths,
        block_tables=tables[0],
        logit_rows=np.array(logit_rows, np.int32),
        window_slots=slots[1] if len(pools) > 1 else None,
        window_tables=tables[1] if len(pools) > 1 else None,
    )
