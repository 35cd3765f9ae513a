"""bfloat16 arithmetic at the speed of float32, on processors that have no instructions for it."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_GEMMS = {torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm, torch.ops.aten.baddbmm}
_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


class WidenedGemms(TorchDispatchMode):
    """A bfloat16 GEMM sums in float32 and rounds once, so a float32 GEMM of the same values gives its result."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _GEMMS and not func._schema.is_mutable and args[-1].dtype == torch.bfloat16:
            return func(*_widened(args), **kwargs or {}).bfloat16()
        if func.overloadpacket is _ATTENTION and args[0].dtype == torch.bfloat16:
            output, sums = func(*_widened(args), **_widened(kwargs or {}))
            return output.bfloat16(), sums
        return func(*args, **kwargs or {})


def _widened(arguments: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, arguments)
