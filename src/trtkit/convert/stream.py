"""Moves a model's weights into rank files a run of rows at a time, checking, casting and quantizing on the way."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.model import Model
from trtkit.convert.ranks import RankFiles
from trtkit.convert.values import all_finite, cast, concatenate, row_amax
from trtkit.errors import TrtkitError
from trtkit.model.formats import WeightFormat, to_float32
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, WeightInfo
from trtkit.progress import progress

_MAX_THREADS = 8  # more would only queue for the disk


class Quantizer(Protocol):
    recipe: Recipe
    input_scales: Mapping[str, float]  # by weight, where the recipe has them

    def scales(self, weight_format: WeightFormat, amax: NDArray[Any]) -> NDArray[np.float32]:
        """From each row's amax, [rows, 1]: a scale for each row, or just one."""

    def codes(self, weight_format: WeightFormat, values: NDArray[Any], scales: NDArray[np.float32]) -> NDArray[Any]: ...


class Stream:
    """Without a quantizer, whatever `files` plans as quantized must be so in `model` already."""

    def __init__(self, model: Model, files: RankFiles, quantizer: Quantizer | None) -> None:
        self._model, self._files, self._quantizer = model, files, quantizer
        self._stopped = Event()

    def run(self, description: str) -> None:
        total = sum(math.prod(weight.shape) for weight in self._model.weights.values())
        with progress(description, total) as advance, ThreadPoolExecutor(_threads()) as pool:
            try:
                jobs = [pool.submit(self._move, *job, advance) for job in self._jobs()]
                for job in as_completed(jobs):
                    job.result()
            finally:
                # After an error or Ctrl-C, no thread may still be writing when the folder is removed.
                self._stopped.set()
                pool.shutdown(cancel_futures=True)

    def _jobs(self) -> Iterator[tuple[list[WeightInfo], int]]:
        """Matrices that multiply one input go together: they are fused at run time, and share a per-tensor scale."""
        groups: dict[tuple[str, WeightFormat], list[WeightInfo]] = defaultdict(list)
        for name, weight in self._model.weights.items():
            groups[weight.input_group, self._files.formats[name]].append(weight)
        # The largest go first, so that no thread is left with the head while the others idle.
        for group in sorted(groups.values(), key=lambda group: -math.prod(group[0].shape[-2:])):
            for matrix in range(group[0].stack_shape[0]):
                yield group, matrix

    def _move(self, group: list[WeightInfo], matrix: int, advance: Callable[[float], None]) -> None:
        target = self._files.formats[group[0].name]
        quantizer = self._quantizer if target.quantized else None
        tensor_scale = None
        if quantizer and target.granularity == "tensor":  # it takes a pass of its own
            amax = [self._row_amax(weight, matrix, rows, read) for weight, rows, read in self._runs(group, matrix)]
            if self._stopped.is_set():
                return
            tensor_scale = quantizer.scales(target, concatenate(amax))
        for weight, rows, read in self._runs(group, matrix):
            if quantizer:
                scales = tensor_scale
                if scales is None:
                    scales = quantizer.scales(target, self._row_amax(weight, matrix, rows, read))
                codes = quantizer.codes(target, read.values, scales)
                stored = Weight(codes, target, scales, quantizer.input_scales.get(weight.name))
            else:
                stored = read if read.format.quantized else self._cast(weight, matrix, rows, read)
            self._files.store(weight.name, matrix, rows, stored)
            advance(stored.values.size)

    def _runs(self, group: list[WeightInfo], matrix: int) -> Iterator[tuple[WeightInfo, range, Weight]]:
        for weight in group:
            for rows in weight.row_runs():
                if self._stopped.is_set():
                    return
                yield weight, rows, self._model.block(weight.name, rows, matrix)

    def _row_amax(self, weight: WeightInfo, matrix: int, rows: range, read: Weight) -> NDArray[Any]:
        amax = row_amax(read.values)
        if not all_finite(amax):
            raise self._not_finite(weight, matrix, rows, amax)
        return amax

    def _cast(self, weight: WeightInfo, matrix: int, rows: range, read: Weight) -> Weight:
        target = self._files.formats[weight.name]
        values = cast(read.values, target.dtype)
        if all_finite(values):
            return Weight(values, target)
        if not all_finite(read.values):
            raise self._not_finite(weight, matrix, rows, read.values)
        raise TrtkitError(
            f"{self._origin(weight, matrix, rows, values)} holds {np.abs(to_float32(read.values)).max():g}, which is "
            "beyond the range of float16. Convert with --dtype bfloat16 or float32."
        )

    def _not_finite(self, weight: WeightInfo, matrix: int, rows: range, values: NDArray[Any]) -> TrtkitError:
        return TrtkitError(
            f"{self._origin(weight, matrix, rows, values)} holds NaN or infinite values. "
            "The file is damaged or the training diverged: download the model again, or use an earlier save."
        )

    def _origin(self, weight: WeightInfo, matrix: int, rows: range, values: NDArray[Any]) -> str:
        finite = np.isfinite(to_float32(values)).reshape(len(rows), -1).all(axis=1)
        return self._model.origin(weight.name, rows[int(finite.argmin())], matrix)


def _threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_THREADS)
