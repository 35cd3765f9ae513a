"""Drives a CpuDecoder without a scheduler."""

from itertools import cycle

import numpy as np

from trtkit.kernels.cpu import CpuDecoder
from trtkit.kernels.panels import pack_weight
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.step import Chunk, pack


def decoder_for(spec, weights, threads=2, num_blocks=128, **options):
    packed = {name: pack_weight(weight) for name, weight in weights.items()}
    return CpuDecoder(spec, packed, Limits(16, spec.max_positions, 1024), num_blocks, threads, **options)


def run_sequences(decoder, sequences, chunks, seed=0):
    """Each sequence's logits. They advance together, by each size of `chunks` in turn, over shuffled pages."""
    free = np.random.default_rng(seed).permutation(min(decoder.pools.values())).tolist()
    tables = [[free.pop() for _ in range(0, len(tokens), BLOCK_SIZE)] for tokens in sequences]
    results, start = [[] for _ in sequences], 0
    for size in cycle(chunks):
        step = [
            Chunk.returning_logits(slot, start, tokens[start : start + size], tables[slot])
            for slot, tokens in enumerate(sequences)
            if start < len(tokens)
        ]
        if not step:
            return [np.concatenate(parts) for parts in results]
        batch = pack(step)
        for chunk, logits in zip(step, np.split(decoder.run(batch), batch.query_starts[1:-1]), strict=True):
            results[chunk.slot].append(logits)
        start += size


def relative_error(found, expected):
    """The worst difference, as a fraction of the largest value."""
    return np.abs(found - expected).max() / np.abs(expected).max()


def mean_kl(expected, found):
    """KL(expected ‖ found) of logits, over positions."""
    expected, found = (x.astype(np.float64) - x.max(-1, keepdims=True) for x in (expected, found))
    expected, found = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (expected, found))
    return (np.exp(expected) * (expected - found)).sum(-1).mean()
