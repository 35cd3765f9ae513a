"""The backward pass: each matrix's curvature goes to disk, and gives the KL that each format would cost it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import torch

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.measure.corpus import Windows
from trtkit.measure.reference import Gemm, Reference
from trtkit.model.recipe import Recipe
from trtkit.progress import counted
from trtkit.quantize.tuning.allocation import Costs, ladder
from trtkit.quantize.tuning.curvature import Curvature, CurvatureEstimate
from trtkit.quantize.tuning.matrices import FusedMatrix
from trtkit.quantize.tuning.rounding import expected_kl

_FINISHED = "finished"


def measure_curvatures(
    model: Model, matrices: Sequence[FusedMatrix], windows: Windows, folder: Path, scratch: Path, device: str
) -> None:
    """Fills `folder`. A matrix that no token reached gets no file."""
    if (folder / _FINISHED).exists():
        return
    folder.mkdir(exist_ok=True)
    layers = Reference(model, device=device).gradients(windows, scratch)
    last = next(layers)  # after the forward pass, which shows its own progress
    for _, gemms in counted(chain([last], layers), "Measuring each matrix's sensitivity", model.manifest.spec.layers):
        estimates = _estimates(gemms, [fused for fused in matrices if not fused.file_in(folder).exists()])
        while estimates:
            fused, estimate = estimates.popitem()
            if curvature := estimate.result(sum(map(len, windows))):
                curvature.save(fused.file_in(folder))
    (folder / _FINISHED).touch()


def expected_costs(model: Model, recipe: Recipe, matrices: Sequence[FusedMatrix], folder: Path) -> Costs:
    costs: Costs = defaultdict(float)
    for fused in counted(matrices, "Estimating each format's KL", len(matrices)):
        if (file := fused.file_in(folder)).exists():
            formats = ladder(recipe, fused.first)
            found = expected_kl(fused.read(model), Curvature.load(file), formats, fused.amax)
            for weight_format, cost in zip(formats, found, strict=True):
                costs[fused.first.part_name, weight_format] += cost
    return costs


def _estimates(gemms: Iterable[Gemm], matrices: Sequence[FusedMatrix]) -> dict[FusedMatrix, CurvatureEstimate]:
    wanted = {(weight.name, fused.matrix): fused for fused in matrices for weight in fused.weights}
    estimates: dict[FusedMatrix, CurvatureEstimate] = {}
    waiting: dict[tuple[str, int], list[Gemm]] = defaultdict(list)  # for the other matrices with their input
    for gemm in gemms:
        if (fused := wanted.get((gemm.name, gemm.matrix))) is None:
            continue
        waiting[gemm.name, gemm.matrix].append(gemm)
        queues = [waiting[weight.name, fused.matrix] for weight in fused.weights]
        if all(queues):
            gradients = torch.cat([queue.pop(0).gradients for queue in queues], dim=1)
            if not (gemm.inputs.sum() + gradients.sum()).isfinite():
                raise TrtkitError(
                    f"{gemm.name} meets NaN or infinite values when the model runs, so some weights are damaged. "
                    "Download the model again, or use an earlier save."
                )
            if fused not in estimates:
                estimates[fused] = CurvatureEstimate(gradients.shape[1], gemm.inputs.shape[1], gradients.device)
            estimates[fused].add(gemm.inputs, gradients)
    return estimates
