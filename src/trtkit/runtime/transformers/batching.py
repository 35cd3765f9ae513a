"""Runs requests through transformers' model, as many in one forward pass as its cache allows.

Requests that decode together keep one batched cache, which is gathered anew only when their set changes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from trtkit.runtime.transformers.caches import CacheRow, gather
from trtkit.runtime.transformers.model_calls import Convention, ModelCalls

# A batch's cache, padding included, has at most so many times its rows' tokens, and so many more for each row.
PADDING_FACTOR, PADDING_SLACK = 1.5, 128
_PROMPT_PADDING_FACTOR, _PROMPT_PADDING_SLACK = 1.15, 8  # the same for new prompts, whose padding goes through GEMMs


@dataclass(frozen=True)
class CacheAbilities:
    """What a model's cache is known to get right. With none of them, every step computes whole sequences."""

    convention: Convention | None = None  # with which it decodes from a cache
    least_cached: int = 0  # it cannot go on from fewer tokens
    chunks: bool = False  # several tokens can follow those in the cache
    stacks: bool = False  # rows of one length can share a forward pass
    pads: bool = False  # so can rows of any lengths
    pads_prompts: bool = False  # even in their first pass
    rewinds: bool = False  # its last tokens can be dropped


@dataclass(eq=False)
class _Batch:
    cache: Any
    states: list[State]


@dataclass(eq=False)
class State:
    """What is cached of one sequence."""

    length: int = 0
    batch: _Batch | None = None
    index: int = 0

    def row(self, length: int) -> CacheRow:
        assert self.batch
        return CacheRow(self.batch.cache, self.index, length, self.length - length)

    def clear(self) -> None:
        self.length, self.batch = 0, None


class Work(NamedTuple):
    """Afterwards, `state` holds its first `start` tokens and then `tokens`."""

    state: State
    start: int
    tokens: list[int]
    last: int  # the rows of logits that are wanted

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def run(calls: ModelCalls, abilities: CacheAbilities, works: Sequence[Work], max_tokens: int) -> list[torch.Tensor]:
    """[last, vocabulary] for each work. Padding fills no forward pass beyond `max_tokens`."""
    if abilities.convention is None:
        return [_last(calls.uncached(work.tokens, work.last or 1), work.last) for work in works]
    groups = [_in_batch_order(group) for group in _groups(works, abilities, max_tokens)]
    caches = _caches(groups)
    logits: dict[State, torch.Tensor] = {}
    for group in groups:
        count, last = max(len(work.tokens) for work in group), max(work.last for work in group)
        # A row's own first token is as good as any for padding, which is masked.
        tokens = [work.tokens[:1] * (count - len(work.tokens)) + work.tokens for work in group]
        starts = [work.end - count for work in group]
        rows, cache = calls.cached(abilities.convention, tokens, caches.pop(0), starts, last or 1)
        batch = _Batch(cache, [work.state for work in group])
        for index, (work, own) in enumerate(zip(group, rows, strict=True)):
            work.state.length, work.state.batch, work.state.index = work.end, batch, index
            logits[work.state] = _last(own, work.last)
    return [logits[work.state] for work in works]


def copy_prefix(source: State, length: int, target: State) -> None:
    target.length, target.batch, target.index = length, _Batch(gather([source.row(length)]), [target]), 0


def separate(states: Iterable[State]) -> None:
    """Gives each a cache of its own, so that it does not keep a whole batch's alive."""
    for state in states:
        if state.batch and len(state.batch.states) > 1:
            copy_prefix(state, state.length, state)


def _last(logits: torch.Tensor, count: int) -> torch.Tensor:
    return logits[len(logits) - count :]


def _groups(works: Sequence[Work], abilities: CacheAbilities, max_tokens: int) -> Iterator[list[Work]]:
    alike: dict[Hashable, list[Work]] = defaultdict(list)
    for work in works:
        if not abilities.stacks:
            alike[work.state].append(work)
        elif not work.start and abilities.pads_prompts:
            alike["prompts"].append(work)
        else:
            alike[len(work.tokens), bool(work.start) if abilities.pads else work.start].append(work)
    for members in alike.values():
        members.sort(key=lambda work: -work.end)
        is_new = not members[0].start
        factor, slack = (_PROMPT_PADDING_FACTOR, _PROMPT_PADDING_SLACK) if is_new else (PADDING_FACTOR, PADDING_SLACK)
        group, total = members[:1], members[0].end
        for work in members[1:]:
            rows, total = len(group) + 1, total + work.end
            if rows * group[0].end > factor * total + rows * slack or rows * len(group[0].tokens) > max_tokens:
                yield group
                group, total = [], work.end
            group.append(work)
        yield group


def _in_batch_order(group: list[Work]) -> list[Work]:
    return sorted(group, key=lambda work: work.state.index)


def _caches(groups: Sequence[list[Work]]) -> list[Any]:
    """For each group, the cache that it goes on from. All are read before a forward pass changes any."""
    caches, left = [], set()
    for group in groups:
        batch = group[0].state.batch
        is_as_it_was = all(work.start == work.state.length and work.state.batch is batch for work in group)
        if batch and is_as_it_was and batch.states == [work.state for work in group]:
            caches.append(batch.cache)
            continue
        left |= {work.state.batch for work in group if work.state.batch}
        rows = [work.state.row(work.start) for work in group if work.start]
        caches.append(gather(rows) if rows else None)
    running = {work.state for group in groups for work in group}
    separate([x for batch in left for x in batch.states if x.batch is batch and x not in running])
    for state in running:
        state.clear()
    return caches
