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

from trtkit.convert.values import to_numpy, to_torch
from trtkit.errors import TrtkitError
from trtkit.model.formats import FP8, FP8_W8A8, INT8, WeightFormat
from trtkit.model.recipe import Recipe
from trtkit.model.row_runs import row_runs

with warnings.catch_warnings():
    # On import, ModelOpt warns about its integrations with other libraries, none of which is used here.
    warnings.simplefilter("ignore")
    from modelopt.torch.export.quant_utils import get_scaling_factor, to_quantized_weight
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.model_calib import max_calibrate
    from modelopt.torch.quantization.nn import TensorQuantizer

Observer = Callable[[str, torch.Tensor], None]
Rounding = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class ModelOptFormat:
    """All that quantizing needs to know about a `WeightFormat`."""

    quantizer: QuantizerAttributeConfig
    export_name: str  # what ModelOpt's exporter calls it
    # For GPTQ: from values that were divided by their scale to the nearest codes, both as floats.
    rounding: Rounding


_INT8 = ModelOptFormat(
    QuantizerAttributeConfig(num_bits=8, axis=0), "int8_sq", lambda values: values.round().clamp_(-127, 127)
)
_FP8 = ModelOptFormat(
    QuantizerAttributeConfig(num_bits=(4, 3), axis=None),
    "fp8",
    lambda values: values.clamp(-448, 448).to(torch.float8_e4m3fn).float(),
)
MODELOPT_FORMATS = {INT8: _INT8, FP8: _FP8, FP8_W8A8: _FP8}
# ModelOpt's `num_bits` for a `WeightFormat.activations` or a `KvFormat.dtype`.
_ACTIVATION_BITS: dict[str, int | tuple[int, int]] = {"int8": 8, "fp8": (4, 3)}


def modelopt_format(weight_format: WeightFormat) -> ModelOptFormat:
    if weight_format not in MODELOPT_FORMATS:
        raise TrtkitError(f"trtkit has no quantizer for {weight_format} weights. Choose another --quant.")
    return MODELOPT_FORMATS[weight_format]


class ModelOptQuantizer:
    def __init__(self, recipe: Recipe, input_scales: Mapping[str, float]) -> None:
        self.recipe, self.input_scales = recipe, input_scales

    def scales(self, weight_format: WeightFormat, amax: NDArray[Any]) -> NDArray[np.float32]:
        # Max calibration finds in each row's amax what it would in the row. It fails on a single row, so one repeats.
        sample = to_torch(np.concatenate([amax, amax[:1]]))
        quantizer = TensorQuantizer(modelopt_format(weight_format).quantizer)
        max_calibrate(quantizer, lambda calibrating: calibrating(sample), distributed_sync=False)
        scales: NDArray[np.float32] = get_scaling_factor(quantizer).numpy()[: len(amax)]
        return scales

    def codes(self, weight_format: WeightFormat, values: NDArray[Any], scales: NDArray[np.float32]) -> NDArray[Any]:
        codes, export_name = np.empty(values.shape, weight_format.dtype), modelopt_format(weight_format).export_name
        weights, factors = to_torch(values), torch.from_numpy(scales)
        for run in row_runs(len(values), values.shape[1], in_cache=True):
            rows = slice(run.start, run.stop)
            factor = factors[rows] if weight_format.granularity == "channel" else factors
            codes[rows] = to_numpy(to_quantized_weight(weights[rows], factor, export_name), codes.dtype)
        return codes


def calibrate_activations(dtypes: Mapping[str, str], run: Callable[[Observer], object]) -> dict[str, float]:
    """One "int8" or "fp8" scale for each name, from the values that `run` shows to its observer.

    A name whose values were never shown, or were all zeros, gets none.
    """
    quantizers = {
        name: TensorQuantizer(QuantizerAttributeConfig(num_bits=_ACTIVATION_BITS[dtype], axis=None))
        for name, dtype in dtypes.items()
    }

    def observe(name: str, rows: torch.Tensor) -> None:
        if name in quantizers and rows.any():
            quantizers[name](rows)

    max_calibrate(torch.nn.ModuleList(quantizers.values()), lambda _: run(observe), distributed_sync=False)
    return {name: float(get_scaling_factor(seen)) for name, seen in quantizers.items() if seen.amax is not None}


@contextmanager
def quantizer_for(recipe: Recipe, input_scales: Mapping[str, float]) -> Iterator[ModelOptQuantizer]:
    """Meanwhile torch keeps to one thread an operation, as the stream already gives each core a matrix."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield ModelOptQuantizer(recipe, input_scales)
    finally:
        torch.set_num_threads(threads)
