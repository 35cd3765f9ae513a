"""One stored matrix times rows of activations. The matrix stays in its format, on either device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.convert.values import to_torch
from trtkit.kernels.cpu.standalone import GemmWorkspace, StandaloneGemm
from trtkit.kernels.cpu.support import computes
from trtkit.kernels.groupwise import has_equal_groups
from trtkit.kernels.panels import PANEL
from trtkit.model.formats import BFLOAT16, FLOAT8, code_table, pack_nibbles, to_float32
from trtkit.model.weights import Weight

# Elements that are dequantized at a time: what a core's cache holds, or what keeps a GPU busy.
_CPU_TILE, _GPU_TILE = 1 << 18, 1 << 25


class PackedGemm(ABC):
    """Of a `Weight` that does nothing to its input: it has neither an input scale nor input factors."""

    def __init__(self, weight: Weight) -> None:
        self.outputs, self.inputs = weight.values.shape

    @abstractmethod
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """[..., in] to [..., out], in the type of `x`."""

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        """The matrix's own, as floats."""
        return self(torch.eye(self.inputs, device=indices.device)).T[indices]


def gemm_maker(device: torch.device, dtype: torch.dtype, threads: int) -> Callable[[Weight], PackedGemm]:
    """Our kernels where they have the format. `dtype` is that of the activations, which on a CPU is float32."""
    if device.type == "cuda":
        from trtkit.runtime.transformers.cuda_gemm import cuda_gemm

        return lambda weight: cuda_gemm(weight, device, dtype)
    workspace = GemmWorkspace(threads)
    return lambda weight: CpuGemm(weight, workspace) if _has_cpu_kernel(weight) else TiledGemm(weight, device)


def _has_cpu_kernel(weight: Weight) -> bool:
    index = weight.group_index
    return computes(weight.format) and (index is None or has_equal_groups(index, weight.format.group_size))


class CpuGemm(PackedGemm):
    def __init__(self, weight: Weight, workspace: GemmWorkspace) -> None:
        super().__init__(weight)
        self._kernel = StandaloneGemm(weight, workspace)
        self._panels = None if weight.format.quantized else to_torch(self._kernel.packed.values)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype is not torch.float32:
            return self(x.float()).to(x.dtype)
        *leading, inputs = x.shape
        if inputs != self.inputs:  # the kernel checks no bounds
            raise ValueError(f"A matrix of {self.inputs} inputs was given {inputs}.")
        x, result = x.contiguous(), x.new_empty((*leading, self.outputs))
        self._kernel.multiply(x.data_ptr(), result.data_ptr(), math.prod(leading))
        return result

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        if self._panels is None:
            return super().rows(indices)
        return self._panels[indices // PANEL, :, indices % PANEL].flatten(-2)[..., : self.inputs]


class TiledGemm(PackedGemm):
    """Any format on any device, with torch's GEMM on a tile of dequantized rows at a time."""

    def __init__(self, weight: Weight, device: torch.device) -> None:
        super().__init__(weight)
        own, values = weight.format, weight.values

        def held(array: NDArray[Any] | None) -> torch.Tensor | None:
            return None if array is None else to_torch(np.array(array)).to(device)

        self._table = None  # the values of each byte, unless a cast gives them
        if own.bits == 4:
            nibbles, byte = code_table(own.dtype), np.arange(256)
            self._table = held(np.stack([nibbles[byte & 15], nibbles[byte >> 4]], axis=1))
            values = pack_nibbles(np.pad(values.view(np.uint8), ((0, 0), (0, self.inputs % 2))), axis=1)
        elif own.element == "fp8":
            self._table, values = held(code_table(own.dtype)[:, None]), values.view(np.uint8)
        self._values = to_torch(np.array(values)).to(device)
        self._scales, self._group_index = held(weight.scales), held(weight.group_index)
        self._group_scales, self._zero_points = (
            held(_narrowed(weight.group_scales)),
            held(_narrowed(weight.zero_points)),
        )
        self._group_size = own.group_size
        self._tile_rows = max(1, (_GPU_TILE if device.type == "cuda" else _CPU_TILE) // self.inputs)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.dtype is self._values.dtype:
            return torch.nn.functional.linear(x, self._values)
        tiles = (slice(first, first + self._tile_rows) for first in range(0, self.outputs, self._tile_rows))
        return torch.cat([torch.nn.functional.linear(x, self._dequantized(tile).to(x.dtype)) for tile in tiles], -1)

    def rows(self, indices: torch.Tensor) -> torch.Tensor:
        return self._dequantized(indices.flatten()).reshape(*indices.shape, self.inputs)

    def _dequantized(self, rows: slice | torch.Tensor) -> torch.Tensor:
        codes = self._values[rows]
        if self._table is None:
            values = codes.float()
        else:
            values = torch.nn.functional.embedding(codes.int(), self._table).flatten(1)[:, : self.inputs]
        scales = None if self._scales is None else self._scales[rows][:, None]
        if self._group_scales is None:
            return values if scales is None else values.mul_(scales)
        groups = self._group_scales[rows].float()
        groups = groups if scales is None else groups * scales
        zero_points = None if self._zero_points is None else self._zero_points[rows].float()
        if self._group_index is None and self.inputs % self._group_size == 0:
            values, spread = values.unflatten(1, (-1, self._group_size)), (slice(None), slice(None), None)
        else:
            in_order = torch.arange(self.inputs, device=values.device) // self._group_size
            spread = (slice(None), in_order if self._group_index is None else self._group_index)  # type: ignore[assignment]
        if zero_points is not None:
            values -= zero_points[spread]
        return values.mul_(groups[spread]).flatten(1)


def _narrowed(of_groups: NDArray[Any] | None) -> NDArray[Any] | None:
    """In the smallest type that holds every one of them exactly."""
    if of_groups is None:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        casts = (of_groups.astype(dtype) for dtype in (np.dtype(np.int8), FLOAT8, np.dtype(np.float16), BFLOAT16))
        return next((narrow for narrow in casts if np.array_equal(to_float32(narrow), of_groups)), of_groups)


def without_input_side(weight: Weight) -> Weight:
    plain = replace(weight.format.weight_only, has_input_factors=False)
    return replace(weight, format=plain, input_scale=None, input_factors=None)
