"""How the GPU multiplies by each weight format. A format that is not in `GEMM_PATHS` is refused.

One token goes to the GEMV kernel, more to the GEMM kernel, and many to cuBLAS. This module imports no GPU library.
"""

from dataclasses import dataclass
from typing import Literal

from trtkit.model.formats import BF16, FP8, FP8_W8A8, FP16, FP32, INT8, WeightFormat

# What the stored elements of a matrix or a KV cache mean. Kernels are told this, as a tensor's dtype cannot say it:
# FP8 codes are held as bytes, because Triton has no e4m3 type before SM89.
Element = Literal["float", "int8", "e4m3"]


@dataclass(frozen=True)
class GemmPath:
    element: Element
    cublas_tokens: int  # from this many tokens on, cuBLAS takes over from the GEMM kernel
    fp8_inputs: bool = False  # inputs are quantized to e4m3, and FP8 tensor cores are used where the card has them


_FLOATS = GemmPath("float", cublas_tokens=65)
# cuBLAS needs 8-bit weights dequantized first. That moves three bytes for each, and takes as long as a GEMM of about
# 400 tokens.
_CUBLAS_TOKENS_8_BIT = 1024

GEMM_PATHS: dict[WeightFormat, GemmPath] = {
    BF16: _FLOATS,
    FP16: _FLOATS,
    FP32: _FLOATS,
    INT8: GemmPath("int8", _CUBLAS_TOKENS_8_BIT),
    FP8: GemmPath("e4m3", _CUBLAS_TOKENS_8_BIT),
    FP8_W8A8: GemmPath("e4m3", _CUBLAS_TOKENS_8_BIT, fp8_inputs=True),
}
