"""Samples tokens on the device, a program for each row of logits.

Nothing is sorted: top-k, top-p and min-p each become a floor on the logits, the first two by bisection, and the token
is found by the inverse CDF of what is left.
"""

import torch
import triton
import triton.language as tl

from trtkit.kernels.cuda.launch import await_inputs, launch, padded

# A row's settings, as float32: temperature, top-k, top-p, min-p, a uniform random number, and the request's slot.
SETTINGS = tl.constexpr(6)
NOT_FINITE = tl.constexpr(-1)  # the token of a row whose logits are not finite


def sample(logits: torch.Tensor, settings: torch.Tensor, last_sampled: torch.Tensor) -> torch.Tensor:
    """A token for each row, which also goes to its slot in `last_sampled`."""
    rows, vocab = logits.shape
    tokens = last_sampled.new_empty(rows)
    block = min(padded(vocab), 16384)
    launch(
        _sample,
        (rows,),
        logits,
        settings,
        tokens,
        last_sampled,
        VOCAB=vocab,
        BLOCK=block,
        num_warps=max(block // 1024, 1),
    )
    return tokens


@triton.jit
def _sample(
    logits: tl.tensor, settings: tl.tensor, tokens: tl.tensor, last_sampled: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, SM: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs(SM)
    logits += tl.program_id(0).to(tl.int64) * VOCAB
    settings += tl.program_id(0) * SETTINGS
    temperature = tl.load(settings)

    maxima = tl.full((BLOCK,), -float("inf"), tl.float32)
    offsets = tl.zeros((BLOCK,), tl.int32)
    for offset in range(0, VOCAB, BLOCK):
        values = _load(logits, offset, VOCAB, BLOCK)
        values = tl.where(values != values, float("inf"), values)
        offsets = tl.where(values > maxima, offset, offsets)
        maxima = tl.maximum(maxima, values)
    max_logit = tl.max(maxima)
    token = tl.min(tl.where(maxima == max_logit, offsets + tl.arange(0, BLOCK), VOCAB))
    finite = tl.abs(max_logit) < float("inf")

    if finite & (temperature > 0):
        top_k, top_p, min_p = tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3)
        inv_temp = 1 / temperature
        # Below this a token's probability is zero in float32.
        floor = max_logit - 88 * temperature
        if (top_k > 0) & (top_k < VOCAB):
            floor = _highest_floor(logits, maxima, floor, max_logit, 0.0, top_k, VOCAB, BLOCK)
        if top_p < 1:
            mass = tl.sum(_block_masses(logits, floor, max_logit, inv_temp, VOCAB, BLOCK))
            floor = _highest_floor(logits, maxima, floor, max_logit, inv_temp, top_p * mass, VOCAB, BLOCK)
        if min_p > 0:
            floor = tl.maximum(floor, max_logit + tl.log(min_p) * temperature)

        masses = _block_masses(logits, floor, max_logit, inv_temp, VOCAB, BLOCK)
        block, rest = _find(masses, tl.load(settings + 4) * tl.sum(masses))
        place, _ = _find(_masses(_load(logits, block * BLOCK, VOCAB, BLOCK), floor, max_logit, inv_temp), rest)
        token = block * BLOCK + place

    tl.store(last_sampled + tl.load(settings + 5).to(tl.int32), token)
    tl.store(tokens + tl.program_id(0), tl.where(finite, token, NOT_FINITE))


@triton.jit
def _load(logits: tl.tensor, offset: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    ids = offset + tl.arange(0, BLOCK)
    return tl.load(logits + ids, ids < VOCAB, other=-float("inf"))


@triton.jit
def _masses(values: tl.tensor, floor: tl.tensor, max_logit: tl.tensor, inv_temp: tl.tensor) -> tl.tensor:
    """Unnormalized probabilities of the values from `floor` up. An `inv_temp` of zero counts them."""
    return tl.where(values >= floor, tl.exp((tl.maximum(values, floor) - max_logit) * inv_temp), 0.0)


@triton.jit
def _block_masses(
    logits: tl.tensor,
    floor: tl.tensor,
    max_logit: tl.tensor,
    inv_temp: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    blocks = tl.arange(0, triton.next_power_of_2((VOCAB + BLOCK - 1) // BLOCK))
    masses = tl.zeros(blocks.shape, tl.float32)
    for offset in range(0, VOCAB, BLOCK):
        mass = tl.sum(_masses(_load(logits, offset, VOCAB, BLOCK), floor, max_logit, inv_temp))
        masses = tl.where(blocks * BLOCK == offset, mass, masses)
    return masses


@triton.jit
def _highest_floor(
    logits: tl.tensor, maxima: tl.tensor, low: tl.tensor, max_logit: tl.tensor, inv_temp: tl.tensor, wanted: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest floor that keeps the `wanted` mass.

    `maxima`, the largest logit of each lane, are in registers and hold nearly all likely tokens. They bound the floor
    on both sides, which leaves few passes over the whole vocabulary, and often none.
    """
    low = _bisect(None, maxima, low, max_logit, max_logit, inv_temp, wanted, BLOCK, BLOCK)
    whole = tl.sum(_block_masses(logits, low, max_logit, inv_temp, VOCAB, BLOCK))
    hidden = whole - tl.sum(_masses(maxima, low, max_logit, inv_temp))
    high = _bisect(None, maxima, low, max_logit, max_logit, inv_temp, wanted - hidden, BLOCK, BLOCK)
    return _bisect(logits, None, low, high, max_logit, inv_temp, wanted, VOCAB, BLOCK)


@triton.jit
def _bisect(
    logits: tl.tensor, maxima: tl.tensor, low: tl.tensor, high: tl.tensor, max_logit: tl.tensor, inv_temp: tl.tensor,
    wanted: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """That floor for `logits` or for `maxima`. Bounds jump to real logits, so it ends early."""
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        mass, lowest_kept, highest_dropped = 0.0, high, low
        for offset in range(0, COUNT, BLOCK):
            values = maxima if logits is None else _load(logits, offset, COUNT, BLOCK)
            mass += tl.sum(_masses(values, middle, max_logit, inv_temp))
            lowest_kept = tl.minimum(lowest_kept, tl.min(tl.where(values >= middle, values, high)))
            highest_dropped = tl.maximum(highest_dropped, tl.max(tl.where(values < middle, values, low)))
        low = tl.where(mass >= wanted, lowest_kept, low)
        high = tl.where(mass >= wanted, high, highest_dropped)
    return low


@triton.jit
def _find(masses: tl.tensor, target: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the running sum passes `target`, and how much of it is left there. Never a place without mass."""
    places = tl.arange(0, masses.shape[0])
    last = tl.max(tl.where(masses > 0, places, 0))
    place = tl.min(tl.where((tl.cumsum(masses) > target) & (masses > 0), places, last))
    return place, target - tl.sum(tl.where(places < place, masses, 0.0))
