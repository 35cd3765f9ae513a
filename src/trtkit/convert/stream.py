"""Moves a model's weights into rank files a block of rows at a time, checking, casting and quantizing on the way."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.model import Model
from trtkit.convert.ranks import RankFiles
from trtkit.convert.values import all_finite, cast, concatenate, row_peaks
from trtkit.errors import TrtkitError
from trtkit.model.formats import to_float32
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, WeightInfo, inventory
from trtkit.progress import progress

BLOCK_ELEMENTS = 1 << 21
_MAX_THREADS = 8  # more would only queue for the disk
# Matrices that multiply the same input are fused at run time, so they share a per-tensor scale.
_SCALE_PARTNERS = {"gate": "up", "query_down": "kv_down"}


class Quantizer(Protocol):
    recipe: Recipe
    input_scales: Mapping[str, float]  # by weight, where the recipe has them

    def scales(self, peaks: NDArray[Any]) -> NDArray[np.float32]:
        """From the largest magnitude of each row, [rows, 1]: a scale for each row, or just one."""

    def codes(self, values: NDArray[Any], scales: NDArray[np.float32]) -> NDArray[Any]: ...


class Stream:
    def __init__(self, model: Model, files: RankFiles, quantizer: Quantizer | None) -> None:
        self._model, self._files, self._quantizer = model, files, quantizer
        self._stopped = Event()

    def run(self, description: str) -> None:
        weights = inventory(self._model.manifest.spec)
        total = sum(math.prod(weight.shape) for weight in weights.values())
        with progress(description, total) as advance, ThreadPoolExecutor(_threads()) as pool:
            try:
                jobs = [pool.submit(self._move, *job, advance) for job in self._jobs(weights)]
                for job in as_completed(jobs):
                    job.result()
            finally:
                # After an error or Ctrl-C, no thread may still be writing when the folder is removed.
                self._stopped.set()
                pool.shutdown(cancel_futures=True)

    def _jobs(self, weights: dict[str, WeightInfo]) -> Iterator[tuple[list[WeightInfo], int]]:
        groups = {name: [weight] for name, weight in weights.items()}
        for name in weights:
            stem, _, last = name.rpartition(".")
            if partner := _SCALE_PARTNERS.get(last):
                groups[name] += groups.pop(f"{stem}.{partner}")
        # The largest go first, so that no thread is left with the head while the others idle.
        for group in sorted(groups.values(), key=lambda group: -math.prod(group[0].shape[-2:])):
            for matrix in range(group[0].stack_shape[0]):
                yield group, matrix

    def _move(self, group: list[WeightInfo], matrix: int, advance: Callable[[float], None]) -> None:
        quantizer = self._quantizer if self._quantizer and self._quantizer.recipe.covers(group[0]) else None
        shared = None
        if quantizer and not quantizer.recipe.scales_each_row:
            peaks = [self._peaks(weight, matrix, rows, x) for weight, rows, x in self._blocks(group, matrix)]
            if self._stopped.is_set():
                return
            shared = quantizer.scales(concatenate(peaks))
        for weight, rows, block in self._blocks(group, matrix):
            if quantizer:
                scales = quantizer.scales(self._peaks(weight, matrix, rows, block)) if shared is None else shared
                codes, stored = quantizer.codes(block.values, scales), quantizer.recipe.quantized_format_of(weight)
                assert stored
                block = Weight(codes, stored, scales, quantizer.input_scales.get(weight.name))
            elif block.scales is None:
                block = self._cast(weight, matrix, rows, block)
            self._files.store(weight.name, matrix, rows, block)
            advance(block.values.size)

    def _blocks(self, group: list[WeightInfo], matrix: int) -> Iterator[tuple[WeightInfo, range, Weight]]:
        for weight in group:
            _, height, width = weight.stack_shape
            step = height if weight.role == "mla" else max(BLOCK_ELEMENTS // width, 1)
            for start in range(0, height, step):
                if self._stopped.is_set():
                    return
                rows = range(start, min(start + step, height))
                yield weight, rows, self._model.block(weight.name, rows, matrix)

    def _peaks(self, weight: WeightInfo, matrix: int, rows: range, block: Weight) -> NDArray[Any]:
        peaks = row_peaks(block.values)
        if not all_finite(peaks):
            raise self._not_finite(weight, matrix, rows, peaks)
        return peaks

    def _cast(self, weight: WeightInfo, matrix: int, rows: range, block: Weight) -> Weight:
        values = cast(block.values, self._files.dtype_of(weight))
        if all_finite(values):
            return Weight.floats(values)
        if not all_finite(block.values):
            raise self._not_finite(weight, matrix, rows, block.values)
        raise TrtkitError(
            f"{self._origin(weight, matrix, rows, values)} holds {np.abs(to_float32(block.values)).max():g}, which is "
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
