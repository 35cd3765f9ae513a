"""An ONNX graph under construction, whose large constants go straight to a file."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trtkit.kernels.onnx.passes import DATA_FILE
from trtkit.storage.tensorfile import raw_bytes

_OPSET = 23
_IR_VERSION = 11  # the first that has this opset
_ALIGNMENT = 64


def scope_of(node_name: str) -> str:
    return node_name.partition("/")[0]


class Graph:
    """Values go by their names. A node's is `scope/Op.number`, by which a builder's log can be traced to a weight."""

    def __init__(self, data: BinaryIO) -> None:
        opsets = [helper.make_opsetid("", _OPSET)]
        self.model: ModelProto = helper.make_model(
            helper.make_graph([], "decoder", [], []),
            ir_version=_IR_VERSION,
            opset_imports=opsets,
            producer_name="trtkit",
        )
        self.scope = ""
        self._graph, self._data = self.model.graph, data
        self._constants: dict[tuple[object, ...], str] = {}

    def input(self, name: str, kind: int, shape: Sequence[int | str]) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, kind: int, shape: Sequence[int | str]) -> None:
        """Renames `value`, which no node may read."""
        next(node for node in reversed(self._graph.node) if node.output[0] == value).output[0] = name
        self._graph.output.append(helper.make_tensor_value_info(name, kind, shape))

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self.scope}/{kind}.{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def constant(self, values: ArrayLike, dtype: DTypeLike) -> str:
        array = np.asarray(values, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = f"constant.{len(self._constants)}"
            self._graph.initializer.append(numpy_helper.from_array(array, self._constants[key]))
        return self._constants[key]

    def stored(self, name: str, kind: int, shape: Sequence[int], runs: Iterable[NDArray[Any]]) -> str:
        """A constant in the data file, from one run of rows after another."""
        name = f"stored.{name}"  # "positions" is both a weight and an input
        self._data.write(bytes(-self._data.tell() % _ALIGNMENT))
        start = self._data.tell()
        for run in runs:
            self._data.write(raw_bytes(np.ascontiguousarray(run)))
        tensor = self._graph.initializer.add(name=name, data_type=kind, dims=shape, data_location=TensorProto.EXTERNAL)
        for key, value in {"location": DATA_FILE, "offset": start, "length": self._data.tell() - start}.items():
            tensor.external_data.add(key=key, value=str(value))
        return name

    def reshape(self, value: str, *shape: int) -> str:
        """0 keeps a size, and -1 takes the rest."""
        return self.op("Reshape", value, self.constant(shape, np.int64))

    def unsqueeze(self, value: str, *axes: int) -> str:
        return self.op("Unsqueeze", value, self.constant(axes, np.int64))

    def slice(self, value: str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self.op("Slice", value, *(self.constant([index], np.int64) for index in (start, stop, axis, step)))

    def half(self, value: str) -> str:
        return self.op("Cast", value, to=TensorProto.FLOAT16)

    def single(self, value: str) -> str:
        return self.op("Cast", value, to=TensorProto.FLOAT)
