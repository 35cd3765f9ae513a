"""Finds what a model's cache gets right, by holding each way to use it against the uncached forward pass."""

from __future__ import annotations

import math
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple, get_args

import torch

from trtkit.errors import TrtkitError
from trtkit.runtime.transformers import batching, caches
from trtkit.runtime.transformers.batching import CacheAbilities, State, Work
from trtkit.runtime.transformers.model_calls import CacheMaker, Convention, ModelCalls
from trtkit.runtime.transformers.parameters import Parameters

_LENGTH = 20
# A row's error, relative to its spread, may be so many times the model's own rounding noise, within these bounds.
_NOISE_MARGIN, _LEAST_TOLERANCE, _MOST_TOLERANCE = 20, 1e-4, 1e-2
# Lengths at which a model starts to behave differently. The check runs with them cut, so that it gets past them.
_THRESHOLDS = frozenset(
    {"sliding_window", "window_size", "attention_window_size", "attention_chunk_size", "floor_scale"}
)
_SHORT_THRESHOLD = 8
_MANY_INDEX_HEADS = 16  # with fewer, many of a sparse attention's scores are zero, and a short top-k is full of ties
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
class CacheFindings:
    abilities: CacheAbilities
    token_bytes: int = 0  # by which a request's cache grows, in float32
    state_bytes: int = 0  # that it has at any length


def check_model(parameters: Parameters) -> CacheFindings:
    """Raises a TrtkitError for a model that cannot even be run without a cache."""
    check = _Check(parameters)
    abilities = _abilities(check)
    if abilities.convention is None:
        return CacheFindings(abilities)
    short, long = (check.cache_bytes(abilities, length) for length in _MEASURED_LENGTHS)
    token_bytes = max(0, long - short) // (_MEASURED_LENGTHS[1] - _MEASURED_LENGTHS[0])
    return CacheFindings(abilities, token_bytes, short - _MEASURED_LENGTHS[0] * token_bytes)


def _abilities(check: _Check) -> CacheAbilities:
    conventions = (
        Convention(positions, mask, maker)
        for maker, mask, positions in product(get_args(CacheMaker), (False, True), (True, False))
    )
    candidates = (CacheAbilities(convention, least) for convention in conventions for least in (0, _SHORT_THRESHOLD))
    found = next((own for own in candidates if check.passes(own, _DECODE)), None)
    if found is None:
        return CacheAbilities()
    sample = check.last_cache
    if found.convention and caches.holds_only_states(sample):
        found = replace(found, convention=replace(found.convention, masks_padding=False))
    found = replace(found, chunks=check.passes(found, _CHUNKS))
    if check.passes(stacking := replace(found, stacks=True), _STACKS):
        found = stacking
    padded = _PADS + _PADDED_CHUNKS if found.chunks else _PADS
    if found.stacks and caches.can_pad(sample) and check.passes(padding := replace(found, pads=True), padded):
        found = padding
    if not caches.holds_only_tokens(sample):
        return found
    if found.pads and check.passes(padding := replace(found, pads_prompts=True), _PADS_PROMPTS):
        found = padding
    can_rewind = found.chunks and found.stacks and not found.least_cached and caches.shortest_window(sample) is None
    return replace(found, rewinds=can_rewind and check.passes(found, _REWINDS))


class _Text(NamedTuple):
    tokens: list[list[int]]
    logits: list[torch.Tensor]
    tolerance: float


class _Check:
    """In float32, and without rounding of activations, as either noise would hide a small fault."""

    def __init__(self, parameters: Parameters) -> None:
        network = None
        with suppress(TrtkitError, ValueError):  # a threshold may be a size of some weight too
            network = parameters.network(_with_short_thresholds(parameters.config), torch.float32, rounds_inputs=False)
        network = network or parameters.network(parameters.config, torch.float32, rounds_inputs=False)
        self._calls = ModelCalls(network, parameters.outline.head, parameters.device)
        self.last_cache: Any = None

        self._parameters = parameters
        # A router's near tie can send one token to another expert, which is no fault. So other text gets a second try.
        has_experts = any(matrix.role in ("expert", "router") for matrix in parameters.outline.matrices.values())
        self._seeds = range(2 if has_experts else 1)
        self._text = cache(self._new_text)
        if not any(self._is_causal(self._text(seed)) for seed in self._seeds):
            raise TrtkitError(
                f"In transformers, later tokens change the logits that {parameters.name} gives to earlier ones. "
                "trtkit runs only causal models."
            )

    def passes(self, abilities: CacheAbilities, script: Script) -> bool:
        return any(self._passes_on(self._text(seed), abilities, script) for seed in self._seeds)

    def cache_bytes(self, abilities: CacheAbilities, length: int) -> int:
        state = State()
        batching.run(self._calls, abilities, [Work(state, 0, self._text(0).tokens[0][:length], 1)], length)
        return caches.cache_bytes(state.row(length).cache)

    def _passes_on(self, text: _Text, abilities: CacheAbilities, script: Script) -> bool:
        states = [State() for _ in text.tokens]
        for step in script:
            works = []
            for own, start, end in step:
                kept = start if start >= abilities.least_cached else 0
                works.append(Work(states[own], kept, text.tokens[own][kept:end], end - start))
            try:
                found = batching.run(self._calls, abilities, works, 3 * _LENGTH)
            except torch.OutOfMemoryError:
                raise
            except Exception:  # as a model fails that is called in a way that it does not know
                return False
            expected = (text.logits[own][start:end] for own, start, end in step)
            if not all(error <= text.tolerance for error in map(_error, found, expected)):
                return False
        self.last_cache = states[0].batch and states[0].batch.cache
        return self.last_cache is not None

    def _is_causal(self, text: _Text) -> bool:
        half = _LENGTH // 2
        return _error(self._uncached(text.tokens[0][:half]), text.logits[0][:half]) <= text.tolerance

    def _new_text(self, seed: int) -> _Text:
        # The ends of a vocabulary have its special tokens, some of which stand for images.
        outline, generator = self._parameters.outline, random.Random(seed)
        ordinary = range(outline.vocab_size // 8, outline.vocab_size // 2 + 1)
        tokens = [generator.choices(ordinary, k=_LENGTH) for _ in range(3)]
        logits = [self._uncached(own) for own in tokens]
        if not all(own.isfinite().any(-1).all() for own in logits):
            raise TrtkitError(f"The logits of {self._parameters.name} are not finite. Its weights may be damaged.")
        # With its embeddings changed in the last bit, every later operation rounds differently.
        embedding = self._calls.network.get_submodule(outline.embedding.removesuffix(".weight"))
        with embedding.register_forward_hook(lambda _, __, rows: torch.nextafter(rows, rows.roll(1, -1))):
            noise = _error(self._uncached(tokens[0]), logits[0])
        return _Text(tokens, logits, min(max(_LEAST_TOLERANCE, _NOISE_MARGIN * noise), _MOST_TOLERANCE))

    def _uncached(self, tokens: list[int]) -> torch.Tensor:
        try:
            return self._calls.uncached(tokens, len(tokens))
        except (TrtkitError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a model's code can raise anything
            raise TrtkitError(
                f"transformers cannot run {self._parameters.name} on text alone: {type(error).__name__}: {error}"
            ) from error


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Of the worst row, relative to its spread."""
    if found.shape != expected.shape:
        return math.inf
    # Some models rule tokens out with the least float, which would drown the rest.
    found, expected = (logits.where(expected > -1e30, 0) for logits in (found, expected))
    return float(((found - expected).std(-1) / expected.std(-1).clamp(min=1e-30)).max())


def _with_short_thresholds(fields: Mapping[str, Any]) -> dict[str, Any]:
    thresholds = set(_THRESHOLDS)
    if fields.get("llama_4_scaling_beta"):
        thresholds.add("original_max_position_embeddings")
    if (fields.get("index_n_heads") or 0) >= _MANY_INDEX_HEADS:
        thresholds.add("index_topk")
    short = {}
    for key, value in fields.items():
        if isinstance(value, Mapping):
            value = _with_short_thresholds(value)
        elif key in thresholds and type(value) is int:
            value = min(value, _SHORT_THRESHOLD)
        short[key] = value
    return short
