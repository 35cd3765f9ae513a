"""Sees, and may change, what goes through a layer's GEMMs. Stacked experts are no modules, so hooks would miss them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trtkit.convert.module_tree.outline import MatrixParameter

# For each kind of GEMM, which of its arguments are the rows and the weight.
_GEMM_ARGUMENTS = {
    "linear": (0, 1),
    "matmul": (0, 1),
    "__matmul__": (0, 1),
    "mm": (0, 1),
    "bmm": (0, 1),
    "addmm": (1, 2),
}


@dataclass(frozen=True)
class Taps:
    """The first three are given a parameter's name, which matrix of its stack is meant (or 0), and [rows, in]."""

    inputs: Callable[[str, int, torch.Tensor], object] | None = None
    rounding: Callable[[str, int, torch.Tensor], torch.Tensor] | None = None  # gives the rows to multiply instead
    gradients: Callable[[str, int, torch.Tensor, torch.Tensor], object] | None = None  # with the output's, [rows, out]
    kv: Callable[[torch.Tensor], torch.Tensor] | None = None  # from keys or values to those that attention reads


NO_TAPS = Taps()


@contextmanager
def tapped(network: Any, matrices: Iterable[tuple[MatrixParameter, torch.Tensor]], taps: Taps) -> Iterator[None]:
    with ExitStack() as stack:
        if taps != NO_TAPS:
            listed = list(matrices)
            mode = _Interceptor(listed, taps)
            # Recurrent mixers multiply 4-D tensors too, so only what happens inside attention counts as the cache.
            for path in {_holder(x.name) for x, _ in listed if x.role == "attention" and taps.kv}:
                attention = network.get_submodule(path)
                stack.enter_context(attention.register_forward_pre_hook(partial(mode.count_attention, 1)))
                stack.enter_context(attention.register_forward_hook(partial(mode.count_attention, -1)))
            stack.enter_context(mode)
        yield


def _holder(parameter: str) -> str:
    """The module around a projection."""
    return parameter.removesuffix(".weight").removesuffix(".linear").rpartition(".")[0]


class _Interceptor(TorchFunctionMode):
    def __init__(self, matrices: Iterable[tuple[MatrixParameter, torch.Tensor]], taps: Taps) -> None:
        super().__init__()
        self._taps, self._attention_depth = taps, 0
        # The parameters that are cut from one stored tensor share its storage.
        self._by_storage: dict[int, list[tuple[MatrixParameter, torch.Tensor]]] = defaultdict(list)
        for matrix, tensor in matrices:
            self._by_storage[tensor.untyped_storage().data_ptr()].append((matrix, tensor))

    def count_attention(self, step: int, *_: Any) -> None:
        self._attention_depth += step

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        positions = _GEMM_ARGUMENTS.get(name)
        if positions and len(args) > positions[1] and type(weight := args[positions[1]]) is torch.Tensor:
            if found := list(self._matrices(args[positions[0]], weight)):
                return self._gemm(partial(func, **kwargs), list(args), positions[0], found)
            if self._taps.kv and self._attention_depth and weight.ndim == 4:  # eager attention
                return func(args[0], self._taps.kv(weight), **kwargs)
        if self._taps.kv and self._attention_depth and name == "scaled_dot_product_attention" and len(args) >= 3:
            return func(args[0], self._taps.kv(args[1]), self._taps.kv(args[2]), *args[3:], **kwargs)
        return func(*args, **kwargs)

    def _matrices(self, rows: torch.Tensor, weight: torch.Tensor) -> Iterator[tuple[str, int, Any]]:
        """Those that this GEMM multiplies by, each with the index of its own rows."""
        for matrix, tensor in self._by_storage.get(weight.untyped_storage().data_ptr(), ()):
            offset = int(weight.storage_offset() - tensor.storage_offset())
            if not 0 <= offset < tensor.numel():
                continue
            if weight.ndim == tensor.ndim == 3 and rows.shape[:-2] == weight.shape[:1]:
                # Llama 4 gives every token to every expert, and zeroes those that are routed elsewhere.
                for expert, own in enumerate(rows):
                    if (is_routed := own.any(dim=-1)).any():
                        yield matrix.name, expert, (expert, is_routed)
            elif rows.numel():
                yield matrix.name, offset // tensor.stride(0) if tensor.ndim == 3 else 0, ...

    def _gemm(self, gemm: Any, args: list[Any], position: int, found: list[tuple[str, int, Any]]) -> torch.Tensor:
        taps, given = self._taps, args[position]
        inputs = [(name, expert, index, _rows(given.detach(), index)) for name, expert, index in found]
        for name, expert, index, rows in inputs:
            if taps.inputs:
                taps.inputs(name, expert, rows)
            if taps.rounding and (rounded := taps.rounding(name, expert, rows)) is not rows:
                if args[position] is given:
                    args[position] = given.clone()
                args[position][index] = rounded.view(given.shape) if index is ... else rounded
        output: torch.Tensor = gemm(*args)
        if (hear := taps.gradients) and output.requires_grad:

            def report(gradient: torch.Tensor) -> None:
                for name, expert, index, rows in inputs:
                    hear(name, expert, rows, _rows(gradient, index))

            output.register_hook(report)
        return output


def _rows(tensor: torch.Tensor, index: Any) -> torch.Tensor:
    return tensor[index].reshape(-1, tensor.shape[-1])
