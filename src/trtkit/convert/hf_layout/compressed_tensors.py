"""The compressed-tensors layout, which vLLM, SGLang and transformers load."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from threading import Lock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.hf_layout.encoding import EncodedMatrix, QuantConfigs
from trtkit.convert.tensor_names import plain_name
from trtkit.errors import TrtkitError, Unsupported
from trtkit.model.formats import FLOAT8, MXFP4, NVFP4, SCALE_DTYPE, WeightFormat, pack_nibbles
from trtkit.model.weights import Weight
from trtkit.storage.tensorfile import TensorInfo, TensorWriter

_UINT8, _INT8, _INT32, _INT64 = (np.dtype(name) for name in ("uint8", "int8", "int32", "int64"))
_GROUP_SCALE_DTYPES = {"float": SCALE_DTYPE, "e4m3": FLOAT8, "e8m0": _UINT8}
_ONE_SCALE = TensorInfo((1,), SCALE_DTYPE)
_E8M0_BIAS = 127
_ROUTED_EXPERT = re.compile(r"(.*\.experts\.)[0-9]+\.")


class CompressedTensorsEncoding:
    keeps_batched_stacks = False

    def unsupported(self, weight_format: WeightFormat) -> Unsupported | None:
        own, usual = weight_format, NVFP4 if weight_format.group_scale_type == "e4m3" else MXFP4
        if own.has_input_factors:
            return Unsupported(f"compressed-tensors has no factors on a matrix's inputs, which {own} needs")
        if own.has_group_index:
            return Unsupported(f"compressed-tensors has dropped groups in activation order, which {own} needs")
        if own.element == "fp4" and own.group_size != usual.group_size:
            return Unsupported(f"compressed-tensors has no {usual} in groups of {own.group_size}")
        return None

    def matrix(
        self, name: str, weight_format: WeightFormat, shape: tuple[int, ...], dtype: str, *, row_parallel: bool
    ) -> EncodedMatrix:
        own, obstacle = weight_format, self.unsupported(weight_format)
        if own.group_rows == 1 and shape[-1] % (own.group_size or 1):
            obstacle = Unsupported(
                f"compressed-tensors needs whole groups of {own.group_size}, and it has {shape[-1]} inputs"
            )
        if obstacle:
            raise TrtkitError(f"Cannot export {name}: {obstacle}.")
        return _Matrix(name.removesuffix(".weight"), own, shape)

    def configs(self, formats: Mapping[str, WeightFormat], float_modules: Sequence[str]) -> QuantConfigs:
        modules: dict[WeightFormat, list[str]] = {}
        for module, own in formats.items():
            modules.setdefault(own, []).append(module)
        # A mix names every module, as vLLM would match a fused one by its class before it looked for its matrices.
        targets = {own: _targets(names) if len(modules) > 1 else ["Linear"] for own, names in modules.items()}
        groups = [_config_group(own) | {"targets": names} for own, names in targets.items()]
        kinds = set(map(_storage, modules))
        config = {
            "quant_method": "compressed-tensors",
            "format": kinds.pop() if len(kinds) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            # A tied head has no tensor, and is a module all the same.
            "ignore": sorted({"lm_head", *float_modules} - formats.keys()),
            "kv_cache_scheme": None,
        }
        return QuantConfigs(config, {})


class _Matrix:
    """Scales stay float32, so that nothing is lost. Loaders narrow them to what their kernels take."""

    def __init__(self, module: str, own: WeightFormat, shape: tuple[int, ...]) -> None:
        self._module, self._format, self._shape = module, own, shape
        self._lock = Lock()
        self._tensor_scale: float | None = None
        self._zero_points: dict[int, NDArray[Any]] = {}  # by first row

    @property
    def tensors(self) -> dict[str, TensorInfo]:
        own, (rows, columns) = self._format, self._shape
        of_groups = (-(-rows // own.group_rows), own.groups(columns))
        parts = {"weight": TensorInfo(self._shape, FLOAT8)}
        if own.element == "fp4":
            parts = {"weight_packed": TensorInfo((rows, columns // 2), _UINT8)}
        elif own.is_integer:
            words = TensorInfo((rows, _words(columns, own.bits)), _INT32)
            parts = {"weight_packed": words, "weight_shape": TensorInfo((2,), _INT64)}
        if own.group_size:
            parts["weight_scale"] = TensorInfo(of_groups, _GROUP_SCALE_DTYPES[own.group_scale_type])
        else:
            parts["weight_scale"] = TensorInfo((rows, 1), SCALE_DTYPE) if own.granularity == "channel" else _ONE_SCALE
        if own.group_scale_type == "e4m3":
            parts["weight_global_scale"] = _ONE_SCALE
        if own.has_zero_points:
            parts["weight_zero_point"] = TensorInfo((_words(rows, own.bits), of_groups[1]), _INT32)
        if own.quantizes_activations:
            parts["input_scale" if own.activations == "fp8" else "input_global_scale"] = _ONE_SCALE
        return {f"{self._module}.{part}": info for part, info in parts.items()}

    def write(self, writer: TensorWriter, first_row: int, weight: Weight) -> None:
        for part, values, row in self._encoded(first_row, weight):
            writer.write(f"{self._module}.{part}", values, row)

    def _encoded(self, first_row: int, weight: Weight) -> Iterator[tuple[str, NDArray[Any], int]]:
        """Each tensor's name, values, and the row at which they start. NVFP4's global scales divide."""
        own = self._format
        if own.is_integer:
            yield "weight_packed", _pack_words(weight.values, own.bits), first_row
            yield "weight_shape", np.array(self._shape, _INT64), 0
        elif own.element == "fp4":
            yield "weight_packed", pack_nibbles(weight.values, 1), first_row
        else:
            yield "weight", weight.values, first_row
        if weight.group_scales is not None:
            leading = weight.group_scales[-first_row % own.group_rows :: own.group_rows]  # the rows that begin a block
            stored = np.rint(np.log2(leading)) + _E8M0_BIAS if own.group_scale_type == "e8m0" else leading
            first_block = -(-first_row // own.group_rows)
            yield "weight_scale", stored.astype(_GROUP_SCALE_DTYPES[own.group_scale_type]), first_block
        if weight.scales is not None:
            if own.group_size:
                yield "weight_global_scale", np.reciprocal(self._only(weight.scales)), 0
            elif own.granularity == "channel":
                yield "weight_scale", np.broadcast_to(weight.scales, len(weight.values)), first_row
            else:
                yield "weight_scale", self._only(weight.scales), 0
        if weight.zero_points is not None and (zeros := self._gathered(first_row, weight.zero_points)) is not None:
            yield "weight_zero_point", _pack_words(zeros.T, own.bits).T, 0
        if weight.input_scale is not None:
            scale = np.array([weight.input_scale], SCALE_DTYPE)
            yield ("input_scale", scale, 0) if own.activations == "fp8" else ("input_global_scale", 1 / scale, 0)

    def _only(self, scales: NDArray[np.float32]) -> NDArray[np.float32]:
        with self._lock:
            if self._tensor_scale is None:
                self._tensor_scale = float(scales[0])
        if (scales != self._tensor_scale).any():
            raise TrtkitError(f"compressed-tensors has one scale for all of {self._module}, and its rows have several.")
        return scales[:1]

    def _gathered(self, first_row: int, zero_points: NDArray[Any]) -> NDArray[Any] | None:
        """All of them, once the last run has come: a word holds those of several rows, which runs may split."""
        with self._lock:
            self._zero_points[first_row] = zero_points.astype(_INT8)
            if sum(map(len, self._zero_points.values())) < self._shape[0]:
                return None
            runs, self._zero_points = self._zero_points, {}
        return np.concatenate([runs[row] for row in sorted(runs)])


def _words(codes: int, bits: int) -> int:
    return -(-codes * bits // 32)


def _pack_words(codes: NDArray[Any], bits: int) -> NDArray[np.int32]:
    """Each row's codes in 32-bit words, lowest first, with half their range added."""
    unsigned = np.ascontiguousarray(codes).view(_UINT8) ^ (1 << bits - 1)
    padded = np.pad(unsigned, ((0, 0), (0, -codes.shape[1] % (32 // bits))))
    return (pack_nibbles(padded, 1) if bits == 4 else padded).view(_INT32)


def _targets(modules: Sequence[str]) -> list[str]:
    """transformers knows the group of the routed experts by an expression that names them."""
    found = ((module, _ROUTED_EXPERT.match(plain_name(module))) for module in modules)
    return list(dict.fromkeys(rf"re:(.*\.)?{re.escape(expert[1])}" if expert else module for module, expert in found))


def _config_group(own: WeightFormat) -> dict[str, Any]:
    weights = _arguments(own.bits, "int" if own.is_integer else "float", own.granularity)
    weights["symmetric"] = not own.has_zero_points
    if own.group_rows > 1:
        weights |= {"strategy": "block", "block_structure": [own.group_rows, own.group_size]}
    elif own.group_size:
        strategy = "tensor_group" if own.group_scale_type == "e4m3" else "group"
        weights |= {"strategy": strategy, "group_size": own.group_size}
    if own.group_scale_type != "float":
        weights["scale_dtype"] = f"torch.{_GROUP_SCALE_DTYPES[own.group_scale_type]}"
    nvfp4_inputs = {"dynamic": "local", "group_size": NVFP4.group_size, "scale_dtype": f"torch.{FLOAT8}"}
    inputs = {"fp8": _arguments(8, "float", "tensor"), "nvfp4": _arguments(4, "float", "tensor_group") | nvfp4_inputs}
    return {"format": _storage(own), "weights": weights, "input_activations": inputs.get(own.activations)}


def _arguments(bits: int, kind: str, strategy: str) -> dict[str, Any]:
    return {"num_bits": bits, "type": kind, "strategy": strategy, "symmetric": True, "dynamic": False}


def _storage(own: WeightFormat) -> str:
    """Its name for the way in which such codes are stored."""
    if own.is_integer:
        return "pack-quantized"
    if own.element == "fp4":
        return "nvfp4-pack-quantized" if own.group_scale_type == "e4m3" else "mxfp4-pack-quantized"
    return "mxfp8-quantized" if own.group_scale_type == "e8m0" else "float-quantized"
