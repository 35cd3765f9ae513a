"""Undoes part of the error that earlier layers put into a matrix's input: what a linear map of that input predicts."""

from __future__ import annotations

import torch

from trtkit.quantize.tuning.curvature import SecondMoment


class InputDrift:
    """A ridge regression of the drift on the drifted input, fitted on two halves of the text."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self.moment = SecondMoment(channels, device)
        self._halves = torch.zeros(2, channels, channels, device=device)

    def add(self, exact: torch.Tensor, drifted: torch.Tensor, half: int) -> None:
        # Tokens count alike, though a prompt's first can be a thousand times as long as the others.
        lengths = drifted.norm(dim=1, keepdim=True).clamp_(min=1e-18)
        drift, inputs = (exact - drifted).div_(lengths), drifted / lengths
        self.moment.add(inputs)
        self._halves[half].addmm_(inputs.T, drift)

    def correction(self) -> torch.Tensor:
        """C, such that W + W C gives from the drifted input more nearly what W gave from the exact one."""
        factor = torch.linalg.cholesky(self.moment.damped())
        first, second = torch.linalg.solve_triangular(factor, self._halves.cpu(), upper=False)
        both = first + second
        # What the halves do not agree on is chance, and would add error on other text.
        agreement = (4 * (first * second).sum() / both.square().sum().clamp(min=1e-30)).clamp(0, 1)
        correction: torch.Tensor = torch.linalg.solve_triangular(factor.T, agreement * both, upper=True).T
        return correction
