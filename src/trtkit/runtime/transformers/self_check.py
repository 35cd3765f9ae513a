"""Finds what a model's cache gets right, by holding each way to use it against the uncached forward pass."""

from __future__ import annotations

import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_args

import torch

from trtkit.errors import TrtkitError
from trtkit.runtime.transformers import batching, caches
from trtkit.runtime.transformers.batching import Abilities, State, Work
from trtkit.runtime.transformers.model_calls import CacheMaker, Convention, ModelCalls
from trtkit.runtime.transformers.parameters import Parameters

_LENGTH = 20
_TOLERANCE = 1e-3  # of a row's error, relative to its spread; float32 is usually a hundred times as close
# Lengths at which a model starts to behave differently. The check runs with them cut, so that it gets past them.
_THRESHOLDS = frozenset(
    {"sliding_window", "window_size", "attention_window_size", "attention_chunk_size", "floor_scale"}
)
_SHORT_THRESHOLD = 8
_MEASURED_LENGTHS = (2, 6)  # within any window

# For each step, the sequences that take part in it, as (sequence, start, end).
Script = list[list[tuple[int, int, int]]]
# Two sequences take turns, which shows any state that a model keeps outside its cache.
_DECODE: Script = [[(0, 0, 11)], [(1, 0, 1)], [(0, 11, 12)], [(1, 1, 2)], [(0, 12, 13)]]
_CHUNKS: Script = [[(0, 0, 2)], [(0, 2, 11)], [(0, 11, 17)], [(0, 17, 18)]]
_STACKS: Script = [[(0, 0, 9), (1, 0, 9)], [(2, 0, 9)], [(0, 9, 10), (1, 9, 10), (2, 9, 10)], [(1, 10, 11)]]
_PADS: Script = [
    [(0, 0, 15)], [(1, 0, 2)], [(2, 0, 9)], [(0, 15, 16), (1, 2, 3), (2, 9, 10)], [(0, 16, 17), (1, 3, 4), (2, 10, 11)],
    [(1, 4, 5), (2, 11, 12)],
]  # fmt: skip
_PADDED_CHUNKS: Script = [[(0, 17, 20), (1, 5, 8)]]
_PADS_PROMPTS: Script = [[(0, 0, 13), (1, 0, 3)], [(0, 13, 14), (1, 3, 4)], [(1, 4, 5)]]
_REWINDS: Script = [[(0, 0, 14)], [(0, 5, 7)], [(0, 6, 7)]]


@dataclass(frozen=True)
class Findings:
    abilities: Abilities
    token_bytes: int = 0  # by which a request's cache grows, in float32
    state_bytes: int = 0  # that it has at any length


def check_model(parameters: Parameters) -> Findings:
    """Raises a TrtkitError for a model that cannot even be run without a cache."""
    check = _Check(parameters)
    abilities = _abilities(check)
    if abilities.convention is None:
        return Findings(abilities)
    short, long = (check.cache_bytes(abilities, length) for length in _MEASURED_LENGTHS)
    token_bytes = max(0, long - short) // (_MEASURED_LENGTHS[1] - _MEASURED_LENGTHS[0])
    return Findings(abilities, token_bytes, short - _MEASURED_LENGTHS[0] * token_bytes)


def _abilities(check: _Check) -> Abilities:
    conventions = (
        Convention(positions, mask, maker)
        for maker, mask, positions in product(get_args(CacheMaker), (False, True), (True, False))
    )
    found = next((own for x in conventions if check.passes(own := Abilities(x), _DECODE)), None)
    if found is None:
        return Abilities()
    cache = check.last_cache
    if found.convention and caches.holds_only_states(cache):
        found = Abilities(replace(found.convention, masks_padding=False))
    found = replace(found, chunks=check.passes(found, _CHUNKS))
    if check.passes(stacking := replace(found, stacks=True), _STACKS):
        found = stacking
    padded = _PADS + _PADDED_CHUNKS if found.chunks else _PADS
    if found.stacks and caches.can_pad(cache) and check.passes(padding := replace(found, pads=True), padded):
        found = padding
    if not caches.holds_only_tokens(cache):
        return found
    if found.pads and check.passes(padding := replace(found, pads_prompts=True), _PADS_PROMPTS):
        found = padding
    can_rewind = found.chunks and found.stacks and caches.shortest_window(cache) is None
    return replace(found, rewinds=can_rewind and check.passes(found, _REWINDS))


class _Check:
    """In float32, and without rounding of activations, as either noise would hide a small fault."""

    def __init__(self, parameters: Parameters) -> None:
        network = None
        with suppress(TrtkitError, ValueError):  # a threshold may be a size of some weight too
            network = parameters.network(_with_short_thresholds(parameters.config), torch.float32, rounds_inputs=False)
        network = network or parameters.network(parameters.config, torch.float32, rounds_inputs=False)
        self._calls = ModelCalls(network, parameters.outline.head, parameters.device)
        self.last_cache: Any = None

        # The ends of a vocabulary have its special tokens, some of which stand for images.
        vocabulary, generator = parameters.outline.vocab_size, random.Random(0)
        ordinary = range(vocabulary // 8, vocabulary // 2 + 1)
        self._tokens = [generator.choices(ordinary, k=_LENGTH) for _ in range(3)]
        try:
            self._expected = [self._calls.uncached(tokens, _LENGTH) for tokens in self._tokens]
            half = self._calls.uncached(self._tokens[0][: _LENGTH // 2], _LENGTH // 2)
        except TrtkitError:
            raise
        except Exception as error:  # a model's code can raise anything
            raise TrtkitError(
                f"transformers cannot run {parameters.name} on text alone: {type(error).__name__}: {error}"
            ) from error
        if not all(logits.isfinite().all() for logits in self._expected):
            raise TrtkitError(f"The logits of {parameters.name} are not finite. Its weights may be damaged.")
        if not _agree(half, self._expected[0][: _LENGTH // 2]):
            raise TrtkitError(
                f"In transformers, later tokens change the logits that {parameters.name} gives to earlier ones. "
                "trtkit runs only causal models."
            )

    def passes(self, abilities: Abilities, script: Script) -> bool:
        states = [State() for _ in self._tokens]
        for step in script:
            works = [Work(states[own], start, self._tokens[own][start:end], end - start) for own, start, end in step]
            try:
                found = batching.run(self._calls, abilities, works, 3 * _LENGTH)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # as a model fails that is called in a way that it does not know
                return False
            expected = (self._expected[own][start:end] for own, start, end in step)
            if not all(map(_agree, found, expected)):
                return False
        self.last_cache = states[0].batch and states[0].batch.cache
        return self.last_cache is not None

    def cache_bytes(self, abilities: Abilities, length: int) -> int:
        state = State()
        batching.run(self._calls, abilities, [Work(state, 0, self._tokens[0][:length], 1)], length)
        return caches.cache_bytes(state.row(length).cache)


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    # Some models rule tokens out with the least float, which would drown the rest.
    found, expected = (logits.where(expected > -1e30, 0) for logits in (found, expected))
    return bool(((found - expected).std(-1) <= _TOLERANCE * expected.std(-1)).all())


def _with_short_thresholds(fields: Mapping[str, Any]) -> dict[str, Any]:
    scales_by_position = {"original_max_position_embeddings"} if fields.get("llama_4_scaling_beta") else set()
    short = {}
    for key, value in fields.items():
        if isinstance(value, Mapping):
            value = _with_short_thresholds(value)
        elif key in _THRESHOLDS | scales_by_position and type(value) is int:
            value = min(value, _SHORT_THRESHOLD)
        short[key] = value
    return short
