"""The tables by which attention knows positions: RoPE's angles and ALiBi's slopes."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from trtkit.model.layers import AttentionSpec, Rope


def rope_table(rope: Rope, max_seq_len: int) -> NDArray[np.float32]:
    """[max_seq_len, rope.dims]: for each position, the cosine of each pair's angle, then the sines."""
    # Angles are rounded to float32 as they were in training.
    frequencies = _frequencies(rope, max_seq_len).astype(np.float32)
    frequencies[len(frequencies) - rope.still_pairs :] = 0
    angles = np.outer(np.arange(max_seq_len, dtype=np.float32), frequencies)
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * rope.magnitude, np.float32)


def query_scales(rope: Rope, max_seq_len: int) -> NDArray[np.float32]:
    """For each position, what `query_scaling_beta` multiplies its queries by."""
    stretches = np.arange(max_seq_len) // rope.original_length
    return np.asarray(1 + rope.query_scaling_beta * np.log1p(stretches), np.float32)


def _frequencies(rope: Rope, max_seq_len: int) -> NDArray[np.float64]:
    pairs = np.arange(rope.dims // 2, dtype=np.float64)
    plain: NDArray[np.float64] = rope.base ** (-2 * pairs / rope.dims)
    match rope.scaling:
        case "none":
            return plain
        case "longrope":
            # Cached keys cannot change factors in mid-sequence, so the engine's limit chooses once.
            factors = rope.long_factors if max_seq_len > rope.original_length else rope.short_factors
            return plain / np.array(factors, np.float64)
        case "linear":
            stretched = np.ones_like(plain)
        case "llama3":
            rotations = rope.original_length * plain / (2 * math.pi)
            stretched = np.clip((rope.beta_fast - rotations) / (rope.beta_fast - rope.beta_slow), 0, 1)
        case "yarn":
            first, last = _pair_with_rotations(rope, rope.beta_fast), _pair_with_rotations(rope, rope.beta_slow)
            if rope.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, rope.dims - 1)
            stretched = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
    return plain * (1 - stretched + stretched / rope.factor)


def _pair_with_rotations(rope: Rope, rotations: float) -> float:
    """The index of the pair that makes this many rotations over the original context."""
    return rope.dims * math.log(rope.original_length / (2 * math.pi * rotations)) / (2 * math.log(rope.base))


def alibi_slopes(attention: AttentionSpec) -> NDArray[np.float32]:
    """For each head, what a scaled score loses for each position between key and query."""
    whole = 1 << (attention.heads.bit_length() - 1)
    # Heads past a power of two take the slopes that lie between the others.
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(attention.heads - whole) + 0.5])
    return np.asarray(2.0 ** (-8 * steps / whole) * attention.scale, dtype=np.float32)
