"""How the KL grows with a matrix's error E: as tr(G E H Eᵀ) / 2, a Kronecker approximation of the Fisher matrix.

H is the second moment of the matrix's inputs, as in GPTQ. G is that of the loss's gradient by its outputs, as in YAQA.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch

from trtkit.quantize.tuning.resumable import whole_file

_MAX_BLOCK = 4096  # outputs whose correlations are kept
_STRIPE = 256
_BATCH_TOKENS = 512
_STRONG_DIRECTIONS = 16
_LEAST_DAMPING = 2e-4  # enough for a Cholesky factorization in float32


@dataclass(frozen=True)
class Curvature:
    """Symmetric and positive definite."""

    inputs: torch.Tensor  # H
    outputs: tuple[torch.Tensor, ...] = ()  # the blocks on G's diagonal. Without any, G is the identity

    def save(self, file: Path) -> None:
        with whole_file(file) as partial, partial.open("wb") as stored:
            torch.save([(len(x), x.masked_select(_lower(len(x)))) for x in (self.inputs, *self.outputs)], stored)

    @classmethod
    def load(cls, file: Path) -> Curvature:
        inputs, *outputs = (
            _mirrored(torch.zeros(size, size).masked_scatter_(_lower(size), triangle))
            for size, triangle in torch.load(file, weights_only=True)
        )
        return cls(inputs, tuple(outputs))


class SecondMoment:
    """The sum of rowᵀ row. Only the lower triangle is computed, which nearly halves the work."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self._sum, self._tokens = torch.zeros(channels, channels, device=device), 0

    def add(self, rows: torch.Tensor) -> None:
        self._tokens += len(rows)
        for start in range(0, len(self._sum), _STRIPE):
            stop = start + _STRIPE
            self._sum[start:stop, :stop].addmm_(rows[:, start:stop].T, rows[:, :stop])

    def damped(self) -> torch.Tensor:
        """On the CPU. Few tokens show correlations that are not there, so the fewer, the more the diagonal counts."""
        moment = _mirrored(self._sum.cpu())
        diagonal, scarcity = moment.diagonal(), len(moment) / max(self._tokens, 1)
        # A channel that the text left silent may not be so on other text.
        diagonal += 1e-3 * diagonal.median() + 1e-8 * diagonal.mean() + 1e-30
        # A few strong directions can make up most of the diagonal. Damping by that would drown all the others.
        trial = moment + ((_LEAST_DAMPING + scarcity / 4) * diagonal).diag()
        independent_share = (torch.linalg.cholesky(trial).diagonal().square() / trial.diagonal()).log().mean().exp()
        diagonal *= 1 + _LEAST_DAMPING + independent_share * scarcity**0.5
        return moment


class _DeflatedNorm:
    """A row's length, where the strongest directions of a sample count no more than the others.

    Feedback steers errors away from those directions, so a token that is large only there is not an important one.
    """

    def __init__(self, sample: torch.Tensor) -> None:
        sample = sample.double()
        count = min(_STRONG_DIRECTIONS, min(sample.shape) // 8)
        energies, mixes = (x.flip(-1) for x in torch.linalg.eigh(sample @ sample.T))
        strong = energies[:count].clamp(min=1e-60)
        self._directions = (sample.T @ mixes[:, :count] / strong.sqrt()).float()
        usual = energies[count:].sum() / (sample.shape[1] - count)
        self._discounts = (1 - usual / strong).clamp(0, 1 - 1e-4).float()

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        squares = rows.norm(dim=1).square() - (rows @ self._directions).square() @ self._discounts
        return torch.sqrt(squares.clamp_(min=1e-30))[:, None]


class CurvatureEstimate:
    """A token's share of the Fisher is |x|² |g|². A few tokens hold most of it, so they count by its square root."""

    def __init__(self, rows: int, columns: int, device: torch.device) -> None:
        blocks = -(-rows // _MAX_BLOCK)
        self._inputs = SecondMoment(columns, device)
        self._outputs = [SecondMoment(len(block), device) for block in torch.arange(rows).tensor_split(blocks)]
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []  # an expert gets few tokens from each window
        self._norms: tuple[_DeflatedNorm, _DeflatedNorm] | None = None
        self._shares = self._roots = 0.0

    def add(self, inputs: torch.Tensor, gradients: torch.Tensor) -> None:
        self._waiting.append((inputs, gradients))
        if sum(len(x) for x, _ in self._waiting) >= _BATCH_TOKENS:
            self._flush()

    def result(self, all_tokens: int) -> Curvature | None:
        """For the mean KL over `all_tokens`, of which an expert saw only some. None if no token depends on it."""
        self._flush()
        if not self._shares > 0:
            return None
        # Both are scaled to a token of length 1, and G then by the mean share.
        outputs = (block.damped().mul_(self._shares / all_tokens / self._roots) for block in self._outputs)
        return Curvature(self._inputs.damped().div_(self._roots), tuple(outputs))

    def _flush(self) -> None:
        if not self._waiting:
            return
        inputs, gradients = (torch.cat(side) for side in zip(*self._waiting, strict=True))
        self._waiting.clear()
        if self._norms is None:
            balance = ((gradients.norm(dim=1) + 1e-15) / (inputs.norm(dim=1) + 1e-15)).sqrt()[:, None]
            self._norms = _DeflatedNorm(inputs * balance), _DeflatedNorm(gradients / balance)
        input_norms, gradient_norms = self._norms[0](inputs), self._norms[1](gradients)
        roots = input_norms * gradient_norms
        self._roots += float(roots.double().sum())
        self._shares += float(roots.double().square().sum())
        self._inputs.add(inputs.mul_(roots.sqrt() / input_norms))
        blocks = gradients.mul_(roots.sqrt() / gradient_norms).tensor_split(len(self._outputs), dim=1)
        for moment, block in zip(self._outputs, blocks, strict=True):
            moment.add(block)


def ldl(moment: torch.Tensor, order: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """L and D, where the reordered moment is Lᵀ D L and L is unit lower triangular.

    Row j of L says how much of each earlier channel's error channel j takes up, and D what its own error then costs.
    """
    backwards = order.flip(0)
    factor = torch.linalg.cholesky(moment[backwards][:, backwards]).flip(0, 1)
    pivots = factor.diagonal()
    return (factor / pivots).T.contiguous(), pivots.square()


def _lower(size: int) -> torch.Tensor:
    return torch.ones(size, size, dtype=torch.bool).tril_()


def _mirrored(lower: torch.Tensor) -> torch.Tensor:
    return lower.tril().add_(lower.tril(-1).T)
