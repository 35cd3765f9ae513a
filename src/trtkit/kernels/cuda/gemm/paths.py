"""How the GPU multiplies by each weight format. A format that is not in `GEMM_PATHS` is refused.

One token goes to the GEMV kernel, more to the GEMM kernel, and many to cuBLAS. This module imports no GPU library.
"""

from dataclasses import dataclass, replace
from typing import Literal

from trtkit.model.formats import (
    BF16,
    FP8,
    FP8_CHANNEL,
    FP8_W8A8,
    FP16,
    FP32,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    NVFP4_W4A4,
    WeightFormat,
)

# What the stored elements of a matrix or a KV cache mean. Kernels are told this, as a tensor's dtype cannot say it:
# FP8 codes are held as bytes, because Triton has no e4m3 type before SM89. 4-bit codes lie four to an int16.
Element = Literal["float", "int8", "e4m3", "int4", "e2m1"]


@dataclass(frozen=True)
class GemmPath:
    element: Element
    cublas_tokens: int  # from this many tokens on, cuBLAS takes over from the GEMM kernel
    cublas_tokens_with_tma: int  # the same on Hopper, where that kernel is faster
    fp8_inputs: bool = False  # inputs are quantized to e4m3, and FP8 tensor cores are used where the card has them


_FLOATS = GemmPath("float", 65, 65)
# cuBLAS needs quantized weights dequantized first. That moves up to three bytes for each, and takes as long as a GEMM
# of about 400 tokens.
_INT8, _FP8, _INT4 = (GemmPath(element, 1024, 4097) for element in ("int8", "e4m3", "int4"))
_FP4 = GemmPath("e2m1", 1024, 1024)  # which takes the kernel the most instructions to dequantize
# Other tools choose other groups, and may add zero points.
_INT4_FORMATS = [
    replace(INT4, group_size=size, has_zero_points=asymmetric)
    for size in (32, 64, 128, 256)
    for asymmetric in (False, True)
]

GEMM_PATHS: dict[WeightFormat, GemmPath] = {
    BF16: _FLOATS,
    FP16: _FLOATS,
    FP32: _FLOATS,
    INT8: _INT8,
    FP8: _FP8,
    FP8_CHANNEL: _FP8,
    FP8_W8A8: replace(_FP8, fp8_inputs=True),
    **dict.fromkeys([*_INT4_FORMATS, WeightFormat("int4", "channel")], _INT4),
    **dict.fromkeys([NVFP4, NVFP4_W4A4, MXFP4], _FP4),
    # Where another tool gave the parts of a fused matrix different tensor scales.
    **{replace(own, granularity="channel"): _FP4 for own in (NVFP4, NVFP4_W4A4)},
}
