"""Sees the rows that each matrix multiplies. Stacked experts are no modules, so a hook would not see theirs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from trtkit.convert.module_tree.outline import MatrixParameter

# Hears a parameter's name, which matrix of its stack is meant (0 if it is no stack), and [rows, in].
InputObserver = Callable[[str, int, torch.Tensor], None]

# For each kind of GEMM, which of its arguments are the rows and the weight.
_GEMM_ARGUMENTS = {
    "linear": (0, 1),
    "matmul": (0, 1),
    "__matmul__": (0, 1),
    "mm": (0, 1),
    "bmm": (0, 1),
    "addmm": (1, 2),
}


class MatrixInputs(TorchFunctionMode):
    def __init__(self, matrices: Iterable[tuple[MatrixParameter, torch.Tensor]], observer: InputObserver) -> None:
        super().__init__()
        self._observer = observer
        # The parameters that are cut from one stored tensor share its storage.
        self._by_storage: dict[int, list[tuple[MatrixParameter, torch.Tensor]]] = defaultdict(list)
        for matrix, tensor in matrices:
            self._by_storage[tensor.untyped_storage().data_ptr()].append((matrix, tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        positions = _GEMM_ARGUMENTS.get(getattr(func, "__name__", ""))
        if positions and len(args) > positions[1] and type(args[positions[1]]) is torch.Tensor:
            self._report(args[positions[0]], args[positions[1]])
        return func(*args, **(kwargs or {}))

    def _report(self, rows: torch.Tensor, weight: torch.Tensor) -> None:
        for matrix, tensor in self._by_storage.get(weight.untyped_storage().data_ptr(), ()):
            offset = int(weight.storage_offset() - tensor.storage_offset())
            if not 0 <= offset < tensor.numel():
                continue
            if weight.ndim == tensor.ndim == 3:
                # Llama 4 gives every token to every expert, and zeroes those that are routed elsewhere.
                for expert, own in enumerate(rows):
                    if len(routed := own[own.any(dim=-1)]):
                        self._observer(matrix.name, expert, routed)
            elif rows.numel():
                expert = offset // tensor.stride(0) if tensor.ndim == 3 else 0
                self._observer(matrix.name, expert, rows.reshape(-1, rows.shape[-1]))
