"""The GEMM kernel by itself, in float32, for a model whose other operations are torch's."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, replace

import numpy as np

from trtkit.kernels.cpu.gemm.formats import GemmMode, float32_mode
from trtkit.kernels.cpu.gemm.ops import GemmOps
from trtkit.kernels.cpu.jit.openmp import OpenMpTeam
from trtkit.kernels.cpu.jit.program import LateArray, Program
from trtkit.kernels.cpu.recorder import Recorder, RowBuffer
from trtkit.kernels.panels import pack_weight
from trtkit.model.formats import WeightFormat
from trtkit.model.limits import Limits
from trtkit.model.weights import Weight, WeightInfo

MAX_ROWS = 512  # in one call
_NAME = "matrix"
_FLOAT_BYTES = np.dtype(np.float32).itemsize


class GemmWorkspace(Recorder):
    """The threads and the scratch memory that a model's GEMMs share. They run one at a time."""

    def __init__(self, threads: int) -> None:
        self.team = OpenMpTeam(threads)
        self.threads, self.limits, self.program = self.team.threads, Limits(1, 1, MAX_ROWS), Program()
        self._free = defaultdict(list)
        self.row_count = self.program.counter()
        self._modes: dict[str, GemmMode] = {}
        self._ops = GemmOps(self, self._modes)
        self._groups = self._ops.reserve_groups()

    def record(self, weight: Weight, shape: tuple[int, int], source: LateArray, target: LateArray) -> None:
        """Leaves the launches of one GEMM in `program`."""
        self.weights, self.inventory = {_NAME: weight}, {_NAME: WeightInfo(_NAME, shape, "other")}
        self._modes[_NAME], self.program.launches = float32_mode(weight), []
        groups = self._ops.group_rows(self._groups, self.row_count)
        self._ops.multiply(RowBuffer(source, shape[1]), _NAME, groups, result=RowBuffer(target, shape[0]))


class StandaloneGemm:
    def __init__(self, weight: Weight, workspace: GemmWorkspace) -> None:
        self._outputs, self._inputs = weight.values.shape
        self.packed = pack_weight(_to_keep(weight))
        source, target = LateArray(), LateArray()
        workspace.record(self.packed, (self._outputs, self._inputs), source, target)
        self._row_count = workspace.row_count
        self._run = workspace.team.prepare(workspace.program.launches, workspace.program.counts)
        [self._source], [self._target] = source.places, target.places

    def multiply(self, source: int, target: int, rows: int) -> None:
        """From the address of contiguous float32 [rows, in] to that of [rows, out]."""
        (source_words, source_index), (target_words, target_index) = self._source, self._target
        for first in range(0, rows, MAX_ROWS):
            source_words[source_index] = source + first * self._inputs * _FLOAT_BYTES
            target_words[target_index] = target + first * self._outputs * _FLOAT_BYTES
            self._row_count[0] = min(MAX_ROWS, rows - first)
            self._run()


class _WithFloat32Scales(WeightFormat):
    @property
    def group_scale_bits(self) -> int:
        return 32


def _to_keep(weight: Weight) -> Weight:
    """With scales that are no view of a file, and that keep all their digits, which an engine's 16 bits may not."""
    own, of_groups = weight.format, weight.group_scales
    with np.errstate(over="ignore"):
        if of_groups is not None and own.group_scale_bits == 16 and (of_groups.astype(np.float16) != of_groups).any():
            own = _WithFloat32Scales(**asdict(own))
    return replace(weight, format=own, scales=None if weight.scales is None else weight.scales.copy())
