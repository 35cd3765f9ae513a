"""A Hugging Face folder without a family. Opening one checks all that its config and headers can show."""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.convert.hf_layout.stored_codes import Codes, fold_own
from trtkit.convert.importers import read_quantization
from trtkit.convert.lora import Adapter
from trtkit.convert.module_tree.adapters import adapter_changes
from trtkit.convert.module_tree.analysis import analyze, summarize
from trtkit.convert.module_tree.conversions import Conversion
from trtkit.convert.module_tree.file_map import FileMap, is_debris
from trtkit.convert.module_tree.quantized_sources import fold_foreign, kept_codes
from trtkit.convert.module_tree.skeleton import IS_TRANSFORMERS_4, build_skeleton
from trtkit.convert.module_tree.stored import StoredWeight
from trtkit.convert.module_tree.weight_infos import TreeWeightInfo, has_rows, weight_infos
from trtkit.convert.source_tensors import SourceTensor, open_tensors
from trtkit.convert.tensor_names import unwrapped
from trtkit.convert.values import cast, to_torch
from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT_FORMATS, FP32, WeightFormat, float_format, is_weight_float
from trtkit.model.tree_spec import TreeSpec
from trtkit.model.weights import Weight
from trtkit.storage.files import read_json
from trtkit.storage.manifest import Manifest
from trtkit.storage.source import CONFIG, weight_files
from trtkit.storage.tensorfile import OPAQUE, TensorFile

# Gives a tensor by its name in the files, in the shape and orientation that it has there.
TensorReader = Callable[[str], torch.Tensor]
BlockReader = Callable[[str, range, int], Weight]  # as `Model.block`
# What training wraps around a whole model: DDP, PEFT, TRL.
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
_BATCHED_EXPERTS = ("GptOssExperts", "Llama4TextExperts")


class TreeWeights:
    """A config, and tensors under released names from anywhere, as the parameters of transformers' model."""

    def __init__(
        self,
        config: Mapping[str, Any],
        shapes: Mapping[str, tuple[int, ...]],
        read: TensorReader,
        name: str,
        upright: Container[str] = (),
        network: Any = None,
    ) -> None:
        """`upright` is as for `FileMap`. `network` is the config's skeleton, if that has been built already."""
        self.config, self.read, self.name = config, read, name
        self._network = build_skeleton(config, name) if network is None else network
        self.outline = analyze(self._network, name)
        files = FileMap(self._network, self.outline, shapes, name, upright)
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
    """Read from a folder. `manifest` is that of a folder which trtkit wrote."""

    def __init__(
        self,
        folder: Path,
        name: str | None = None,
        *,
        manifest: Manifest | None = None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        name, config = name or str(folder), read_json(folder / CONFIG)
        network = build_skeleton(config, name)
        quantization = None if manifest else read_quantization(config, folder, name)
        self.files = weight_files(folder)
        if not self.files:
            raise TrtkitError(f"{name} has no weights: neither model.safetensors, pytorch_model.bin nor an index.")
        stored = {_OUTER_WRAPPERS.sub("", unwrapped(x.name)): x for x in open_tensors(self.files).values()}
        self.tensors: dict[str, SourceTensor | Codes] = fold_own(stored, manifest) if manifest else dict(stored)
        if quantization:
            self.tensors = fold_foreign(stored, quantization, network)
        quantized = {key for key, x in self.tensors.items() if not isinstance(x, SourceTensor)}
        shapes = {key: x.info.shape if isinstance(x, SourceTensor) else x.shape for key, x in self.tensors.items()}
        super().__init__(config, shapes, partial(self._read, self.block), name, quantized, network)
        self._refuse_codes()
        self.dtype = manifest.dtype if manifest else self._usual_dtype()
        self.infos = self._infos()
        self._updates, replacements = adapter_changes(self, adapters) if adapters else ({}, {})
        self.tensors |= replacements
        # Any other quantized tensor is read as floats.
        self._codes = {key: x for key, x in self.tensors.items() if not isinstance(x, SourceTensor)}
        if quantization:
            self._codes = {} if adapters else kept_codes(self.tensors, self.infos, name)

    def spec(self, no_family: str) -> TreeSpec:
        return summarize(self._network, self.outline, self.config, no_family)

    @cached_property
    def formats(self) -> dict[str, WeightFormat]:
        """What `block` gives for each of `infos`."""
        floats = {
            name: float_format(x.dtype) for name in self.infos if isinstance(x := self.tensors[name], SourceTensor)
        }
        return {
            name: self._codes[name].format if name in self._codes else floats.get(name, FP32) for name in self.infos
        }

    @cached_property
    def carried_over(self) -> dict[str, SourceTensor | Codes]:
        """All that is worth keeping beside `infos`: towers, draft heads, convolutions, tables of integers."""
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if name not in self.infos and not (self.weights[name].role == "leftover" and is_debris(name))
        }

    def same_as(self, name: str) -> tuple[str, ...]:
        """The parameters that a tensor is just as it stands, which are several where they are tied."""
        return tuple(x for x in self.weights[name].parameters if self._origins[x][0].rule is None)

    def block(self, name: str, rows: range, matrix: int = 0) -> Weight:
        """As `Model.block`."""
        if name in self._codes:
            return self._codes[name].weight(rows, matrix)
        weight = Weight.floats(self.rows(name, rows, matrix))
        for update in self._updates.get(name, ()):
            weight = Weight.floats(update.apply(weight.dequantized(), rows))
        return weight

    def rows(self, name: str, rows: range, matrix: int = 0) -> NDArray[Any]:
        """Output rows of a stored matrix, or of one in a stack, as floats [rows, in] whichever way it is stored."""
        weight, tensor = self.weights[name], self.tensors[name]
        if not isinstance(tensor, SourceTensor):
            return tensor.weight(rows, matrix).dequantized()
        if len(weight.shape) == 1:
            return tensor.read(rows)
        _, outputs, inputs = weight.stack_shape
        if not weight.transposed:
            return tensor.read(range(matrix * outputs + rows.start, matrix * outputs + rows.stop))
        if isinstance(tensor.file, TensorFile):
            return cast(tensor.file.read_columns(tensor.name, rows, matrix), tensor.dtype)
        whole = tensor.read(range(matrix * inputs, (matrix + 1) * inputs))
        return np.ascontiguousarray(whole[:, rows.start : rows.stop].T)

    def reading(self, block: BlockReader) -> TreeWeights:
        """The same model, with the values that `block` gives for each of `infos`."""
        other = copy.copy(self)
        other.read = partial(self._read, block)
        return other

    def _read(self, block: BlockReader, name: str) -> torch.Tensor:
        tensor, stored = self.tensors[name], self.weights[name]
        if name in self.infos:
            return _assembled(self.infos[name], block)
        if not isinstance(tensor, SourceTensor):
            return _assembled(weight_infos([stored])[name], self.block)
        if tensor.dtype == OPAQUE:
            raise TrtkitError(f"{name} in {self.name} has a type of element that trtkit cannot read.")
        return to_torch(tensor.read()).reshape(tensor.info.shape)

    def _usual_dtype(self) -> str:
        """The float type that most of the text decoder's weights have."""
        sizes: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            if isinstance(tensor, SourceTensor) and not self.weights[name].is_carried_over:
                sizes[tensor.dtype.name] += tensor.info.nbytes
        return max(FLOAT_FORMATS, key=sizes.__getitem__)

    def _infos(self) -> dict[str, TreeWeightInfo]:
        listed, in_float32, batched = [], set(), set()
        for name, weight in self.weights.items():
            tensor, axes = self.tensors[name], len(weight.shape)
            if weight.is_carried_over or not has_rows(weight):
                continue
            if isinstance(tensor, SourceTensor):
                if not is_weight_float(tensor.dtype):
                    continue
                # Models keep in float32 what 16 bits would spoil. Where all is float32, that may be any small tensor.
                is_small = weight.role in ("router", "vector", "other")
                if tensor.dtype == np.float32 and (self.dtype != "float32" or is_small):
                    in_float32.add(name)
            holder = self._network.get_submodule(weight.parameters[0].rpartition(".")[0])
            if axes == 3 and type(holder).__name__ in _BATCHED_EXPERTS:
                batched.add(name)
            listed.append(weight)
        return weight_infos(listed, in_float32, batched)

    def _refuse_codes(self) -> None:
        """Quantized values would otherwise be taken for weights."""
        expected = self._network.state_dict()
        for name, weight in self.weights.items():
            tensor = self.tensors[name]
            is_bare_codes = isinstance(tensor, SourceTensor) and not is_weight_float(tensor.dtype)
            if is_bare_codes and any(expected[parameter].is_floating_point() for parameter in weight.parameters):
                raise TrtkitError(
                    f"{name} in {self.name} does not hold floats of 16 bits or more, and the config does not say how "
                    "it is quantized. Give the unquantized model that it was made from."
                )


def _assembled(weight: TreeWeightInfo, block: BlockReader) -> torch.Tensor:
    """A fresh copy, in the shape that the floats have in the files."""
    count, height, width = weight.stack_shape
    whole = None
    for matrix in range(count):
        for rows in weight.row_runs():
            read = block(weight.name, rows, matrix)
            values = to_torch(np.ascontiguousarray(read.dequantized() if read.format.quantized else read.values))
            if whole is None:
                whole = torch.empty(weight.stored.shape, dtype=values.dtype)
            upright = whole.view(count, width, height).mT if weight.stored.transposed else whole.view(count, height, -1)
            upright[matrix, rows.start : rows.stop] = values.view(len(rows), width)
    assert whole is not None
    return whole


def _loaded_dtype(network: Any, name: str) -> torch.dtype:
    """The type that it was built in, unless the model's class asks for float32."""
    holder, _, leaf = name.rpartition(".")
    built: torch.dtype = getattr(network.get_submodule(holder), leaf).dtype
    kept = list(getattr(network, "_keep_in_fp32_modules_strict", None) or ())
    if network.config.dtype == torch.float16:
        kept += network._keep_in_fp32_modules or ()
    patterns = (rf"(^|\.){x}($|\.)" if IS_TRANSFORMERS_4 else x.replace("*", ".*") for x in kept)
    return torch.float32 if built.is_floating_point and any(re.search(x, name) for x in patterns) else built
