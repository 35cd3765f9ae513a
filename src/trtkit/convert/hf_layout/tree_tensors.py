"""The tensors of a model that was opened through its module tree, each under the name that it came with."""

from __future__ import annotations

import math
from collections.abc import Callable

from trtkit.convert.hf_layout.files import HfFiles, PlannedWeight
from trtkit.convert.model import Model
from trtkit.convert.source_tensors import SourceTensor
from trtkit.convert.stream import Quantizer, Stream
from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT_FORMATS, WeightFormat
from trtkit.model.row_runs import row_runs
from trtkit.model.weights import Weight, WeightInfo
from trtkit.progress import counted
from trtkit.storage.tensorfile import OPAQUE, TensorInfo


class TreeTensors:
    """The text decoder's weights take the planned formats. Everything else is carried over bit for bit."""

    def __init__(self, model: Model, dtype: str, format_of: Callable[[WeightInfo], WeightFormat]) -> None:
        assert model.tree
        self._model, self._tree = model, model.tree
        self.formats = {name: format_of(weight) for name, weight in self._tree.infos.items()}
        self.planned = [
            PlannedWeight(name, x.shape, self.formats[name], x.stored.transposed, x.shares_scale, x.row_parallel)
            for name, x in self._tree.infos.items()
        ]
        self.copies: dict[str, TensorInfo] = {}
        in_use = set(self.formats.values())
        for name, tensor in self._tree.carried_over.items():
            if not isinstance(tensor, SourceTensor):
                # The quantized towers of another tool's checkpoint keep their codes as long as the decoder does.
                held = tensor.format if tensor.format in in_use else FLOAT_FORMATS[dtype]
                self.planned.append(PlannedWeight(name, tensor.shape, held))
            elif tensor.info.dtype == OPAQUE:
                raise TrtkitError(f"{name} in {self._tree.name} has a type of element that trtkit cannot copy.")
            else:
                self.copies[name] = tensor.info

    def write(self, files: HfFiles, quantizer: Quantizer | None, action: str) -> None:
        self._files = files
        Stream(self._model, self, quantizer).run(action)
        carried = list(self._tree.carried_over.items())
        has_towers = any(self._tree.weights[name].is_carried_over for name, _ in carried)
        for name, tensor in counted(carried, "Copying towers and draft heads", len(carried)) if has_towers else carried:
            if isinstance(tensor, SourceTensor):
                for rows in row_runs(tensor.info.rows, math.prod(tensor.info.row_shape) or 1):
                    files.writers[name].write(name, tensor.file.read(tensor.name, rows), rows.start)
                continue
            for matrix in range(math.prod(tensor.shape[:-2])):
                for rows in row_runs(*tensor.shape[-2:], multiple=8):
                    files.store(name, matrix, rows, tensor.weight(rows, matrix))

    def store(self, name: str, matrix: int, rows: range, weight: Weight) -> None:
        self._files.store(name, matrix, rows, weight)
