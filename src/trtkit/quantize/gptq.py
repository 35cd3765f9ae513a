"""GPTQ (Frantar et al. 2022), a layer at a time: columns not yet rounded make up for the error of those that are.

Only the codes change. The scales stay those of rounding to nearest, so the format is the same. It is computed here
because the releases of ModelOpt in TensorRT-LLM's containers lack it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from trtkit.convert.model import Model
from trtkit.convert.values import to_numpy, torch_dtype
from trtkit.measure.corpus import Windows
from trtkit.measure.reference import Reference
from trtkit.model.weights import Weight, WeightInfo, by_layer
from trtkit.progress import counted
from trtkit.quantize.modelopt import Rounding, modelopt_format
from trtkit.storage.tensorfile import TensorFile, TensorInfo, TensorWriter

_DAMPING = 0.01
_SCARCITY_DAMPING = 0.1  # times columns over tokens: few tokens show correlations that are not there
_LEAF_COLUMNS = 16


class Hessian:
    """Of a matrix's squared output error with respect to one of its rows: twice the mean of x xᵀ over its inputs."""

    def __init__(self, columns: int) -> None:
        self.values, self.tokens = torch.zeros(columns, columns), 0

    def add(self, inputs: torch.Tensor) -> None:
        earlier, self.tokens = self.tokens, self.tokens + len(inputs)
        self.values.addmm_(inputs.T, inputs, beta=earlier / self.tokens, alpha=2 / self.tokens)


Hessians = dict[tuple[str, int], Hessian]  # by input group and matrix


def with_gptq_codes(source: Model, nearest: Model, windows: Windows, file: Path) -> Model:
    """`nearest` is `source` rounded to nearest. The new codes are held in `file`, and the head keeps its own."""
    recipe, layers = nearest.manifest.recipe, by_layer(source.weights.values())
    codes = {
        weight.name: TensorInfo(weight.shape, weight_format.dtype)
        for weights in layers.values()
        for weight in weights
        if (weight_format := recipe.quantized_format_of(weight))
    }
    writer, reference = TensorWriter(file, codes), Reference(source)
    reference.start(windows)
    for layer, weights in counted(layers.items(), "Choosing codes by GPTQ", len(layers)):
        # Matrices with the same input have the same Hessian, and are done as one.
        groups: dict[str, list[WeightInfo]] = defaultdict(list)
        for weight in filter(recipe.covers, weights):
            groups[weight.input_group].append(weight)
        hessians: Hessians = {}
        reference.run_layer(layer, partial(_observe, hessians, {group[0].name: key for key, group in groups.items()}))
        for key, group in groups.items():
            for matrix in range(group[0].stack_shape[0]):
                rounded = _matrices(nearest, group, matrix)
                if hessian := hessians.pop((key, matrix), None):  # an expert that no token reached has none
                    rounded = _improved(_matrices(source, group, matrix), rounded, hessian)
                for weight, result in zip(group, rounded, strict=True):
                    writer.write(weight.name, result.values, matrix * len(result.values))
    return replace(
        nearest,
        manifest=replace(nearest.manifest, recipe=replace(recipe, tuned=True)),
        block=partial(_block, nearest, TensorFile(file)),
    )


def _matrices(model: Model, group: list[WeightInfo], matrix: int) -> list[Weight]:
    return [model.block(weight.name, range(weight.shape[-2]), matrix) for weight in group]


def _block(nearest: Model, codes: TensorFile, name: str, rows: range, matrix: int) -> Weight:
    weight = nearest.block(name, rows, matrix)
    if name not in codes.tensors:
        return weight
    first = matrix * codes.tensors[name].shape[-2] + rows.start
    return replace(weight, values=codes.read(name, range(first, first + len(weight.values))))


def _observe(hessians: Hessians, groups: dict[str, str], name: str, matrix: int, inputs: torch.Tensor) -> None:
    """`groups` has one weight's name for each input group, so that an input counts once."""
    if name in groups and inputs.any():
        if (key := (groups[name], matrix)) not in hessians:
            hessians[key] = Hessian(inputs.shape[1])
        hessians[key].add(inputs)


def _improved(exact: list[Weight], nearest: list[Weight], hessian: Hessian) -> list[Weight]:
    """For matrices of one format that read the same input."""
    weight_format = nearest[0].format
    scaled = [x.dequantized() / np.asarray(y.scales)[:, None] for x, y in zip(exact, nearest, strict=True)]
    # Activation order: the columns with the largest inputs go first, while most others can still take up their error.
    order = hessian.values.diagonal().argsort(descending=True, stable=True)
    values = torch.from_numpy(np.concatenate(scaled)).T[order].contiguous().T  # each column is contiguous
    damping = _DAMPING + _SCARCITY_DAMPING * len(order) / hessian.tokens
    try:
        factor = _inverse_factor(hessian.values[order][:, order], ~values.any(0), damping)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        # Inputs that overflowed say nothing about better codes.
        return nearest
    _round(values, factor, modelopt_format(weight_format).rounding)
    codes = to_numpy(values.T[order.argsort()].T.to(torch_dtype(weight_format.dtype)), weight_format.dtype)
    ends = np.cumsum([len(x.values) for x in nearest])
    return [replace(x, values=own) for x, own in zip(nearest, np.split(codes, ends[:-1]), strict=True)]


def _inverse_factor(hessian: torch.Tensor, is_zero: torch.Tensor, damping: float) -> torch.Tensor:
    """The upper Cholesky factor of the damped Hessian's inverse. It changes `hessian`.

    The columns of the weights that `is_zero` marks are cut off from the others, so that they stay zero.
    """
    hessian.masked_fill_(is_zero, 0).masked_fill_(is_zero[:, None], 0)
    diagonal = hessian.diagonal().masked_fill_(is_zero, 1)
    diagonal += damping * diagonal.contiguous().mean()
    factor: torch.Tensor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(hessian)), upper=True)
    return factor


def _round(values: torch.Tensor, factor: torch.Tensor, rounding: Rounding) -> None:
    """In place, from left to right. The left half's errors reach the right half together, which makes that a GEMM."""
    if (width := values.shape[1]) <= _LEAF_COLUMNS:
        for index, column in enumerate(values.unbind(1)):
            rounded = rounding(column)
            errors = (column - rounded) / factor[index, index]
            values[:, index + 1 :].addr_(errors, factor[index, index + 1 :], alpha=-1)
            column.copy_(rounded)
        return
    half = width // 2
    left, right, before = values[:, :half], values[:, half:], values[:, :half].clone()
    _round(left, factor[:half, :half], rounding)
    errors = torch.linalg.solve_triangular(factor[:half, :half], before.sub_(left), upper=True, left=False)
    right.addmm_(errors, factor[:half, half:], alpha=-1)
    _round(right, factor[half:, half:], rounding)
