"""A stored matrix on a GPU: quantized ones go to our Triton kernels, and floats to cuBLAS."""

from __future__ import annotations

import torch

from trtkit.convert.values import cast
from trtkit.kernels.cuda.gemm.cublas import cublas_gemm, suits_cublas
from trtkit.kernels.cuda.gemm.gemv import gemv
from trtkit.kernels.cuda.gemm.kernel import gemm
from trtkit.kernels.cuda.gemm.paths import GEMM_PATHS
from trtkit.kernels.cuda.weights import fetch_weight, quantized_matrix
from trtkit.kernels.panels import pack_weight
from trtkit.model.formats import FLOAT_FORMATS
from trtkit.model.weights import Weight
from trtkit.runtime.transformers.gemms import PackedGemm, TiledGemm

_KERNEL_FORMATS = {own for own in GEMM_PATHS if own.quantized and not own.quantizes_activations}


def cuda_gemm(weight: Weight, device: torch.device, dtype: torch.dtype) -> PackedGemm:
    if weight.format in _KERNEL_FORMATS:
        return CudaGemm(weight, device)
    if not weight.format.quantized:
        weight = Weight.floats(cast(weight.values, FLOAT_FORMATS[str(dtype).removeprefix("torch.")].dtype))
    return TiledGemm(weight, device)


class CudaGemm(PackedGemm):
    def __init__(self, weight: Weight, device: torch.device) -> None:
        super().__init__(weight)
        fetched = fetch_weight(pack_weight(weight.select()), weight.values.shape, device)
        self._matrix = quantized_matrix([fetched])

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        rows, shape = x.reshape(-1, self.inputs).contiguous(), (*x.shape[:-1], self.outputs)
        if not len(rows):
            return x.new_empty(shape)
        # The self-check needs all the digits of float32, which tensor cores would round off.
        by_cublas = x.dtype is torch.float32 or suits_cublas(self._matrix, len(rows))
        multiply = cublas_gemm if by_cublas else gemv if len(rows) == 1 else gemm
        parts = multiply(rows, self._matrix, x.dtype)
        return (parts if len(parts) == 1 else parts.sum(0)).to(x.dtype).view(shape)
