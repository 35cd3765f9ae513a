"""ModelOpt's quantizers, applied to blocks of rows instead of to a loaded model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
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
    from modelopt.torch.quantization import utils as quantization_utils
    from modelopt.torch.quantization.config import QuantizerAttributeConfig
    from modelopt.torch.quantization.model_calib import max_calibrate
    from modelopt.torch.quantization.nn import TensorQuantizer

_FP8: dict[str, Any] = {"num_bits": (4, 3), "axis": None}
_ONE_SCALE: dict[str, dict[str, Any]] = {"int8": {"num_bits": 8, "axis": None}, "fp8": _FP8}
# The quantizer's settings, and the exporter's name for the format.
_FORMATS: dict[str, tuple[dict[str, Any], str]] = {
    "int8": ({"num_bits": 8, "axis": 0}, "int8_sq"),
    "fp8": (_FP8, "fp8"),
    "fp8-w8a8": (_FP8, "fp8"),
}
_CACHED_ELEMENTS = 1 << 18  # few enough for the float32 temporaries to stay in a core's cache

Observer = Callable[[str, torch.Tensor], None]


class ModelOptQuantizer:
    def __init__(self, recipe: Recipe, input_scales: Mapping[str, float]) -> None:
        self.recipe, self.input_scales = recipe, input_scales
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


def calibrate_activations(dtypes: Mapping[str, str], run: Callable[[Observer], object]) -> dict[str, float]:
    """One "int8" or "fp8" scale for each name, from the values that `run` shows to its observer.

    A name whose values were never shown, or were all zeros, gets none.
    """
    quantizers = {
        name: TensorQuantizer(QuantizerAttributeConfig(**_ONE_SCALE[dtype])) for name, dtype in dtypes.items()
    }

    def observe(name: str, rows: torch.Tensor) -> None:
        if name in quantizers and rows.any():
            quantizers[name](rows)

    max_calibrate(torch.nn.ModuleList(quantizers.values()), lambda _: run(observe), distributed_sync=False)
    return {name: float(get_scaling_factor(seen)) for name, seen in quantizers.items() if seen.amax is not None}


def gptq_steps() -> Any:
    """The module with the steps of GPTQ, or None in a release that lacks them."""
    module = getattr(quantization_utils, "calib_utils", None)
    steps = ("update_hessian", "compute_hessian_inverse", "gptq_blockwise_update")
    return module if all(hasattr(module, step) for step in steps) else None


@contextmanager
def quantizer_for(recipe: Recipe, input_scales: Mapping[str, float]) -> Iterator[ModelOptQuantizer]:
    """Meanwhile torch keeps to one thread an operation, as the stream already gives each core a matrix."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield ModelOptQuantizer(recipe, input_scales)
    finally:
        torch.set_num_threads(threads)
