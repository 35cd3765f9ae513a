"""ModelOpt's quantizers, applied to blocks of rows instead of to a loaded model."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.convert.values import to_numpy, to_torch
from trtkit.model.recipe import CODE_DTYPES, Recipe

with warnings.catch_warnings():
    # On import, ModelOpt warns about its integrations with other libraries, none of which is used here.
    warnings.simplefilter("ignore")
    from modelopt.torch.export.quant_utils import get_scaling_factor, to_quantized_weight
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.model_calib import max_calibrate
    from modelopt.torch.quantization.nn import TensorQuantizer

# The quantizer's settings, and the exporter's name for the format.
_FORMATS: dict[str, tuple[dict[str, Any], str]] = {
    "int8": ({"num_bits": 8, "axis": 0}, "int8_sq"),
    "fp8": ({"num_bits": (4, 3), "axis": None}, "fp8"),
}
_CACHED_ELEMENTS = 1 << 18  # few enough for the float32 temporaries to stay in a core's cache


class ModelOptQuantizer:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        settings, self._format = _FORMATS[recipe.quant]
        self._settings = QuantizerAttributeConfig(**settings)

    def scales(self, peaks: NDArray[Any]) -> NDArray[np.float32]:
        # Max calibration finds in the peaks what it would in the rows. ModelOpt fails on a single row, so one repeats.
        sample = to_torch(np.concatenate([peaks, peaks[:1]]))
        quantizer = TensorQuantizer(self._settings)
        max_calibrate(quantizer, lambda calibrating: calibrating(sample), distributed_sync=False)
        scales: NDArray[np.float32] = get_scaling_factor(quantizer).numpy()[: len(peaks)]
        return scales

    def codes(self, values: NDArray[Any], scales: NDArray[np.float32]) -> NDArray[Any]:
        codes = np.empty(values.shape, CODE_DTYPES[self.recipe.quant])
        weights, factors = to_torch(values), torch.from_numpy(scales)
        step = max(_CACHED_ELEMENTS // values.shape[1], 1)
        for start in range(0, len(values), step):
            rows = slice(start, start + step)
            factor = factors[rows] if self.recipe.scales_each_row else factors
            codes[rows] = to_numpy(to_quantized_weight(weights[rows], factor, self._format), codes.dtype)
        return codes


@contextmanager
def quantizer_for(recipe: Recipe) -> Iterator[ModelOptQuantizer]:
    """Meanwhile torch keeps to one thread an operation, as the stream already gives each core a matrix."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield ModelOptQuantizer(recipe)
    finally:
        torch.set_num_threads(threads)
