"""ModelOpt's GPTQ, a layer at a time: the inputs not yet rounded make up for the error of those that are.

Only the codes change. The scales stay those of rounding to nearest, so the format is the same.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from trtkit.convert.model import Model
from trtkit.convert.values import to_numpy, torch_dtype
from trtkit.measure.corpus import Windows
from trtkit.measure.reference import Reference
from trtkit.model.recipe import CODE_DTYPES
from trtkit.model.weights import Weight, WeightInfo, inventory, layer_weights
from trtkit.progress import counted
from trtkit.quantize.modelopt import gptq_steps
from trtkit.storage.tensorfile import TensorFile, TensorInfo, TensorWriter

_DAMPING = 0.01
_SCARCITY_DAMPING = 0.1  # times inputs over tokens: few tokens show correlations that are not there
_LEAF_COLUMNS = 16
_ROUNDINGS: dict[torch.dtype, Callable[[torch.Tensor], torch.Tensor]] = {
    torch.int8: lambda values: values.round().clamp_(-127, 127),
    torch.float8_e4m3fn: lambda values: values.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
}

Hessians = dict[tuple[str, int], tuple[torch.Tensor, int]]  # by weight and matrix, with the tokens that each has seen


def with_gptq_codes(source: Model, nearest: Model, windows: Windows, file: Path) -> Model:
    """`nearest` is `source` rounded to nearest. The new codes are held in `file`, and the head keeps its own."""
    spec, recipe = source.manifest.spec, nearest.manifest.recipe
    covered = [x for x in inventory(spec).values() if recipe.covers(x) and x.role != "head"]
    writer = TensorWriter(file, {x.name: TensorInfo(x.shape, CODE_DTYPES[recipe.quant]) for x in covered})
    reference = Reference(source)
    reference.start(windows)
    for layer in counted(range(spec.layers), "Choosing codes by GPTQ", spec.layers):
        readers: dict[str, list[WeightInfo]] = defaultdict(list)  # gate and up read one input, and are done as one
        for weight in filter(recipe.covers, layer_weights(spec, layer)):
            readers[weight.name.replace(".gate", ".up")].append(weight)
        hessians: Hessians = {}
        reference.run_layer(layer, partial(_observe, hessians, set(readers)))
        for name, group in readers.items():
            matrices, height, _ = group[0].stack_shape
            for matrix in range(matrices):
                exact, rounded = ([x.block(w.name, range(height), matrix) for w in group] for x in (source, nearest))
                # An expert that no token reached stays as it is.
                seen = hessians.pop((name, matrix), None)
                for weight, block in zip(group, _improved(exact, rounded, *seen) if seen else rounded, strict=True):
                    writer.write(weight.name, block.values, matrix * height)
    return replace(
        nearest,
        manifest=replace(nearest.manifest, recipe=replace(recipe, tuned=True)),
        block=partial(_block, nearest, TensorFile(file)),
    )


def _block(nearest: Model, codes: TensorFile, name: str, rows: range, matrix: int) -> Weight:
    block = nearest.block(name, rows, matrix)
    if name not in codes.tensors:
        return block
    first = matrix * codes.tensors[name].shape[-2] + rows.start
    return replace(block, values=codes.read(name, range(first, first + len(block.values))))


def _observe(hessians: Hessians, names: set[str], name: str, matrix: int, rows: torch.Tensor) -> None:
    if name in names and rows.any():
        hessian, tokens = hessians.get((name, matrix)) or (torch.zeros(rows.shape[1], rows.shape[1]), 0)
        hessians[name, matrix] = gptq_steps().update_hessian(rows, hessian, tokens)


def _improved(exact: list[Weight], nearest: list[Weight], hessian: torch.Tensor, tokens: int) -> list[Weight]:
    """For matrices of one shape that read the same input."""
    dtype = nearest[0].values.dtype
    in_steps = [x.dequantized() / np.asarray(y.scales)[:, None] for x, y in zip(exact, nearest, strict=True)]
    # The largest inputs go first, while most others are left to take up their error.
    order = hessian.diagonal().argsort(descending=True, stable=True)
    values = torch.from_numpy(np.concatenate(in_steps)).T[order].contiguous().T
    damping = _DAMPING + _SCARCITY_DAMPING * len(order) / tokens
    factor = gptq_steps().compute_hessian_inverse(hessian[order][:, order], values, damping)
    _round(values, factor, _ROUNDINGS[torch_dtype(dtype)])
    codes = to_numpy(values.T[order.argsort()].T.to(torch_dtype(dtype)), dtype)
    return [replace(x, values=part) for x, part in zip(nearest, np.split(codes, len(nearest)), strict=True)]


def _round(values: torch.Tensor, factor: torch.Tensor, rounding: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """In place. ModelOpt rounds all that it is given anew for each column, so it gets a few columns at a time."""
    if (width := values.shape[1]) <= _LEAF_COLUMNS:
        gptq_steps().gptq_blockwise_update(values, factor, width, rounding)
        return
    half = width // 2
    first, second, before = values[:, :half], values[:, half:], values[:, :half].clone()
    _round(first, factor[:half, :half], rounding)
    errors = torch.linalg.solve_triangular(factor[:half, :half], before.sub_(first), upper=True, left=False)
    second.addmm_(errors, factor[:half, half:], alpha=-1)
    _round(second, factor[half:, half:], rounding)
