"""Which microkernel multiplies each weight format, and how its inputs are quantized.

A microkernel multiplies int16 codes at twice the rate of float32 or more, but its sums are int32. Each format pairs a
bound on its weights' codes with a bound on the inputs' codes, so that no values can overflow a sum.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trtkit.kernels.cpu.gemm import weight_scan
from trtkit.kernels.cpu.gemm.layout import (
    K_TILE,
    MAX_WEIGHT_CODE,
    MAX_WEIGHT_NORM,
    MIN_AMAX,
    QuantParams,
)
from trtkit.kernels.cpu.jit.program import KernelCall
from trtkit.kernels.cpu.jit.routines import (
    AnyMicrokernel,
    ByteMicrokernel,
    ByteQuantizer,
    GroupwiseMicrokernel,
    Microkernel,
)
from trtkit.kernels.cpu.jit.target import host
from trtkit.kernels.groupwise import layout_of
from trtkit.model.formats import Element, WeightFormat, float8_table
from trtkit.model.groupwise_weight import is_groupwise
from trtkit.model.kv_format import LARGEST_CODE
from trtkit.model.weights import Weight

MAX_INT16 = 2**15 - 1
MAX_SUM = 0.995 * 2**31  # the rest is room for what rounding adds to either side
MAX_INT8_CODE = 128
MAX_FP4_CODE = 6 * 512
MAX_FP8_CODE = 480 * 32  # the byte for NaN, which a microkernel takes for 480
FP8_STEP = Microkernel("float8_e4m3fn", takes_codes=True).unit
MIN_FP8_AMAX = 16  # in a channel that reaches this, steps of 1/32 err far less than FP8 itself
SHORTEST_BYTE_RUN = 16
# Without VNNI, half a run's products must fit 16 bits: 32 of 8 x 127, or 16 of 12 x 127.
_LONGEST_BYTE_RUN = {"int4": 64, "fp4": 32}
UNQUANTIZED = QuantParams(float(np.finfo(np.float32).max), static_scale=1.0)


class GemmMode(NamedTuple):
    microkernel: AnyMicrokernel
    input_quant: QuantParams

    @property
    def input_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int16 if self.microkernel.takes_codes else np.float32)

    @property
    def byte_quantizer(self) -> ByteQuantizer | None:
        """What takes the place of `input_quant`, if anything does."""
        return ByteQuantizer(self.microkernel) if isinstance(self.microkernel, ByteMicrokernel) else None


class IntegerPath(NamedTuple):
    """How a format is multiplied in int16."""

    microkernel: AnyMicrokernel
    # For matrices that share their inputs. None if their values do not suit the microkernel.
    input_quant: Callable[[Sequence[Weight]], QuantParams | None]
    # For some unpacked rows and their squares: the step in which each row is read, or None if that is exact.
    weight_steps: Callable[[Weight, NDArray[np.float32]], NDArray[np.float32] | None]


class FormatKernels(NamedTuple):
    in_float32: AnyMicrokernel
    in_int16: IntegerPath | None = None


def _bounded_inputs(max_weight_code: int, max_weight_norm: float, is_l2: bool) -> QuantParams:
    """By Hölder's inequality: the inputs' L1 norm goes with the weights' amax, and L2 with L2."""
    # Winograd's inner product adds an input to a weight in 16 bits.
    return QuantParams(float(MAX_INT16 - max_weight_code), MAX_SUM / max_weight_norm, is_l2)


def _int8_inputs(weights: Sequence[Weight]) -> QuantParams:
    return _bounded_inputs(MAX_INT8_CODE, MAX_INT8_CODE, is_l2=False)


def _groupwise_inputs(weights: Sequence[Weight]) -> QuantParams:
    """Each sum covers only one group, and the L1 norm of a K tile bounds any group's."""
    own = weights[0].format
    largest = MAX_FP4_CODE if own.element == "fp4" else 2**own.bits  # less a zero point, or with INT4's offset
    if largest * layout_of(own).group_size * MAX_INT16 < MAX_SUM:
        return QuantParams(float(MAX_INT16))
    return QuantParams(float(MAX_INT16), MAX_SUM / largest)


def _half_inputs(weights: Sequence[Weight]) -> QuantParams:
    return _bounded_inputs(MAX_WEIGHT_CODE, MAX_WEIGHT_NORM, is_l2=True)


def _half_steps(sample: Weight, squares: NDArray[np.float32]) -> NDArray[np.float32]:
    """As `weight_scan.find_scales` finds them."""
    squared_norms = np.add.reduceat(squares, np.arange(0, squares.shape[1], K_TILE), axis=1)
    squared_amax = np.maximum(squares.max(1), MIN_AMAX**2)
    least = np.maximum(squared_amax / MAX_WEIGHT_CODE**2, squared_norms.max(1) / MAX_WEIGHT_NORM**2)
    return np.asarray(np.exp2(np.ceil(np.log2(least) / 2))[:, None])


def _fp8_inputs(weights: Sequence[Weight]) -> QuantParams | None:
    if not all(map(_fills_fp8, weights)):
        return None
    return _bounded_inputs(MAX_FP8_CODE, max(map(_fp8_code_norm, weights)), is_l2=True)


def _fp8_steps(sample: Weight, squares: NDArray[np.float32]) -> NDArray[np.float32]:
    assert sample.scales is not None
    return sample.scales[:, None] * FP8_STEP


def _fills_fp8(weight: Weight) -> bool:
    """Whether steps of 1/32 are fine enough. One scale for a whole matrix can leave most channels' values small."""
    panels = weight.values.reshape(-1, *weight.values.shape[-3:])
    sample = panels[:: -(-len(panels) // 4), :K_TILE]
    amax_bytes = (sample.view(np.uint8) & 127).max(axis=1).max(axis=-1)
    return bool(np.mean(float8_table()[amax_bytes] >= MIN_FP8_AMAX) >= 0.5)


def _fp8_code_norm(weight: Weight) -> float:
    """Measured, since the worst that FP8 allows would cost the inputs two or three bits."""
    values, result = weight.values, np.zeros(1, np.float32)
    panels, pairs = math.prod(values.shape[:-3]), values.shape[-3]
    call = KernelCall(weight_scan.largest_norm, result=result, weights=values, panels=panels, pairs=pairs)
    call.load()
    call(0, 0)
    rounding = math.sqrt(K_TILE) / 2
    return float(result[0]) * Microkernel("float8_e4m3fn").unit / FP8_STEP + rounding


def _int16(dtype: str) -> Microkernel:
    return Microkernel(dtype, takes_codes=True, for_weights=True)


def _float32(dtype: str) -> Microkernel:
    return Microkernel(dtype, for_weights=True)


def _exact(sample: Weight, squares: NDArray[np.float32]) -> None:
    return None


# For weights that have no more than a scale for each row.
_BY_ELEMENT: dict[Element, FormatKernels] = {
    "float32": FormatKernels(_float32("float32")),
    "bfloat16": FormatKernels(_float32("bfloat16"), IntegerPath(_int16("bfloat16"), _half_inputs, _half_steps)),
    "float16": FormatKernels(_float32("float16"), IntegerPath(_int16("float16"), _half_inputs, _half_steps)),
    "int8": FormatKernels(_float32("int8"), IntegerPath(_int16("int8"), _int8_inputs, _exact)),
    "fp8": FormatKernels(_float32("float8_e4m3fn"), IntegerPath(_int16("float8_e4m3fn"), _fp8_inputs, _fp8_steps)),
}


@cache
def kernels_for(weight_format: WeightFormat) -> FormatKernels:
    """For a format that `support` claims."""
    if not is_groupwise(weight_format):
        kernels = _BY_ELEMENT[weight_format.element]
    else:
        layout = layout_of(weight_format)
        in_int16 = IntegerPath(GroupwiseMicrokernel(layout, takes_codes=True), _groupwise_inputs, _exact)
        kernels = FormatKernels(GroupwiseMicrokernel(layout), None if layout.element == "fp8" else in_int16)
    return FormatKernels(kernels.in_float32) if weight_format.activations == "fp8" else kernels


def float32_mode(weight: Weight) -> GemmMode:
    microkernel = kernels_for(weight.format).in_float32
    if weight.format.activations != "fp8":
        return GemmMode(microkernel, UNQUANTIZED)
    assert weight.input_scale is not None
    return GemmMode(microkernel, QuantParams(LARGEST_CODE["fp8"], static_scale=float(weight.input_scale), to_fp8=True))


def fastest_mode(weights: Sequence[Weight]) -> GemmMode:
    """For matrices that share their inputs. Those of unlike formats are multiplied in float32."""
    path = kernels_for(weights[0].format).in_int16
    alike = all(weight.format == weights[0].format for weight in weights)
    if path and alike and host().multiplies_pairs and (input_quant := path.input_quant(weights)):
        return GemmMode(path.microkernel, input_quant)
    return float32_mode(weights[0])


def byte_mode(weight_format: WeightFormat, inputs_per_scale: int) -> GemmMode | None:
    """For 4-bit weights, with at most so many inputs under one scale. None if there is no such kernel here."""
    if weight_format.bits != 4 or weight_format.quantizes_activations or not host().multiplies_pairs:
        return None
    layout, has_vnni = layout_of(weight_format), host().has_vnni
    wanted = inputs_per_scale if has_vnni else min(2 * inputs_per_scale, _LONGEST_BYTE_RUN[layout.element])
    run_inputs = min(wanted, layout.group_size)
    if run_inputs < SHORTEST_BYTE_RUN:
        return None
    winograd = has_vnni and host().gains_from_winograd
    microkernel = ByteMicrokernel(layout, run_inputs=run_inputs, has_vnni=has_vnni, winograd=winograd)
    return GemmMode(microkernel, QuantParams(float(microkernel.max_code)))


def weight_steps(sample: Weight, squares: NDArray[np.float32]) -> NDArray[np.float32] | None:
    """See `IntegerPath`."""
    path = kernels_for(sample.format).in_int16
    return path.weight_steps(sample, squares) if path else None
