"""Reads a model's files into the parameters of transformers' model, and leaves its matrices in their formats."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.convert.model import Model
from trtkit.convert.module_tree.paged import PagedNetwork
from trtkit.convert.module_tree.skeleton import build_skeleton
from trtkit.convert.module_tree.stored import StoredWeight
from trtkit.errors import TrtkitError
from trtkit.kernels.input_rounding import Rounding
from trtkit.model.weights import Weight
from trtkit.progress import progress
from trtkit.runtime.transformers.gemms import PackedGemm, gemm_maker, without_input_side
from trtkit.runtime.transformers.packed import PackedMatrix, PackedParameter, PackedTensor, Part

# A stored row is traced through transformers' conversions as its matrix's number, its own number, and these.
_MARKS = (-1.0, -2.0)
_TRACER_WIDTH = 2 + len(_MARKS)


class Parameters:
    """Several networks can be made from them, which then share their matrices."""

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype, threads: int) -> None:
        self.device = device
        self._model, self._tree = model, model.tree_weights()
        self.config, self.name, self.outline = self._tree.config, model.manifest.source, self._tree.outline
        self._skeleton = build_skeleton(self.config, self.name)
        self._make_gemm: Callable[[Weight], PackedGemm] = gemm_maker(device, dtype, threads)
        self._packed: dict[str, PackedParameter] = {}

        sources: dict[str, list[StoredWeight]] = {}
        for stored in self._tree.weights.values():
            for parameter in stored.parameters:
                sources.setdefault(parameter, []).append(stored)
        by_sources: dict[tuple[str, ...], list[str]] = {}  # tied parameters, and those cut from one tensor, go together
        for parameter, own in sources.items():
            by_sources.setdefault(tuple(stored.name for stored in own), []).append(parameter)
        with progress("Loading weights", len(by_sources)) as advance:
            for names in by_sources.values():
                self._load(names, sources[names[0]])
                advance(1)

    def network(self, config: Mapping[str, Any], dtype: torch.dtype, *, rounds_inputs: bool = True) -> Any:
        """`config` may differ from the model's own in whatever changes no shape."""
        tree = copy.copy(self._tree)
        tree.config = config
        network = PagedNetwork(tree, dtype).network  # which reads a tower's weight only if text reaches it
        shapes = {name: tensor.shape for name, tensor in network.state_dict(keep_vars=True).items()}
        if shapes != {name: tensor.shape for name, tensor in self._skeleton.state_dict(keep_vars=True).items()}:
            raise ValueError("The weights have other shapes under this config.")
        plain = [name for name in shapes if name not in self._packed and not self.outline.in_tower(name)]
        tensors = {name: tensor.to(self.device) for name, tensor in tree.materialize(network, plain).items()}
        for name, packed in self._packed.items():
            if not rounds_inputs:
                packed = replace(packed, matrices=[matrix.without_input_rounding() for matrix in packed.matrices])
            tensors[name] = PackedTensor.of(packed, dtype)
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            module = network.get_submodule(path)
            (module._parameters if leaf in module._parameters else module._buffers)[leaf] = tensor
            if type(module) is torch.nn.Linear and isinstance(tensor, PackedTensor):
                module.forward = partial(_linear, module, tensor.packed.matrices[0])  # type: ignore[method-assign]
        for module in network.modules():
            for leaf, buffer in module._buffers.items():
                if type(buffer) is torch.Tensor and not buffer.is_meta:
                    module._buffers[leaf] = buffer.to(self.device)
        return network

    def _load(self, names: list[str], sources: list[StoredWeight]) -> None:
        if all(map(self._can_pack, sources)) and (packed := self._pack(names, sources)):
            self._packed |= packed
        elif quantized := next((stored.name for stored in sources if self._is_quantized(stored)), None):
            raise TrtkitError(
                f"transformers rearranges {quantized} of {self.name} in a way that its codes cannot follow. "
                "Use --quant none."
            )

    def _can_pack(self, stored: StoredWeight) -> bool:
        if stored.name not in self._model.weights or len(stored.shape) not in (2, 3):
            return False
        if stored.role == "other":  # which may be anything, unless a plain linear layer holds it
            holders = (self._skeleton.get_submodule(name.rpartition(".")[0]) for name in stored.parameters)
            return all(type(module) is torch.nn.Linear for module in holders) or self._is_quantized(stored)
        return stored.role not in ("router", "vector") or self._is_quantized(stored)

    def _is_quantized(self, stored: StoredWeight) -> bool:
        is_matrix = stored.name in self._model.weights and len(stored.shape) > 1
        return is_matrix and self._model.block(stored.name, range(min(2, stored.stack_shape[1])), 0).format.quantized

    def _pack(self, names: list[str], sources: list[StoredWeight]) -> dict[str, PackedParameter] | None:
        """None unless each row of the parameters is one whole stored row."""
        matrices = [(stored, index) for stored in sources for index in range(stored.stack_shape[0])]
        traced = self._trace(names, sources)
        if len(traced) < len(names):
            return None
        packed: dict[str, PackedParameter] = {}
        made: dict[bytes, tuple[list[PackedMatrix], bool]] = {}  # tied parameters share theirs
        for name, origins in traced.items():
            if (key := origins.tobytes()) not in made:
                made[key] = self._matrices(origins, matrices)
            info, (own, quantized) = self.outline.matrices[name], made[key]
            packed[name] = PackedParameter(own, info.shape, info.transposed, quantized, self.device)
        return packed

    def _trace(self, names: list[str], sources: list[StoredWeight]) -> dict[str, NDArray[np.int64]]:
        """[matrices, out, 2]: the stored matrix and the row in it that each row of a parameter comes from."""
        counts = accumulate((stored.stack_shape[0] for stored in sources), initial=0)
        firsts = {stored.name: first for stored, first in zip(sources, counts, strict=False)}
        tree = copy.copy(self._tree)
        # One conversion may make other parameters too, from other tensors.
        tree.read = lambda name: _tracer(tree.weights[name], firsts.get(name, 0))
        try:
            converted = tree.materialize(self._skeleton, names)
        except (RuntimeError, ValueError, IndexError):  # a conversion that cuts or regroups the columns
            return {}
        traced = {}
        for name, tensor in converted.items():
            if not (info := self.outline.matrices.get(name)):
                continue
            wanted = (*info.shape[:-2], info.shape[-1 if info.transposed else -2], _TRACER_WIDTH)
            for rows in (tensor, tensor.mT):  # whether a conversion transposes may depend on the shape
                if rows.shape == wanted and bool((rows[..., 2:] == torch.tensor(_MARKS)).all()):
                    traced[name] = rows[..., :2].reshape(-1, wanted[-2], 2).long().numpy()
        return traced

    def _matrices(
        self, origins: NDArray[np.int64], stored_matrices: list[tuple[StoredWeight, int]]
    ) -> tuple[list[PackedMatrix], bool]:
        """And whether any is quantized."""
        matrices, quantized = [], False
        for numbers, rows in origins.transpose(0, 2, 1):
            parts = []
            for number in np.unique(numbers):
                stored, index = stored_matrices[number]
                weight = self._model.block(stored.name, range(stored.stack_shape[1]), index)
                own_rows = rows[numbers == number]
                is_whole = np.array_equal(own_rows, np.arange(len(weight.values)))
                parts.append(self._part(weight.select(slice(None) if is_whole else own_rows)))
                quantized |= weight.format.quantized
            order = np.argsort(np.argsort(numbers, kind="stable"))
            in_order = bool((np.diff(order) == 1).all())
            matrices.append(PackedMatrix(parts, None if in_order else torch.from_numpy(order).to(self.device)))
        return matrices, quantized

    def _part(self, weight: Weight) -> Part:
        factors = None if weight.input_factors is None else torch.tensor(weight.input_factors, device=self.device)
        rounding = None if weight.input_scale is None else Rounding(weight.format.activations, weight.input_scale)
        return Part(self._make_gemm(without_input_side(weight)), factors, rounding)


def _tracer(stored: StoredWeight, first_matrix: int) -> torch.Tensor:
    count, outputs, _ = stored.stack_shape
    tracer = torch.empty(count, outputs, _TRACER_WIDTH)
    tracer[..., 0], tracer[..., 1] = first_matrix + torch.arange(count)[:, None], torch.arange(outputs)
    tracer[..., 2:] = torch.tensor(_MARKS)
    tracer = tracer.view(*stored.shape[:-2], outputs, _TRACER_WIDTH)
    return tracer.mT if stored.transposed else tracer


def _linear(module: torch.nn.Linear, matrix: PackedMatrix, input: torch.Tensor) -> torch.Tensor:
    """Spares the most common GEMM the way through `PackedTensor`."""
    result, bias = matrix.multiply(input), module.bias
    return result if bias is None else result.add_(bias)
