"""What the scheduler hands to an executor, and what comes back."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch, Paging
from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.params import SamplingParams

# Stands for the token that the step before is still sampling_requests for the same slot.
PENDING = -1

TokenMask = NDArray[np.bool_]  # as long as the vocabulary


@dataclass(slots=True)
class SamplingMetadata:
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
    # The request's block table in each cache group, covering these tokens. Entries before a window are stale.
    tables: list[list[int]]
    sampling: SamplingMetadata | None = None
    wants_logits: bool = False  # of every position; such a chunk has no draw

    @classmethod
    def returning_logits(cls, slot: int, start: int, tokens: list[int], *tables: list[int]) -> Chunk:
        """For the logits of every position."""
        return cls(slot, start, tokens, list(tables), wants_logits=True)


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
    """Through lists and one array: a step leaves the caches cold, and then each NumPy call takes microseconds."""
    tokens: list[int] = []
    positions: list[int] = []
    logit_rows: list[int] = []
    query_starts, lengths = [0], []
    for chunk in chunks:
        tokens += chunk.tokens
        lengths.append(chunk.start + len(chunk.tokens))
        positions += range(chunk.start, lengths[-1])
        if chunk.sampling:
            logit_rows.append(len(tokens) - 1)
        elif chunk.wants_logits:
            logit_rows += range(query_starts[-1], len(tokens))
        query_starts.append(len(tokens))

    parts = [tokens, positions, query_starts, lengths, logit_rows]
    for group in range(len(chunks[0].tables)):
        parts += _places([chunk.tables[group] for chunk in chunks], chunks, lengths)
    flat = array("i")
    for part in parts:
        flat.fromlist(part)
    whole = np.frombuffer(flat, np.int32)
    arrays = [whole[start:end] for start, end in pairwise(accumulate(map(len, parts), initial=0))]
    paging = (
        Paging(slots, tables.reshape(len(chunks), -1)) for slots, tables in zip(arrays[5::2], arrays[6::2], strict=True)
    )
    return Batch(arrays[0], arrays[1], arrays[2], arrays[3], arrays[4], tuple(paging))


def _places(tables: Sequence[list[int]], chunks: Sequence[Chunk], lengths: Sequence[int]) -> list[list[int]]:
    """In one pool: the slot of each token, and the tables end to end, each as wide as the longest request needs."""
    slots: list[int] = []
    entries: list[int] = []
    width = -(-max(lengths) // BLOCK_SIZE)
    for table, chunk, length in zip(tables, chunks, lengths, strict=True):
        for position in range(chunk.start, length):
            slots.append(table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)
        entries += table[:width]
        entries += [0] * (width - len(table))
    return [slots, entries]


# TRANSITIONAL: begin
Draw = SamplingMetadata
# TRANSITIONAL: end
