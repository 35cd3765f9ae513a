"""The matrices that tuning rounds as one: those with one input and one format, such as an expert's gate and up."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo
from trtkit.progress import counted


@dataclass(frozen=True)
class FusedMatrix:
    number: int
    weights: tuple[WeightInfo, ...]  # their rows follow each other
    matrix: int  # of their stacks
    amax: float  # of all that would share a tensor scale with it

    @property
    def first(self) -> WeightInfo:
        return self.weights[0]

    @property
    def heights(self) -> list[int]:
        return [weight.stack_shape[1] for weight in self.weights]

    def read(self, model: Model) -> torch.Tensor:
        return torch.cat([read_matrix(model, weight, self.matrix) for weight in self.weights])

    def file_in(self, folder: Path) -> Path:
        return folder / f"{self.number}.pt"


def fused_matrices(model: Model, recipe: Recipe) -> list[FusedMatrix]:
    """All that the recipe covers. It reads each of them, and refuses values that are not finite."""
    covered = list(filter(recipe.covers, model.weights.values()))
    members: dict[tuple[str, str, int], list[WeightInfo]] = defaultdict(list)
    amax: dict[tuple[str, int], float] = defaultdict(float)
    for weight in counted(covered, "Reading the weights", len(covered)):
        for matrix in range(weight.stack_shape[0]):
            members[weight.input_group, weight.part_name, matrix].append(weight)
            key = _scale_key(weight, matrix)
            amax[key] = max(amax[key], *(_amax(model, weight, rows, matrix) for rows in weight.row_runs()))
    return [
        FusedMatrix(number, tuple(weights), matrix, amax[_scale_key(weights[0], matrix)])
        for number, ((_, _, matrix), weights) in enumerate(members.items())
    ]


def read_matrix(model: Model, weight: WeightInfo, matrix: int = 0, rows: range | None = None) -> torch.Tensor:
    """In float32, and safe to change."""
    return torch.tensor(model.block(weight.name, rows or range(weight.stack_shape[1]), matrix).dequantized())


def _scale_key(weight: WeightInfo, matrix: int) -> tuple[str, int]:
    return weight.input_group, 0 if weight.shares_scale else matrix


def _amax(model: Model, weight: WeightInfo, rows: range, matrix: int) -> float:
    peaks = np.abs(model.block(weight.name, rows, matrix).dequantized()).max(1)
    if not math.isfinite(amax := float(peaks.max())):
        origin = model.origin(weight.name, rows[int(np.isfinite(peaks).argmin())], matrix)
        raise TrtkitError(f"{origin} holds NaN or infinite values. Download the model again, or use an earlier save.")
    return amax
