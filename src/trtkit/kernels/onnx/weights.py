"""Moves a checkpoint's weights into a graph, and refuses those that FP16 cannot hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from trtkit.errors import TrtkitError
from trtkit.kernels.onnx.formats import BlockedInt4, DequantizeLinear, HalfConstant, nodes_for
from trtkit.kernels.onnx.graph import Graph
from trtkit.kernels.onnx.int4 import LEAST_CODE, with_positive_scales
from trtkit.kernels.onnx.passes import padded_vocabulary
from trtkit.kernels.onnx.support import overflow
from trtkit.model.weights import Weight
from trtkit.storage.checkpoint import DecoderWeights

FP16_MAX = float(np.finfo(np.float16).max)


class GroupOffsets(NamedTuple):
    """What an INT4 matrix's product lacks: the means of the inputs' groups, times this matrix."""

    matrix: str  # [out, groups] in FP16
    groups: int


class GraphWeights:
    def __init__(self, graph: Graph, checkpoint: DecoderWeights, advance: Callable[[float], None]) -> None:
        """`advance` hears of the number of values moved."""
        self._graph, self._checkpoint, self._advance = graph, checkpoint, advance
        self._biases = {info.bias_of.name: name for name, info in checkpoint.inventory.items() if info.bias_of}
        self._placed: dict[str, str] = {}  # for each weight, its value in the graph
        self.group_offsets: dict[str, GroupOffsets] = {}  # of the matrices placed so far that have any

    def vector(self, name: str, kind: int) -> str:
        values = self._checked(name, self._checkpoint.block(name).dequantized())
        self._advance(values.size)
        dtype = np.float16 if kind == TensorProto.FLOAT16 else np.float32
        self._placed[name] = self._graph.stored(name, kind, values.shape, [values.astype(dtype)])
        return self._placed[name]

    def bias_of(self, name: str, kind: int) -> str | None:
        """None where that matrix or norm has no bias."""
        return self.vector(self._biases[name], kind) if name in self._biases else None

    def matrix(self, name: str) -> str:
        """[out, in] in FP16: a constant, or a node that dequantizes one."""
        info, weight_format = self._checkpoint.inventory[name], self._checkpoint.block(name, range(1)).format
        is_float = not weight_format.quantized
        match nodes_for(weight_format):
            case HalfConstant() if info.role == "head" and self._checkpoint.spec.tied_head and is_float:
                self._advance(math.prod(info.shape))
                value = self._placed["embedding"]
            case BlockedInt4() if weight_format.fits(*self._shape(name)):
                value = self._blocked_int4(name, weight_format.group_size)
            case HalfConstant() | BlockedInt4():  # TensorRT takes only whole groups
                halves = (self._checked(name, run.dequantized()).astype(np.float16) for run in self._row_runs(name))
                value = self._graph.stored(name, TensorProto.FLOAT16, self._shape(name), halves)
            case DequantizeLinear() as nodes:
                value = self._dequantize_linear(name, nodes)
            case _:
                raise TrtkitError(f"The graph has no nodes for {weight_format} weights. Try --backend native.")
        self._placed[name] = value
        return value

    def check_all_placed(self) -> None:
        """A weight that no node reads would otherwise just be left out of the model."""
        if unplaced := self._checkpoint.inventory.keys() - self._placed.keys():
            raise TrtkitError(f"No node of the graph reads the weight {min(unplaced)}. Try --backend native.")

    def _dequantize_linear(self, name: str, nodes: DequantizeLinear) -> str:
        graph, shape = self._graph, self._shape(name)
        scales: list[NDArray[np.float16]] = []
        codes = graph.stored(name, getattr(TensorProto, nodes.code_type), shape, self._codes(name, nodes, scales))
        stored_scales = graph.stored(f"{name}.scales", TensorProto.FLOAT16, shape[:1], scales)
        return graph.op("DequantizeLinear", codes, stored_scales, axis=0)

    def _blocked_int4(self, name: str, group_size: int) -> str:
        graph, (height, width) = self._graph, self._shape(name)
        scales: list[NDArray[np.float16]] = []
        offsets: list[NDArray[np.float16]] = []

        def code_runs() -> Iterator[NDArray[np.uint8]]:
            for run in self._row_runs(name):
                assert run.group_scales is not None
                self._checked(name, run.group_scales * LEAST_CODE)
                positive = with_positive_scales(run)
                scales.append(positive.scales)
                # The graph takes the mean of a group's inputs, since their sum could overflow.
                offsets.append(self._checked(name, positive.offsets * group_size).astype(np.float16))
                yield positive.codes

        codes, groups = graph.stored(name, TensorProto.INT4, (height, width), code_runs()), width // group_size
        if any(run.any() for run in offsets):
            stored = graph.stored(f"{name}.offsets", TensorProto.FLOAT16, (height, groups), offsets)
            self.group_offsets[name] = GroupOffsets(stored, groups)
        if groups == 1:  # TensorRT fuses only with two or more
            groups, scales = 2, [run.repeat(2, axis=1) for run in scales]
        stored_scales = graph.stored(f"{name}.scales", TensorProto.FLOAT16, (height, groups), scales)
        return graph.op("DequantizeLinear", codes, stored_scales, axis=1, block_size=width // groups)

    def _shape(self, name: str) -> tuple[int, int]:
        info = self._checkpoint.inventory[name]
        height, width = info.shape
        return padded_vocabulary(self._checkpoint.spec) if info.kind in ("embedding", "head") else height, width

    def _row_runs(self, name: str) -> Iterator[Weight]:
        """The matrix, some rows at a time, and then any rows that pad it."""
        info = self._checkpoint.inventory[name]
        for rows in info.row_runs():
            run = self._checkpoint.block(name, rows)
            yield run
            self._advance(run.values.size)
        if padding := self._shape(name)[0] - info.shape[0]:
            copies = run.select(np.zeros(padding, np.intp))
            yield replace(copies, values=np.zeros_like(copies.values))

    def _codes(self, name: str, nodes: DequantizeLinear, scales: list[NDArray[np.float16]]) -> Iterator[NDArray[Any]]:
        """Also fills `scales`. TensorRT needs them positive, and builds without a word if they are not."""
        for run in self._row_runs(name):
            assert run.scales is not None
            if not (run.scales >= 0).all():
                raise self._damaged(name)
            self._checked(name, np.maximum(nodes.row_amax(run.values), 1) * run.scales)
            # A row whose scale rounds to zero in FP16 gets codes of zero and a scale of one.
            rounded = run.scales.astype(np.float16)
            vanished = rounded == 0
            scales.append(np.where(vanished, np.float16(1), rounded))
            yield run.values.view(np.uint8) * ~vanished[:, None] if vanished.any() else run.values

    def _checked(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        amax = float(np.abs(values).max())
        if not np.isfinite(amax):
            raise self._damaged(name)
        if amax > FP16_MAX:
            raise overflow(f"the weight {name} reaches {amax:,.0f}")
        return values

    def _damaged(self, name: str) -> TrtkitError:
        return TrtkitError(f"{self._checkpoint.folder} holds unusable values in {name}. Make the checkpoint again.")
