"""One sequence on its way through the engine."""

from __future__ import annotations

import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from trtkit.runtime.kv_cache.block_pool import BlockHash
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.step import Logprobs, SamplingMetadata, TokenMask

FinishReason = Literal["stop", "length", "cancelled", "error"]
# Hears each new token, with the reason if it is the last. Returns True to end the reply.
# An error, and the end of a request with `max_tokens=0`, come without a token.
Listener = Callable[[int | None, FinishReason | None], bool]

NO_SLOT = -1
ANY_TOKEN: TokenMask = np.ones(0, np.bool_)  # a constraint's mask where it rules nothing out
# How long a step waits for masks. A request whose mask takes longer misses steps, and the others go on.
MASK_PATIENCE_SECONDS = 0.005
SECONDS_PER_MASK = 0.0002  # more for each that was asked for

_MASK = 2**64 - 1
_generator = random.Random()  # out of the reach of the program's `random.seed`
if hasattr(os, "fork"):
    os.register_at_fork(after_in_child=_generator.seed)  # or every worker would get the same numbers
_unseeded = _generator.random


def _scramble(value: int) -> int:
    """SplitMix64's output function."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


class Constraint(Protocol):
    """Says which tokens may come next in one reply. It works beside the engine, so a slow one holds up nobody else."""

    def first_mask(self) -> TokenMask: ...

    def ask(self) -> None:
        """Starts on the mask that follows the reply as it now is."""

    def mask(self, deadline: float) -> TokenMask | None:
        """That mask, if it is there by the deadline of `time.monotonic`. Raises a TrtkitError if there will be none."""

    def ask_ahead(self, draft_tokens: Sequence[int]) -> None:
        """Starts on the masks that would follow each of the draft tokens. The reply's own mask has been taken."""

    def masks_ahead(self, deadline: float) -> Sequence[TokenMask | None]:
        """Those masks, up to the first token that is not allowed. Fewer, or none, if they take too long."""

    def restart(self) -> None:
        """Forgets the work under way, which an interruption may have left half done."""

    def close(self) -> None: ...


@dataclass(eq=False, slots=True)
class RequestGroup:
    """The requests of one call to a server or to `LLM`. Slots are shared evenly among groups, whatever their sizes."""

    priority: float = 0  # of waiting groups, the lowest starts first


_UNGROUPED = RequestGroup()


class Request:
    """Made by `Engine.prepare`. It can score its prompt, and samples a reply.

    Without `params` it does neither, and collects the logits of every position.
    """

    def __init__(
        self, prompt: list[int], params: SamplingParams | None, max_length: int, end_tokens: frozenset[int]
    ) -> None:
        self.tokens = prompt  # grows by the reply
        self.prompt_length = len(prompt)
        self.max_length = max_length
        self.end_tokens = end_tokens
        self.params = params
        self.wants_logits = params is None
        self.prompt_top_k = params.prompt_logprobs if params else None  # None leaves the prompt unscored
        self.sampling = SamplingMetadata(params, 0.0, self.tokens, len(prompt)) if params else None
        self.samples = (self.sampling,) if self.sampling else ()  # as a chunk takes it, made once
        self.is_random = bool(params and params.temperature)
        self._stream = None if params is None or params.seed is None else _scramble(params.seed & _MASK)
        self.cache_salt: str | None = None  # KV blocks are shared only among requests with the same; never empty
        self.lora_id = 0  # its adapter, as in `BaseEngine.lora_ids`; 0 is the base model
        self.group = _UNGROUPED
        self.listener: Listener | None = None
        self.constraint: Constraint | None = None
        self.grammar: str | None = None  # the constraint in Lark, for an engine that makes its own masks
        self.awaits_mask = False  # from its constraint; it takes part in no step until then

        self.finish_reason: FinishReason | None = None
        self.error: str | None = None  # the cause, where the reason is "error"
        self.is_at_fault = False  # that cause lies in the request, and not in the engine
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []  # of each of the prompt's tokens but the first
        self.logits: NDArray[np.float32] | None = None
        self.on_logits: Callable[[NDArray[np.float32]], None] | None = None  # takes them a step at a time instead
        self.logit_rows = 0  # so far
        self.cached_tokens = 0  # of the prompt, found in the KV cache when the request first ran
        self.preemptions = 0

        # The scheduler's own.
        self.arrival = 0  # in steps
        self.ticket = 0  # its place in the order in which requests got in line
        self.preempted_in = 0  # the last such step
        self.block_hashes: list[BlockHash] = []  # of its first full blocks, computed as they are needed
        self.slot = NO_SLOT
        self.is_long = False  # its prompt needs more than a whole step
        self.tables: list[list[int]] = []  # of blocks, one for each pool
        self.allocated = 0  # the positions that all the tables cover
        self.computed = 0  # tokens in the KV cache once every submitted step has run
        self.scored = 0  # entries of `prompt_logprobs` by then
        self.cached_blocks = 0  # blocks offered for reuse
        self.window_position = 0  # blocks before the window of this position have been freed

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def is_scoring(self) -> bool:
        """Whether some of the prompt's rows are yet to be submitted for scoring."""
        return self.prompt_top_k is not None and self.scored < self.prompt_length - 1

    def set_first_mask(self) -> None:
        """Only once the request runs, since a mask takes a byte for each token of the vocabulary."""
        if self.constraint and self.sampling and len(self.tokens) == self.prompt_length:
            self.set_mask(self.constraint.first_mask())

    def set_mask(self, mask: TokenMask) -> None:
        assert self.sampling
        self.sampling.allowed = None if mask is ANY_TOKEN else mask  # which keeps the fused sampler

    def uniform(self, position: int) -> float:
        """With a seed this depends on nothing else, so neither batching nor preemption changes the reply."""
        if self._stream is None:
            return _unseeded()
        return (_scramble(self._stream + position * 0x9E3779B97F4A7C15 & _MASK) >> 11) / 2**53
