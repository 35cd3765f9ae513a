"""What the scheduler hands to an executor, and what comes back.

A chunk names the rows of logits that it wants, and what each is reduced to where it was computed: a sampled token, the
log-probability of a given token, or the row itself. Decoding, the verification of draft tokens and the scoring of
prompts are then one forward pass.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.batch import Batch, Paging, StateStep
from trtkit.model.limits import BLOCK_SIZE
from trtkit.runtime.kv_cache.config import PoolConfig
from trtkit.runtime.params import SamplingParams

# Stands for the token that the step before is still sampling for the same slot. It never follows draft tokens.
PENDING = -1

TokenMask = NDArray[np.bool_]  # as long as the vocabulary


@dataclass(slots=True)
class SamplingMetadata:
    """How to sample a token from one row of logits."""

    params: SamplingParams
    uniform: float  # in [0, 1): the token is the first, in id order, at which the cumulative probability passes it
    history: list[int]  # prompt and reply so far, for penalties; the last may be PENDING
    prompt_length: int
    allowed: TokenMask | None = None  # no other token is sampled; it follows the last token, so that is never PENDING
    draft_tokens: Sequence[int] = ()  # between `history` and this row; penalties count them as part of the reply

    def is_rejected(self, tokens: list[int], index: int) -> bool:
        """Whether one of this row's draft tokens was not the token sampled in its place. `index` is the row's own."""
        return bool(self.draft_tokens) and tokens[index - len(self.draft_tokens) : index] != self.draft_tokens


@dataclass(slots=True)
class Scoring:
    """Asks for the log-probabilities of given tokens."""

    targets: list[int]  # one for each row
    top_k: int  # how many of the likeliest tokens to report beside each


class ChunkOwner(Protocol):
    """The request, for an executor that keeps a cache for each one and not in blocks."""

    tokens: list[int]
    cache_salt: str | None
    lora_id: int
    slot: int  # negative once it has stopped running


@dataclass(slots=True)
class Chunk:
    """One request's part of a step. The rows that it wants are its last: the scored ones, then the sampled ones."""

    slot: int  # below max_batch_size, and the request's own for as long as it runs
    start: int  # position of the first token
    tokens: list[int]  # PENDING only ever comes alone
    # The request's block table in each cache group, covering these tokens. Entries before a window are stale.
    tables: list[list[int]]
    samples: Sequence[SamplingMetadata] = ()  # one, and one more for each draft token; none in the middle of a prompt
    scoring: Scoring | None = None
    wants_logits: bool = False  # of every position, unreduced; such a chunk asks for nothing else
    owner: ChunkOwner | None = None
    state: StateStep | None = None  # for a model with recurrent layers

    @property
    def num_logit_rows(self) -> int:
        if self.wants_logits:
            return len(self.tokens)
        return len(self.samples) + (len(self.scoring.targets) if self.scoring else 0)

    @classmethod
    def returning_logits(cls, slot: int, start: int, tokens: list[int], *tables: list[int]) -> Chunk:
        """For the logits of every position. It goes on from the slot's last chunk, unless `start` is 0."""
        state = StateStep(slot, slot, start, [(start + len(tokens), slot)])
        return cls(slot, start, tokens, list(tables), wants_logits=True, state=state)


@dataclass(slots=True)
class Logprobs:
    """Of the model's own distribution, before masks, penalties, temperature and filters."""

    chosen: float
    top: dict[int, float]


@dataclass(slots=True)
class StepOutput:
    tokens: list[int]  # one for each of the chunks' `samples`, in order; meaningless where a sample `is_rejected`
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # by index into `tokens`, where asked for
    scores: list[list[Logprobs]] = field(default_factory=list)  # a list for each chunk that has `scoring`
    logits: list[NDArray[np.float32]] = field(default_factory=list)  # an array for each chunk that `wants_logits`


class Executor(Protocol):
    @property
    def pools(self) -> Sequence[PoolConfig]:
        """One for each cache group, in the order of a chunk's `tables`."""

    @property
    def overlaps(self) -> bool:
        """Whether a step may be submitted while the one before is still running. Steps always run in order."""

    def submit(self, chunks: Sequence[Chunk]) -> Callable[[], StepOutput]:
        """Starts a step and returns the function that waits for it. Nothing in `chunks` is read after the return."""

    def close(self) -> None: ...


class RowsByReduction(NamedTuple):
    """Indices into `pack(chunks).logit_rows`."""

    sampled: list[int]
    scored: list[int]
    raw: list[int]


def rows_by_reduction(chunks: Sequence[Chunk]) -> RowsByReduction:
    if not any(chunk.scoring or chunk.wants_logits for chunk in chunks):  # as in nearly every step
        return RowsByReduction(list(range(sum(len(chunk.samples) for chunk in chunks))), [], [])
    rows, start = RowsByReduction([], [], []), 0
    for chunk in chunks:
        end = start + chunk.num_logit_rows
        first_sampled = end - len(chunk.samples)
        (rows.raw if chunk.wants_logits else rows.scored).extend(range(start, first_sampled))
        rows.sampled.extend(range(first_sampled, end))
        start = end
    return rows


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
        logit_rows += range(len(tokens) - chunk.num_logit_rows, len(tokens))
        query_starts.append(len(tokens))

    parts = [tokens, positions, query_starts, lengths, logit_rows]
    for group in range(len(chunks[0].tables)):
        parts += _slots_and_tables([chunk.tables[group] for chunk in chunks], chunks, lengths)
    flat = array("i")
    for part in parts:
        flat.fromlist(part)
    whole = np.frombuffer(flat, np.int32)
    arrays = [whole[start:end] for start, end in pairwise(accumulate(map(len, parts), initial=0))]
    paging = (
        Paging(slots, tables.reshape(len(chunks), -1)) for slots, tables in zip(arrays[5::2], arrays[6::2], strict=True)
    )
    states = [chunk.state for chunk in chunks if chunk.state] if chunks[0].state else ()
    return Batch(arrays[0], arrays[1], arrays[2], arrays[3], arrays[4], tuple(paging), states)


def _slots_and_tables(tables: Sequence[list[int]], chunks: Sequence[Chunk], lengths: Sequence[int]) -> list[list[int]]:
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
