"""ModelOpt's quantizers, applied to runs of rows instead of to a loaded model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.convert.values import row_amax, to_numpy, to_torch
from trtkit.errors import TrtkitError
from trtkit.model.formats import (
    FLOAT4,
    FLOAT8,
    FP8,
    INT4,
    INT4_G64,
    INT8,
    NVFP4,
    SCALE_DTYPE,
    WeightFormat,
    code_table,
    to_float32,
)
from trtkit.model.recipe import Recipe
from trtkit.model.row_runs import row_runs
from trtkit.model.weights import Weight

with warnings.catch_warnings():
    # On import, ModelOpt warns about its integrations with other libraries, none of which is used here.
    warnings.simplefilter("ignore")
    from modelopt.torch.export.quant_utils import get_scaling_factor, to_quantized_weight
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.model_calib import max_calibrate
    from modelopt.torch.quantization.nn import TensorQuantizer
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

Observer = Callable[[str, torch.Tensor], None]


@dataclass(frozen=True)
class ModelOptFormat:
    """All that quantizing needs to know about a `WeightFormat`."""

    quantizer: QuantizerAttributeConfig
    export_name: str  # what ModelOpt's exporter calls it


_INT8 = ModelOptFormat(QuantizerAttributeConfig(num_bits=8, axis=0), "int8_sq")
_FP8 = ModelOptFormat(QuantizerAttributeConfig(num_bits=(4, 3), axis=None), "fp8")
# ModelOpt calibrates each group as a row. Its exporter of INT8 then rounds as that of INT4 does, but packs nothing.
_INT4 = ModelOptFormat(QuantizerAttributeConfig(num_bits=4, axis=0), "int8_sq")
_NVFP4 = ModelOptFormat(
    QuantizerAttributeConfig(num_bits=(2, 1), block_sizes={-1: 16, "type": "dynamic", "scale_bits": (4, 3)}), "nvfp4"
)
MODELOPT_FORMATS = {INT8: _INT8, FP8: _FP8, INT4: _INT4, INT4_G64: _INT4, NVFP4: _NVFP4}
# By `WeightFormat.activations` or `KvFormat.dtype`.
_ACTIVATION_QUANTIZERS = {
    "int8": QuantizerAttributeConfig(num_bits=8, axis=None),
    "fp8": _FP8.quantizer,
    "nvfp4": _NVFP4.quantizer,
}


def modelopt_format(weight_format: WeightFormat) -> ModelOptFormat:
    if weight_format.weight_only not in MODELOPT_FORMATS:
        raise TrtkitError(f"trtkit has no quantizer for {weight_format} weights. Choose another --quant.")
    return MODELOPT_FORMATS[weight_format.weight_only]


class ModelOptQuantizer:
    def __init__(self, recipe: Recipe, input_scales: Mapping[str, float]) -> None:
        self.recipe, self.input_scales = recipe, input_scales

    def scales(self, weight_format: WeightFormat, amax: NDArray[Any]) -> NDArray[np.float32]:
        if weight_format.element == "fp4":
            scale = float(NVFP4QTensor.get_weights_scaling_factor_2(to_torch(amax)))
            # ModelOpt would divide a matrix of zeros by zero.
            return np.array([scale if scale >= np.finfo(SCALE_DTYPE).tiny else 1], SCALE_DTYPE)
        # Max calibration finds in each row's amax what it would in the row. It fails on a single row, so one repeats.
        sample = to_torch(np.concatenate([amax, amax[:1]]))
        quantizer = TensorQuantizer(modelopt_format(weight_format).quantizer)
        max_calibrate(quantizer, lambda calibrating: calibrating(sample), distributed_sync=False)
        scales: NDArray[np.float32] = get_scaling_factor(quantizer).numpy()[: len(amax)]
        return scales

    def quantize(self, weight_format: WeightFormat, values: NDArray[Any], scales: NDArray[np.float32] | None) -> Weight:
        if scales is None:
            groups = values.reshape(-1, weight_format.group_size)
            # ModelOpt holds a group's amax in float32, so that float16's smallest normal number is no floor for it.
            group_scales = self.scales(weight_format, to_float32(row_amax(groups)))
            codes = _codes(weight_format, groups, group_scales).reshape(values.shape)
            return Weight(codes, weight_format, group_scales=group_scales.reshape(len(values), -1))
        if weight_format.element == "fp4":
            return _nvfp4(weight_format, values, scales)
        return Weight(_codes(weight_format, values, scales), weight_format, scales)


def _codes(weight_format: WeightFormat, values: NDArray[Any], scales: NDArray[np.float32]) -> NDArray[Any]:
    """With a scale for each row, or one for all."""
    codes, export_name = np.empty(values.shape, np.uint8), modelopt_format(weight_format).export_name
    weights, factors = to_torch(values), torch.from_numpy(scales)
    for run in row_runs(len(values), values.shape[1], in_cache=True):
        rows = slice(run.start, run.stop)
        factor = factors if weight_format.granularity == "tensor" else factors[rows]
        codes[rows] = to_numpy(to_quantized_weight(weights[rows], factor, export_name), codes.dtype)
    if weight_format.bits == 4:
        codes &= 15
    return codes.view(weight_format.dtype)


def _nvfp4(weight_format: WeightFormat, values: NDArray[Any], scales: NDArray[np.float32]) -> Weight:
    (height, width), size = values.shape, weight_format.group_size
    codes, group_scales = np.empty(values.shape, np.uint8), np.empty((height, width // size), SCALE_DTYPE)
    tensor_scale = torch.tensor(scales[0])
    for run in row_runs(height, width, in_cache=True):
        rows = slice(run.start, run.stop)
        weights = to_torch(values[rows]).float()
        own_scales, _ = NVFP4QTensor.get_weights_scaling_factor(weights, size, tensor_scale)
        group_scales[rows] = to_float32(to_numpy(own_scales, FLOAT8))
        # As `NVFP4QTensor.quantize` divides, which in ModelOpt 0.37 cannot be called without a GPU.
        scaled = weights.view(len(run), -1, size) / torch.from_numpy(group_scales[rows] * scales)[..., None]
        codes[rows] = _fp4_codes(scaled.view(len(run), width).numpy())
    return Weight(codes.view(weight_format.dtype), weight_format, scales, group_scales=group_scales)


def _fp4_codes(scaled: NDArray[np.float32]) -> NDArray[np.uint8]:
    """The nearest, with ties to an even code. ModelOpt finds the same by a binary search, many times more slowly."""
    magnitudes, table = np.abs(scaled), code_table(FLOAT4)
    codes = (scaled < 0).view(np.uint8) * np.uint8(8) + np.uint8(7)
    for code in range(7):
        stays_below = np.less if code % 2 else np.less_equal
        codes -= stays_below(magnitudes, (table[code] + table[code + 1]) / np.float32(2)).view(np.uint8)
    return codes


def calibrate_activations(dtypes: Mapping[str, str], run: Callable[[Observer], object]) -> dict[str, float]:
    """One "int8", "fp8" or "nvfp4" scale for each name, from the values that `run` shows to its observer.

    A name whose values were never shown, or were all zeros, gets none.
    """
    quantizers = {name: TensorQuantizer(_ACTIVATION_QUANTIZERS[dtype]) for name, dtype in dtypes.items()}

    def observe(name: str, rows: torch.Tensor) -> None:
        if name in quantizers and rows.any():
            quantizers[name](rows)

    max_calibrate(torch.nn.ModuleList(quantizers.values()), lambda _: run(observe), distributed_sync=False)
    return {
        name: float((NVFP4QTensor.get_activation_scaling_factor if dtypes[name] == "nvfp4" else get_scaling_factor)(x))
        for name, x in quantizers.items()
        if x.amax is not None
    }


@contextmanager
def quantizer_for(recipe: Recipe, input_scales: Mapping[str, float]) -> Iterator[ModelOptQuantizer]:
    """Meanwhile torch keeps to one thread an operation, as the stream already gives each core a matrix."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield ModelOptQuantizer(recipe, input_scales)
    finally:
        torch.set_num_threads(threads)
