"""The tensors of a Hugging Face model or adapter, across all its files."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.pickles import PickleFiles
from trtkit.convert.tensor_names import plain_name, unknown_holders
from trtkit.convert.values import cast
from trtkit.errors import TrtkitError
from trtkit.model.families.config import Config
from trtkit.model.formats import FLOAT8, is_weight_float
from trtkit.model.row_runs import row_runs
from trtkit.storage.tensorfile import TensorFile, TensorInfo

_FLOAT32 = np.dtype(np.float32)


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Tensor = TypeVar("_Tensor", bound=_Named)


@dataclass(frozen=True)
class SourceTensor:
    name: str  # as the file spells it
    file: TensorFile | PickleFiles
    # TRANSITIONAL: begin
    scales: SourceTensor | None = None
    block: tuple[int, int] = (1, 1)
    # TRANSITIONAL: end

    @property
    def info(self) -> TensorInfo:
        return self.file.tensors[self.name]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """No kernel has float64, so that is read as float32."""
        return _FLOAT32 if self.info.dtype == np.float64 else self.info.dtype

    def read(self, rows: range | None = None, conv1d: bool = False) -> NDArray[Any]:
        """Rows as floats; with `conv1d`, rows of the transpose."""
        rows = range(self.info.rows) if rows is None else rows
        values = self.file.read_columns(self.name, rows) if conv1d else self.file.read(self.name, rows)
        if self.scales is None:
            return cast(values, _FLOAT32) if values.dtype == np.float64 else values
        matrix, row = np.divmod(np.arange(rows.start, rows.stop), self.info.shape[-2])
        scale_rows = matrix * self.scales.info.shape[-2] + row // self.block[0]
        scales = cast(self.scales.read(), _FLOAT32)[scale_rows].repeat(self.block[1], axis=1)
        scaled: NDArray[Any] = cast(values, _FLOAT32) * scales[:, : values.shape[1]]
        return scaled


def equal(first: SourceTensor, second: SourceTensor) -> bool:
    if first is second:
        return True
    runs = row_runs(first.info.rows, math.prod(first.info.row_shape) or 1, in_cache=True)
    return first.info == second.info and all(first.read(x).tobytes() == second.read(x).tobytes() for x in runs)


def open_tensors(paths: Iterable[Path]) -> dict[str, SourceTensor]:
    """By name, less the wrappers' prefixes."""
    paths = list(paths)
    files: list[TensorFile | PickleFiles] = [TensorFile(path) for path in paths if path.suffix == ".safetensors"]
    if pickles := [path for path in paths if path.suffix != ".safetensors"]:
        files.append(PickleFiles(pickles))
    tensors = _by_plain_name(
        ((name, SourceTensor(name, file)) for file in files for name in file.tensors), paths[0].parent
    )
    if empty := next((x.name for key, x in tensors.items() if 0 in x.info.shape and key.endswith(".weight")), None):
        raise TrtkitError(
            f"{empty} in {paths[0].parent} is empty, as when DeepSpeed ZeRO-3 saves weights that it has not gathered. "
            "Run zero_to_fp32.py on the training state, or save with stage3_gather_16bit_weights_on_model_save."
        )
    return tensors


def without_holder(tensors: dict[str, _Tensor], embedding: str, owner: str) -> dict[str, _Tensor]:
    """Drops the prefix under which an unknown class holds the decoder, which is found by its `embedding`."""
    holders = unknown_holders(tensors, embedding)
    if len(holders) > 1:
        raise TrtkitError(
            f"{owner} holds several models, under {' and '.join(map(repr, holders))}. "
            "Call save_pretrained on the one that you want."
        )
    return (
        _by_plain_name(((key.removeprefix(*holders), x) for key, x in tensors.items()), owner) if holders else tensors
    )


def _by_plain_name(named: Iterable[tuple[str, _Tensor]], owner: object) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for name, tensor in named:
        if (other := tensors.setdefault(plain_name(name), tensor)) is not tensor:
            raise TrtkitError(
                f"{owner} holds one tensor twice, as {other.name} and {tensor.name}. Save the model to an empty folder."
            )
    return tensors


# TRANSITIONAL: begin
def fp8_block(config: Config) -> tuple[int, int] | None:
    """The block size of an FP8 source. Every other quantized source is refused."""
    quantization = config.section("quantization_config")
    if not quantization.fields:
        return None
    method = quantization.get("quant_method", "an unnamed method")
    if method != "fp8" or not quantization.get("weight_block_size") or quantization.get("fmt", "e4m3") != "e4m3":
        raise TrtkitError(
            f"{config.owner} is already quantized ({method}, in its quantization_config), and of such sources only "
            "block-scaled FP8 can be read. Give the unquantized model that it was made from."
        )
    rows, columns = quantization.numbers("weight_block_size", 2)
    return max(int(rows), 1), max(int(columns), 1)


def attach_scales(tensors: dict[str, SourceTensor], block: tuple[int, int]) -> None:
    """Moves each FP8 matrix's scales out of `tensors` and into the matrix's entry."""
    for key, tensor in list(tensors.items()):
        shape = tensor.info.shape
        if tensor.info.dtype != FLOAT8 or len(shape) < 2 or not (scales := tensors.pop(f"{key}_scale_inv", None)):
            continue
        expected = (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=True)))
        if scales.info.shape != expected or not is_weight_float(scales.info.dtype):
            raise TrtkitError(f"{scales.name} must hold {list(expected)} floats, one for each block of {list(block)}.")
        tensors[key] = replace(tensor, scales=scales, block=block)


# TRANSITIONAL: end
