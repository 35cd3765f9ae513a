"""Turns one rank of a checkpoint into what TensorRT-LLM's model classes load. It runs inside `trtllm-build`.

How integer codes must be shuffled depends on the GPU, and TensorRT-LLM cannot tell whether they were. So staged tensors
exist only in that process's memory, and no file holds codes that its stock loader would take.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from trtkit.build.trtllm.formats import (
    FP8_GEMM,
    INT8_GEMM,
    coded_format,
    gemm_of,
    gemms_in,
    held_recipe,
    size_multiple,
    uses_of,
)
from trtkit.build.trtllm.kernel_tensors import as_torch, kernel_tensors
from trtkit.build.trtllm.padding import padded_width, with_zero_columns, with_zero_rows
from trtkit.build.trtllm.support import has_dense_ffn, sums_biases
from trtkit.convert.exclusions import engine_exclusions
from trtkit.convert.trtllm_config import trtllm_config
from trtkit.model.families import describe
from trtkit.model.formats import FLOAT_FORMATS, WeightFormat
from trtkit.model.weights import Weight, WeightInfo
from trtkit.storage.checkpoint import Checkpoint, rank_contents
from trtkit.storage.placement import EMBEDDING_TENSOR, HEAD_TENSOR, PROJECT_IN_TENSOR, PROJECT_OUT_TENSOR, Placement

if TYPE_CHECKING:
    from torch import Tensor

_FFN_TENSOR = re.compile(r"(.*\.(?:mlp|shared_expert))\.(fc|gate|proj)\.(weight|bias)")


class StagedRank:
    def __init__(self, checkpoint: Checkpoint, rank: int) -> None:
        self._manifest, self._spec, self._layout = checkpoint.manifest, checkpoint.spec, checkpoint.layout
        self._file, self._recipe = checkpoint.files[rank], held_recipe(self._manifest.recipe, self._spec, engines=True)
        self._stage, self._tp_rank = divmod(rank, self._layout.tp)
        placement = Placement(self._spec, self._layout)
        self._shapes = placement.shapes[rank]
        self._stored = rank_contents(placement, checkpoint.formats, self._manifest.dtype)[rank].quantized
        self._weights: dict[str, WeightInfo] = {
            piece.tensor: placement.weights[name]
            for name, pieces in placement.pieces.items()
            for piece in pieces
            if piece.rank == rank
        }
        self._uses = uses_of(self._recipe, placement.weights.values())
        self._multiple = size_multiple(self._uses, engines=True)
        # Of this rank's modules whose codes reach the GPU.
        self.formats: dict[str, WeightFormat] = {
            tensor.removesuffix(".weight"): own
            for tensor, weight in self._weights.items()
            if (own := coded_format(weight, self._recipe))
        }

    @property
    def _goes_by_exclusions(self) -> bool:
        """As TensorRT-LLM's own 8-bit checkpoints do. For 4 bits that way fails on models with a shared expert."""
        is_uniform = gemms_in(self._uses) in ({INT8_GEMM}, {FP8_GEMM})
        return is_uniform and [self._uses[0].format] == self._manifest.recipe.formats

    def config(self, stored: dict[str, Any]) -> dict[str, Any]:
        """Layer numbers restart in each pipeline stage, so what is said of single layers differs by stage."""
        config, manifest, spec, layout = copy.deepcopy(stored), self._manifest, self._spec, self._layout
        described = describe(manifest.source_config, manifest.source)._replace(spec=spec)
        if spec.rope:  # an older checkpoint spells some scalings in ways that TensorRT-LLM misreads
            config["rotary_scaling"] = trtllm_config(described, manifest.dtype, layout, self._recipe)["rotary_scaling"]
        if has_dense_ffn(spec):
            config["intermediate_size"] = padded_width(spec.ffn_width, layout.tp * self._multiple)
        if experts := spec.experts:
            key = "moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"
            config[key] = padded_width(experts.width, layout.tp // layout.ep * self._multiple)
            shared = padded_width(experts.shared_width, layout.tp * self._multiple)
            config["moe"]["shared_expert_intermediate_size"] = shared
            if "moe_shared_expert_intermediate_size" in config:
                config["moe_shared_expert_intermediate_size"] = shared
        if self._goes_by_exclusions:
            config["quantization"]["exclude_modules"] = engine_exclusions(spec, layout, self._recipe, self._stage)
        else:
            kv_algorithm = stored["quantization"]["kv_cache_quant_algo"]
            config["quantization"] = {"quant_algo": None, "kv_cache_quant_algo": kv_algorithm}
        return config

    def quantized_layers(self) -> dict[str, dict[str, Any]]:
        """Each module's `QuantConfig`, where `config` does not say what is quantized."""
        return {} if self._goes_by_exclusions else {name: _settings(own) for name, own in self.formats.items()}

    def stage(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Changes `tensors` in place, one at a time, so that memory holds little more than one rank."""
        for name in self._weights:
            if name in self._stored:
                self._stage_quantized(tensors, name)
            elif self._drops(name):
                tensors[name] = tensors[name].new_zeros(tensors[name].shape)
            elif _FFN_TENSOR.fullmatch(name) and self._padded_shape(name) != self._shapes[name]:
                stored = self._matrices(name)
                tensors[name] = self._stacked(name, [as_torch(self._padded(name, x).values) for x in stored])
        if self._spec.embedding_size:
            projections = {
                EMBEDDING_TENSOR: tensors.pop(PROJECT_IN_TENSOR).T,
                HEAD_TENSOR: tensors.pop(PROJECT_OUT_TENSOR),
            }
            for name, projection in projections.items():
                tensors[name] = (tensors[name].float() @ projection.float()).to(tensors[name].dtype)
        return tensors

    def _stage_quantized(self, tensors: dict[str, Tensor], name: str) -> None:
        module, dtype = name.removesuffix(".weight"), self._manifest.dtype
        for stored in self._stored[name].tensors:
            del tensors[stored]
        matrices = (self._padded(name, matrix) for matrix in self._matrices(name))
        if module in self.formats:
            staged = kernel_tensors(matrices, dtype, routed=self._weights[name].routed)
            tensors |= {f"{module}.{parameter}": tensor for parameter, tensor in staged.items()}
        else:
            floats = FLOAT_FORMATS[dtype].dtype
            tensors[name] = self._stacked(name, [as_torch(x.dequantized().astype(floats)) for x in matrices])

    def _drops(self, name: str) -> bool:
        """A parallel block, and the INT4 GEMM, add an output bias on every rank, before the all-reduce."""
        if self._tp_rank == 0 or not name.endswith(("dense.bias", "proj.bias")):
            return False
        own = self.formats.get(name.removesuffix(".bias"))
        return sums_biases(self._spec) or (own is not None and own.element == "int4")

    def _matrices(self, name: str) -> Iterator[Weight]:
        shape, weight = self._shapes[name], self._weights[name]
        height = shape[1] if weight.routed else shape[0]
        for start in range(0, math.prod(shape[:-1]) if weight.routed else height, height):
            rows = range(start, start + height)
            if name in self._stored:
                yield self._stored[name].read(lambda _: self._file, rows)
            else:
                yield Weight.floats(self._file.read(name, rows))

    def _stacked(self, name: str, matrices: list[Tensor]) -> Tensor:
        import torch

        return torch.stack(matrices) if self._weights[name].routed else matrices[0]

    def _halves(self, ffn: str) -> int:
        """Gate and up are padded each by itself, also where one tensor holds both."""
        return 2 if self._spec.gated and f"{ffn}.gate.weight" not in self._shapes else 1

    def _padded_shape(self, name: str) -> tuple[int, ...]:
        shape, match = list(self._shapes[name]), _FFN_TENSOR.fullmatch(name)
        if match and match[2] != "proj":
            axis = int(self._weights[name].routed)
            shape[axis] = padded_width(shape[axis], self._halves(match[1]) * self._multiple)
        elif match and match[3] == "weight":
            shape[-1] = padded_width(shape[-1], self._multiple)
        return tuple(shape)

    def _padded(self, name: str, matrix: Weight) -> Weight:
        match, wide = _FFN_TENSOR.fullmatch(name), self._padded_shape(name)
        if match is None or wide == self._shapes[name]:
            return matrix
        if match[2] == "proj":
            return with_zero_columns(matrix, wide[-1])
        halves = self._halves(match[1])
        height = len(matrix.values) // halves
        half, row = np.divmod(np.arange(wide[int(self._weights[name].routed)]), padded_width(height, self._multiple))
        return with_zero_rows(matrix, half * height + np.minimum(row, height - 1), row >= height)


def _settings(own: WeightFormat) -> dict[str, Any]:
    gemm = gemm_of(own)
    assert gemm
    settings: dict[str, Any] = {"quant_algo": gemm.algorithm}
    if own.element == "int4":
        settings |= {
            "group_size": own.group_size,
            "has_zero_point": own.has_zero_points,
            "pre_quant_scale": own.has_input_factors,
        }
    return settings
