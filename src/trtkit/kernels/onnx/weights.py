"""Moves a checkpoint's weights into a graph, and refuses those that FP16 cannot hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from trtkit.errors import TrtkitError
from trtkit.kernels.onnx.graph import Graph
from trtkit.kernels.onnx.passes import padded_vocabulary
from trtkit.kernels.onnx.support import overflow
from trtkit.model.formats import FLOAT8, to_float32
from trtkit.model.weights import Weight
from trtkit.storage.checkpoint import Checkpoint

FP16_MAX = float(np.finfo(np.float16).max)
_BLOCK_VALUES = 2**21  # moved at a time


class GraphWeights:
    def __init__(self, graph: Graph, checkpoint: Checkpoint, advance: Callable[[float], None]) -> None:
        """`advance` hears of the number of values moved."""
        self._graph, self._checkpoint, self._advance = graph, checkpoint, advance
        self._matrices: dict[str, str] = {}

    def vector(self, name: str, kind: int) -> str | None:
        """None where the model has no such weight."""
        if name not in self._checkpoint.inventory:
            return None
        values = self._checked(name, to_float32(self._checkpoint.block(name).values))
        self._advance(values.size)
        dtype = np.float16 if kind == TensorProto.FLOAT16 else np.float32
        return self._graph.stored(name, kind, values.shape, [values.astype(dtype)])

    def matrix(self, name: str) -> str:
        """[out, in] in FP16: a constant, or a node that dequantizes one."""
        first = self._checkpoint.block(name, range(1))
        if name == "head" and self._checkpoint.spec.tied_head and first.scales is None:
            self._advance(math.prod(self._checkpoint.inventory[name].shape))
            return self._matrices["embedding"]
        graph, shape = self._graph, self._shape(name)
        if first.scales is None:
            blocks = (self._checked(name, to_float32(block.values)).astype(np.float16) for block in self._blocks(name))
            self._matrices[name] = graph.stored(name, TensorProto.FLOAT16, shape, blocks)
            return self._matrices[name]
        scales: list[NDArray[np.float16]] = []
        kind = TensorProto.FLOAT8E4M3FN if first.values.dtype == FLOAT8 else TensorProto.INT8
        codes = graph.stored(name, kind, shape, self._codes(name, scales))
        return graph.op(
            "DequantizeLinear", codes, graph.stored(f"{name}.scales", TensorProto.FLOAT16, shape[:1], scales), axis=0
        )

    def _shape(self, name: str) -> tuple[int, int]:
        height, width = self._checkpoint.inventory[name].shape
        return padded_vocabulary(self._checkpoint.spec) if name in ("embedding", "head") else height, width

    def _blocks(self, name: str) -> Iterator[Weight]:
        height, width = self._checkpoint.inventory[name].shape
        step = max(1, _BLOCK_VALUES // width)
        for start in range(0, height, step):
            block = self._checkpoint.block(name, range(start, start + step))
            yield block
            self._advance(block.values.size)
        if padding := self._shape(name)[0] - height:
            scales = None if block.scales is None else np.ones(padding, np.float32)
            yield replace(block, values=np.zeros((padding, width), block.values.dtype), scales=scales)

    def _codes(self, name: str, scales: list[NDArray[np.float16]]) -> Iterator[NDArray[Any]]:
        """Also fills `scales`. TensorRT needs them positive, and builds without a word if they are not."""
        for block in self._blocks(name):
            assert block.scales is not None
            if not (block.scales >= 0).all():
                raise self._damaged(name)
            if block.values.dtype == FLOAT8:
                peaks = to_float32((block.values.view(np.uint8) & 127).max(axis=1).view(FLOAT8))
            else:
                peaks = np.maximum(to_float32(block.values.max(axis=1)), -to_float32(block.values.min(axis=1)))
            self._checked(name, np.maximum(peaks, 1) * block.scales)
            rounded = block.scales.astype(np.float16)
            vanished = rounded == 0
            scales.append(np.where(vanished, np.float16(1), rounded))
            yield block.values.view(np.uint8) * ~vanished[:, None] if vanished.any() else block.values

    def _checked(self, name: str, values: NDArray[np.float32]) -> NDArray[np.float32]:
        amax = float(np.abs(values).max())
        if not np.isfinite(amax):
            raise self._damaged(name)
        if amax > FP16_MAX:
            raise overflow(f"the weight {name} reaches {amax:,.0f}")
        return values

    def _damaged(self, name: str) -> TrtkitError:
        return TrtkitError(f"{self._checkpoint.folder} holds unusable values in {name}. Make the checkpoint again.")
