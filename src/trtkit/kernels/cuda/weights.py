"""An engine's weights on the device, laid out for the GPU's kernels."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from trtkit.convert.values import to_torch
from trtkit.kernels.cuda.gemm.matrix import Matrix
from trtkit.kernels.panels import check_packed, unpack
from trtkit.model.formats import FLOAT8
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight, WeightInfo, inventory


class Fetched(NamedTuple):
    """A `Weight` on the device, unpacked."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    input_scale: float | None = None


@dataclass(frozen=True)
class DeviceWeights:
    matrices: dict[str, Matrix]  # an FFN's `.up` includes its gate and its activation
    tensors: dict[str, torch.Tensor]

    @property
    def dtype(self) -> torch.dtype:
        """Of activations and the KV cache: the model's own."""
        return self.tensors["embedding"].dtype

    @property
    def device(self) -> torch.device:
        return self.tensors["embedding"].device


def arrange(spec: ModelSpec, fetch: Callable[[WeightInfo], Fetched], shares_head: bool) -> DeviceWeights:
    infos = inventory(spec)
    tensors = {"embedding": fetch(infos["embedding"]).values}
    dtype = tensors["embedding"].dtype
    matrices = {"head": Matrix(tensors["embedding"])} if shares_head else {}
    for name, info in infos.items():
        if name in tensors or name in matrices or name.endswith(".gate"):
            continue
        if info.role not in ("attention", "ffn", "router", "head"):
            tensors[name] = fetch(info).values
            continue
        is_up = name.endswith(".up")
        gated = is_up and spec.gated
        names = [name.removesuffix("up") + "gate", name] if gated else [name]
        values, scales, input_scales = zip(*(fetch(infos[part]) for part in names), strict=True)
        biases = [fetch(infos[f"{part}.bias"]).values.to(dtype) for part in names if f"{part}.bias" in infos]
        quantized = scales[0] is not None
        matrices[name] = Matrix(
            torch.cat(values, -2) if quantized else torch.cat(values, -2).to(dtype),
            torch.cat(scales, -1) if quantized else None,
            torch.cat(biases) if biases else None,
            spec.activation if is_up else "",
            gated,
            input_scales[0],
        )
    return DeviceWeights(matrices, tensors)


def upload(
    spec: ModelSpec, stored: Mapping[str, Weight], device: str, advance: Callable[[float], None]
) -> DeviceWeights:
    """From an engine's packed weights. `advance` hears of each byte moved."""
    check_packed(spec, stored)

    def fetch(info: WeightInfo) -> Fetched:
        weight = stored[info.name]
        values = unpack(_tensor(weight.values).to(device), info.shape).contiguous()
        advance(weight.values.nbytes)
        return Fetched(values, None if weight.scales is None else _tensor(weight.scales).to(device), weight.input_scale)

    return arrange(spec, fetch, shares_head=stored["head"] is stored["embedding"])


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # it is only copied from
        tensor = to_torch(array)
    return tensor.view(torch.uint8) if array.dtype == FLOAT8 else tensor
