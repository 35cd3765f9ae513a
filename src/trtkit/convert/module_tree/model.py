"""A Hugging Face folder without a family. Opening one checks all that its config and headers can show."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open

from trtkit.convert.module_tree.analysis import analyze
from trtkit.convert.module_tree.conversions import Conversion
from trtkit.convert.module_tree.file_map import FileMap
from trtkit.convert.module_tree.skeleton import IS_TRANSFORMERS_4, build_skeleton
from trtkit.convert.module_tree.stored import StoredWeight
from trtkit.convert.source_tensors import SourceTensor, attach_scales, fp8_block, open_tensors
from trtkit.convert.values import to_torch
from trtkit.errors import TrtkitError
from trtkit.model.families.config import Config
from trtkit.model.formats import FLOAT8
from trtkit.storage.files import read_json
from trtkit.storage.source import CONFIG, weight_files
from trtkit.storage.tensorfile import OPAQUE, TensorFile

# Gives a tensor by its name in the files, in the shape and orientation that it has there.
TensorReader = Callable[[str], torch.Tensor]
_FLOAT_TYPES = ("float32", "bfloat16", "float16", "float64")


class TreeWeights:
    """A config, and tensors under released names from anywhere, as the parameters of transformers' model."""

    def __init__(
        self, config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], read: TensorReader, name: str
    ) -> None:
        self.config, self.read, self.name = config, read, name
        self._network = build_skeleton(config, name)
        self.outline = analyze(self._network, name)
        files = FileMap(self._network, self.outline, shapes, name)
        self.weights: Mapping[str, StoredWeight] = files.weights
        self._origins = files.origins

    def has(self, parameter: str) -> bool:
        return parameter in self._origins

    def materialize(self, network: Any, parameters: Iterable[str]) -> dict[str, torch.Tensor]:
        """Parameters and stored buffers, as `from_pretrained` would set them in this skeleton of the model."""
        converted: dict[str, dict[str, torch.Tensor]] = {}
        tensors = {}
        for name in parameters:
            if name not in self._origins:
                raise TrtkitError(f"Text goes through {name}, and {self.name} has no such tensor.")
            conversion, result = self._origins[name]
            if conversion.target not in converted:
                converted[conversion.target] = self._converted(conversion, _loaded_dtype(network, name))
            tensors[name] = converted[conversion.target][result]
        return tensors

    def _converted(self, conversion: Conversion, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        made = conversion.apply(self._network, lambda name: self.read(name).to(dtype))
        return {name: tensor.to(dtype) for name, tensor in made.items()}


class TreeModel(TreeWeights):
    """Read from a folder of floating-point or block-scaled FP8 weights."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        name, config = name or str(folder), read_json(folder / CONFIG)
        block = fp8_block(Config(config, name))
        self.files = weight_files(folder)
        if not self.files:
            raise TrtkitError(f"{name} has no weights: neither model.safetensors, pytorch_model.bin nor an index.")
        self.tensors: dict[str, SourceTensor] = {tensor.name: tensor for tensor in open_tensors(self.files).values()}
        if block:
            attach_scales(self.tensors, block)
        super().__init__(config, {key: x.info.shape for key, x in self.tensors.items()}, self._read, name)
        self._refuse_codes()

    @property
    def dtype(self) -> str:
        """The float type that most of the text decoder's weights have."""
        sizes: Counter[str] = Counter()
        for name, weight in self.weights.items():
            if not weight.is_carried_over:
                tensor = self.tensors[name]
                sizes["bfloat16" if tensor.dtype == FLOAT8 else tensor.dtype.name] += tensor.info.nbytes
        return max(_FLOAT_TYPES, key=sizes.__getitem__)

    def rows(self, name: str, rows: range, matrix: int = 0) -> NDArray[Any]:
        """Output rows of a stored matrix, or of one in a stack, as [rows, in] whichever way it is stored."""
        weight, tensor = self.weights[name], self.tensors[name]
        _, outputs, inputs = weight.stack_shape
        if not weight.transposed:
            return tensor.read(range(matrix * outputs + rows.start, matrix * outputs + rows.stop))
        if len(weight.shape) == 2 and not tensor.scales:
            return tensor.read(rows, conv1d=True)
        whole = tensor.read(range(matrix * inputs, (matrix + 1) * inputs))
        return np.ascontiguousarray(whole[:, rows.start : rows.stop].T)

    def _read(self, name: str) -> torch.Tensor:
        tensor = self.tensors[name]
        if tensor.dtype != OPAQUE:
            return to_torch(tensor.read()).reshape(tensor.info.shape)
        if not isinstance(tensor.file, TensorFile):
            raise TrtkitError(f"{name} in {self.name} holds integers. Load the model, and save it as safetensors.")
        with safe_open(tensor.file.path, "pt") as file:
            table: torch.Tensor = file.get_tensor(name)
        return table

    def _refuse_codes(self) -> None:
        """Quantized values would otherwise be taken for weights."""
        expected = self._network.state_dict()
        for name, weight in self.weights.items():
            tensor = self.tensors[name]
            is_float = tensor.scales is not None or tensor.dtype.name in _FLOAT_TYPES
            if not is_float and any(expected[parameter].is_floating_point() for parameter in weight.parameters):
                raise TrtkitError(
                    f"{name} in {self.name} does not hold floats of 16 bits or more, and the config does not say how "
                    "it is quantized. Give the unquantized model that it was made from."
                )


def _loaded_dtype(network: Any, name: str) -> torch.dtype:
    """The type that it was built in, unless the model's class asks for float32."""
    holder, _, leaf = name.rpartition(".")
    built: torch.dtype = getattr(network.get_submodule(holder), leaf).dtype
    kept = list(getattr(network, "_keep_in_fp32_modules_strict", None) or ())
    if network.config.dtype == torch.float16:
        kept += network._keep_in_fp32_modules or ()
    patterns = (rf"(^|\.){x}($|\.)" if IS_TRANSFORMERS_4 else x.replace("*", ".*") for x in kept)
    return torch.float32 if built.is_floating_point and any(re.search(x, name) for x in patterns) else built
