"""How far one model's predictions lie from another's, position by position. Logits go in, and a few numbers stay."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.errors import TrtkitError

Logits = NDArray[np.float32]  # [positions, vocabulary]

TOP = 5
POSITION = np.dtype(
    [
        ("window", "i8"),
        ("position", "i8"),
        ("kl", "f8"),
        ("shared_top", "f8"),  # the fraction of the TOP likeliest tokens that both models have
        ("is_broken", "?"),  # the candidate's logits were not finite, and were taken as all equal
        # The rest are pairs: the reference's, then the candidate's.
        ("nll", "f8", 2),  # of the token that came next
        ("choice", "i8", 2),
        ("choice_probability", "f8", 2),
    ]
)
_CACHED_LOGITS = 1 << 20
_RULED_OUT = -1e4  # a logit whose probability is zero


def check_limit(max_kl: float | None) -> None:
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise TrtkitError(f"--max-kl must be a number above 0, such as 0.001, not {max_kl}.")


def compare(reference: Iterable[Logits], candidate: Iterable[Logits], window: Sequence[int]) -> NDArray[Any]:
    """A `POSITION` for each token of the window but the last, which predicts nothing known.

    Both models' logits come in consecutive blocks of positions, of any sizes.
    """
    parts, start = [], 0
    for expected, found in paired(reference, candidate):
        stop = min(start + len(expected), len(window) - 1)
        parts.append(_positions(expected[: stop - start], found[: stop - start], window[start + 1 : stop + 1]))
        start = stop
    positions = np.concatenate(parts)
    positions["position"] = np.arange(len(positions))
    return positions


def paired(reference: Iterable[Logits], candidate: Iterable[Logits]) -> Iterator[tuple[Logits, Logits]]:
    """Cuts their blocks at the same positions."""
    others, found = iter(candidate), np.empty((0, 0), np.float32)
    for expected in reference:
        while len(expected):
            found = found if len(found) else next(others)
            count = min(len(expected), len(found))
            yield expected[:count], found[:count]
            expected, found = expected[count:], found[count:]


def _positions(reference: Logits, candidate: Logits, next_tokens: Sequence[int]) -> NDArray[Any]:
    positions, following = np.zeros(len(next_tokens), POSITION), torch.tensor(next_tokens)
    for rows, pair, is_broken in _log_probabilities(reference, candidate):
        found, tops = positions[rows], [x.topk(min(TOP, x.shape[1])) for x in pair]
        found["kl"], found["is_broken"] = _kl(*pair), is_broken.numpy()
        found["shared_top"] = (tops[0].indices[:, :, None] == tops[1].indices[:, None]).any(2).float().mean(1).numpy()
        for side, (logs, top) in enumerate(zip(pair, tops, strict=True)):
            found["nll"][:, side] = -logs.gather(1, following[rows, None])[:, 0].numpy()
            found["choice"][:, side] = top.indices[:, 0].numpy()
            found["choice_probability"][:, side] = top.values[:, 0].exp().numpy()
    return positions


def kl_divergence(reference: Logits, candidate: Logits) -> NDArray[Any]:
    """KL(reference ‖ candidate) in nats, for each position."""
    return np.concatenate([_kl(*pair) for _, pair, _ in _log_probabilities(reference, candidate)])


def mean_and_error(windows: Iterable[NDArray[Any]]) -> tuple[float, float]:
    """Of each window's positions. Neighbouring positions move together, so the standard error is over windows."""
    listed = list(windows)
    clusters = listed if len(listed) > 1 else listed[0][:, None]
    sums, sizes = np.array([(cluster.sum(), len(cluster)) for cluster in clusters]).T
    mean = sums.sum() / sizes.sum()
    variance = ((sums - mean * sizes) ** 2).sum() * len(sums) / max(len(sums) - 1, 1) / sizes.sum() ** 2
    return float(mean), math.sqrt(variance)


def figure(value: float) -> str:
    """To three digits, or two where it takes an exponent."""
    return f"{value:,.0f}" if value >= 999 else f"{value:.3g}" if value >= 1e-4 or not value else f"{value:.1e}"


def with_error(mean: float, error: float) -> str:
    if mean < 1e-4:
        return f"{figure(mean)} ± {figure(error)}"
    decimals = max(2 - math.floor(math.log10(mean)), 0)
    return f"{mean:.{decimals}f} ± {error:.{decimals}f}"


def perplexity(nll: NDArray[Any]) -> float:
    return math.exp(min(nll.mean(), 700))  # beyond that lies infinity, which JSON lacks


def _log_probabilities(
    reference: Logits, candidate: Logits
) -> Iterator[tuple[slice, tuple[torch.Tensor, torch.Tensor], torch.Tensor]]:
    step = max(_CACHED_LOGITS // reference.shape[1], 1)
    for start in range(0, len(reference), step):
        rows = slice(start, start + step)
        expected, found = torch.from_numpy(reference[rows]), torch.from_numpy(candidate[rows])
        is_broken = torch.zeros(len(found), dtype=torch.bool)
        if not (expected.sum() + found.sum()).isfinite():
            # Some models rule tokens out with the least float, or with minus infinity, which is no fault.
            is_broken = ~found.amax(1).isfinite()
            expected, found = expected.clamp(min=_RULED_OUT), found.clamp(min=_RULED_OUT)
            found.masked_fill_(is_broken[:, None], 0)
        yield rows, (expected.log_softmax(1), found.log_softmax(1)), is_broken


def _kl(expected: torch.Tensor, found: torch.Tensor) -> NDArray[Any]:
    # Terms of both signs cancel here, so rounding can leave a tiny sum below zero.
    return (expected - found).mul_(expected.exp()).sum(1).clamp_(min=0).double().numpy()
