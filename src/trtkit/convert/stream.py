"""Moves a model's weights into files a run of rows at a time, checking, casting and quantizing on the way."""

from __future__ import annotations

import math
import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from itertools import product
from threading import Event
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.model import Model
from trtkit.convert.values import all_finite, cast, concatenate, row_amax
from trtkit.errors import TrtkitError
from trtkit.model.formats import WeightFormat, to_float32
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, WeightInfo
from trtkit.progress import progress

_MAX_THREADS = 8  # more would only queue for the disk
_MANY_WEIGHTS = 20_000  # their descriptions then take the memory of several threads


class Quantizer(Protocol):
    recipe: Recipe
    input_scales: Mapping[str, float]  # by weight, where the recipe has them

    def scales(self, weight_format: WeightFormat, amax: NDArray[Any]) -> NDArray[np.float32]:
        """From each row's amax, [rows, 1]: a scale for each row, or just one."""

    def quantize(self, weight_format: WeightFormat, values: NDArray[Any], scales: NDArray[np.float32] | None) -> Weight:
        """To a weight-only format. `scales` are those above, where the format has them."""


class WeightFiles(Protocol):
    @property
    def formats(self) -> Mapping[str, WeightFormat]: ...

    def store(self, name: str, matrix: int, rows: range, weight: Weight) -> None:
        """`weight` is those rows of that matrix. Runs come in any order, from any thread."""


class Stream:
    """Weights that `model` gives quantized keep their codes. Without a quantizer, all that `files` plans so must."""

    def __init__(self, model: Model, files: WeightFiles, quantizer: Quantizer | None) -> None:
        self._model, self._files, self._quantizer = model, files, quantizer
        self._stopped = Event()

    def run(self, description: str) -> None:
        total = sum(math.prod(weight.shape) for weight in self._model.weights.values())
        threads = min(_threads(), _MAX_THREADS // 2) if len(self._model.weights) > _MANY_WEIGHTS else _threads()
        with progress(description, total) as advance, ThreadPoolExecutor(threads) as pool:
            try:
                # Each thread takes the next job itself: a future for each of 50,000 experts would take 100 MB.
                waiting = deque(self._jobs())
                for job in as_completed([pool.submit(self._work, waiting, advance) for _ in range(threads)]):
                    job.result()
            finally:
                # After an error or Ctrl-C, no thread may still be writing when the folder is removed.
                self._stopped.set()
                pool.shutdown(cancel_futures=True)

    def _work(self, waiting: deque[tuple[list[WeightInfo], range]], advance: Callable[[float], None]) -> None:
        while not self._stopped.is_set():
            try:
                group, matrices = waiting.popleft()
            except IndexError:
                return
            self._move(group, matrices, advance)

    def _jobs(self) -> Iterator[tuple[list[WeightInfo], range]]:
        """Matrices that multiply one input go together: they are fused at run time, and share a per-tensor scale."""
        groups: dict[tuple[str, WeightFormat], list[WeightInfo]] = defaultdict(list)
        for name, weight in self._model.weights.items():
            groups[weight.input_group, self._files.formats[name]].append(weight)
        # The largest go first, so that no thread is left with the head while the others idle.
        for group in sorted(groups.values(), key=lambda group: -math.prod(group[0].shape[-2:])):
            matrices = range(group[0].stack_shape[0])
            if group[0].shares_scale:
                yield group, matrices
            else:
                yield from ((group, range(matrix, matrix + 1)) for matrix in matrices)

    def _move(self, group: list[WeightInfo], matrices: range, advance: Callable[[float], None]) -> None:
        target = self._files.formats[group[0].name]
        tensor_scale = self._tensor_scale(group, matrices, target) if target.granularity == "tensor" else None
        for weight, matrix, rows, read in self._runs(group, matrices):
            if not target.quantized:
                stored = self._cast(weight, matrix, rows, read)
            elif read.format.quantized:
                self._check_scales(weight, matrix, rows, read)
                stored = self._as_planned(weight, read)
            else:
                assert self._quantizer, f"{weight.name} came as floats, and nothing can make it {target}"
                scales = tensor_scale
                if scales is None:  # otherwise the pass for that scale has looked for NaN
                    amax = self._row_amax(weight, matrix, rows, read)
                    scales = self._quantizer.scales(target, amax) if target.granularity == "channel" else None
                stored = self._as_planned(weight, self._quantizer.quantize(target.weight_only, read.values, scales))
            self._files.store(weight.name, matrix, rows, stored)
            advance(stored.values.size)

    def _tensor_scale(
        self, group: list[WeightInfo], matrices: range, target: WeightFormat
    ) -> NDArray[np.float32] | None:
        """It takes a pass of its own. None for matrices that bring theirs."""
        if not self._quantizer:
            return None
        amax = []
        for weight, matrix, rows, read in self._runs(group, matrices):
            if read.format.quantized:
                return None
            amax.append(self._row_amax(weight, matrix, rows, read))
        return None if self._stopped.is_set() else self._quantizer.scales(target, concatenate(amax))

    def _as_planned(self, weight: WeightInfo, coded: Weight) -> Weight:
        """With a scale for its input just where the planned format has one."""
        target = self._files.formats[weight.name]
        if coded.format.weight_only != target.weight_only:
            raise ValueError(f"{weight.name} is planned as {target}, and came as {coded.format}")
        calibrated = self._quantizer.input_scales if self._quantizer else {}
        input_scale = calibrated.get(weight.name, coded.input_scale) if target.quantizes_activations else None
        return replace(coded, format=target, input_scale=input_scale)

    def _runs(self, group: list[WeightInfo], matrices: range) -> Iterator[tuple[WeightInfo, int, range, Weight]]:
        for weight, matrix in product(group, matrices):
            for rows in weight.row_runs(multiple=2):  # a byte of INT4 holds two rows
                if self._stopped.is_set():
                    return
                yield weight, matrix, rows, self._model.block(weight.name, rows, matrix)

    def _row_amax(self, weight: WeightInfo, matrix: int, rows: range, read: Weight) -> NDArray[Any]:
        amax = row_amax(read.values)
        if not all_finite(amax):
            raise self._not_finite(weight, matrix, rows, amax)
        return amax

    def _check_scales(self, weight: WeightInfo, matrix: int, rows: range, read: Weight) -> None:
        fp8_codes = read.values if read.format.element == "fp8" else None  # the only codes that can be NaN
        for values in (read.scales, read.group_scales, read.input_factors, fp8_codes):
            if values is not None and not all_finite(values):
                raise self._not_finite(weight, matrix, rows, read.dequantized())

    def _cast(self, weight: WeightInfo, matrix: int, rows: range, read: Weight) -> Weight:
        read = Weight.floats(read.dequantized()) if read.format.quantized else read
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
