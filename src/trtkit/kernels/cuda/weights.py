"""An engine's weights on the device, laid out for the GPU's kernels."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from trtkit.convert.values import cast, to_torch
from trtkit.errors import TrtkitError
from trtkit.kernels.cuda.gemm.matrix import Matrix
from trtkit.kernels.cuda.gemm.nibbles import Groups, read_records
from trtkit.kernels.cuda.gemm.paths import GEMM_PATHS
from trtkit.kernels.cuda.support import check_cuda_support
from trtkit.kernels.panels import check_packed, unpack, unpack_weight
from trtkit.model.formats import WeightFormat
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo, inventory

# Where each weight goes. Matrices of these roles are multiplied by, and tensors of these kinds are read as they are.
_MATRIX_ROLES = ("attention", "ffn", "router", "head")
_TENSOR_KINDS = ("embedding", "positions", "key_up", "value_up", "router.choice_bias")
_HEAD_NORM_KINDS = ("query_norm", "key_norm", "kv_norm")  # which the KV write applies, without a bias
# An FFN's first GEMM ends in its activation. It takes in the gate of the same input group.
_UP_KINDS = ("ffn.up", "shared.up", "experts.up")
_GATE_KINDS = ("ffn.gate", "shared.gate", "experts.gate")


class Fetched(NamedTuple):
    """A `Weight` on the device, row by row."""

    values: torch.Tensor
    format: WeightFormat
    scales: torch.Tensor | None = None
    input_scale: float | None = None
    groups: Groups | None = None  # of 4-bit codes, which stay packed


@dataclass(frozen=True)
class DeviceWeights:
    infos: Mapping[str, WeightInfo]
    matrices: dict[str, Matrix]  # with their biases; an FFN's up projection includes its gate and its activation
    tensors: dict[str, torch.Tensor]
    norm_biases: dict[str, torch.Tensor]  # by the name of their layer norm

    @property
    def dtype(self) -> torch.dtype:
        """Of activations and the KV cache: the model's own."""
        return self.tensors["embedding"].dtype

    @property
    def device(self) -> torch.device:
        return self.tensors["embedding"].device


def upload(
    spec: ModelSpec, stored: Mapping[str, Weight], device: str, advance: Callable[[float], None]
) -> DeviceWeights:
    """From an engine's packed weights. `advance` hears of each byte moved."""
    check_cuda_support(spec, (weight.format for weight in stored.values()))
    check_packed(spec, stored)

    def fetch(info: WeightInfo) -> Fetched:
        weight = stored[info.name]
        if weight.format.is_block_fp8:
            fetched = _as_floats(weight, info.shape, stored["embedding"].format, device)
        else:
            fetched = fetch_weight(weight, info.shape, device)
        advance(weight.values.nbytes)
        return fetched

    return arrange(spec, fetch, tied_head=stored["head"] is stored["embedding"])


def fetch_weight(packed: Weight, shape: Sequence[int], device: str | torch.device) -> Fetched:
    """Copies an engine's weight as it lies, and reorders it on the device."""
    own, values = packed.format, _tensor(packed.values)
    if GEMM_PATHS[own].element == "e4m3":
        values = values.view(torch.uint8)
    values, scales = values.to(device), None if packed.scales is None else _tensor(packed.scales).to(device)
    if own.bits > 4:
        return Fetched(unpack(values, shape).contiguous(), own, scales, packed.input_scale)
    assert scales is not None
    codes, scales, groups = read_records(values, scales, own, shape[-1])
    return Fetched(codes, own, scales, packed.input_scale, groups)


def _as_floats(packed: Weight, shape: Sequence[int], floats: WeightFormat, device: str) -> Fetched:
    matrices = (unpack_weight(packed, shape, matrix=index) for index in range(math.prod(shape[:-2])))
    on_device = [_tensor(cast(matrix.dequantized(), floats.dtype)).to(device) for matrix in matrices]
    return Fetched(torch.stack(on_device).view(*shape), floats)


def arrange(spec: ModelSpec, fetch: Callable[[WeightInfo], Fetched], tied_head: bool) -> DeviceWeights:
    """Gives every weight of the inventory its place. One that has none is an error."""
    infos = inventory(spec)
    unplaced = dict(infos)
    biases = {info.bias_of.name: info for info in infos.values() if info.bias_of}
    gates = {info.input_group: info for info in infos.values() if info.kind in _GATE_KINDS}

    def take(info: WeightInfo) -> Fetched:
        del unplaced[info.name]
        return fetch(info)

    embedding = take(infos["embedding"])
    weights = DeviceWeights(infos, {}, {"embedding": embedding.values}, {})
    if tied_head:
        weights.matrices[unplaced.pop("head").name] = Matrix(embedding.values, embedding.format)

    def matrix(info: WeightInfo) -> Matrix:
        parts, activation = [info], ""
        if info.kind in _UP_KINDS:
            assert info.layer is not None
            activation = spec.ffn(info.layer).activation
            if info.input_group in gates:
                parts = [gates[info.input_group], info]
        takes_bias = info.role in ("attention", "ffn") and not info.routed
        part_biases = [take(biases[part.name]).values for part in parts if takes_bias and part.name in biases]
        return _fused(info, [take(part) for part in parts], part_biases, activation, embedding)

    for name, info in infos.items():
        if name not in unplaced or info.kind in _GATE_KINDS:
            continue
        if info.role in _MATRIX_ROLES:
            weights.matrices[name] = matrix(info)
        elif info.kind in _TENSOR_KINDS or info.kind in _HEAD_NORM_KINDS:
            weights.tensors[name] = take(info).values
        elif info.role == "norm":
            weights.tensors[name] = take(info).values
            if name in biases:
                weights.norm_biases[name] = take(biases[name]).values
    if unplaced:
        raise TrtkitError(f"No GPU kernel reads the weight {next(iter(unplaced))}. Try --device cpu.")
    return weights


def _fused(
    info: WeightInfo, parts: Sequence[Fetched], biases: Sequence[torch.Tensor], activation: str, embedding: Fetched
) -> Matrix:
    """One matrix, or a gate and its up projection. Floats take the embedding's type, which activations have too."""
    dtype, gated = embedding.values.dtype, len(parts) > 1
    formats = {part.format if part.format.quantized else embedding.format for part in parts}
    if len(formats) > 1:
        raise TrtkitError(f"The GPU's kernels need {info.name} in the same format as its gate. Try --device cpu.")
    [weight_format] = formats

    bias = torch.cat([part.to(dtype) for part in biases]) if biases else None
    if not weight_format.quantized:
        values = torch.cat([part.values for part in parts], -2)
        return Matrix(values.to(dtype), weight_format, None, bias, activation, gated)
    return quantized_matrix(parts, bias, activation)


def quantized_matrix(parts: Sequence[Fetched], bias: torch.Tensor | None = None, activation: str = "") -> Matrix:
    """From one weight, or from a gate and its up projection in one format."""
    first, values = parts[0], torch.cat([part.values for part in parts], -2)
    scales = torch.cat([part.scales for part in parts if part.scales is not None], -1)
    if groups := first.groups:
        each = [part.groups for part in parts if part.groups]
        zero_points = [own.zero_points for own in each if own.zero_points is not None]
        groups = groups._replace(
            scales=torch.cat([own.scales for own in each], -2),
            zero_points=torch.cat(zero_points, -2) if zero_points else None,
        )
    return Matrix(values, first.format, scales, bias, activation, len(parts) > 1, first.input_scale, groups)


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only copied from
        return to_torch(array)
