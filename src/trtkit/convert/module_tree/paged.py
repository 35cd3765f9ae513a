"""transformers' model, with only those weights in memory that have been used since they were last dropped."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from trtkit.convert.module_tree.model import TreeWeights
from trtkit.convert.module_tree.outline import is_inside
from trtkit.convert.module_tree.skeleton import build_skeleton, compute_buffers
from trtkit.errors import TrtkitError


class _Unloaded(torch.Tensor):
    """Has a weight's shape, type and device, and loads it when an operation reads it.

    A tensor on the meta device would not do: models put their inputs on their weights' device.
    """

    load: Callable[[], torch.Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise TrtkitError("This model changes its weights as it runs, so it cannot be run a layer at a time.")
        args, kwargs = tree_map_only(cls, lambda weight: weight.load(), (args, kwargs or {}))
        return func(*args, **kwargs)


class PagedNetwork:
    """`network` can be called at any time. Towers are never read, as text does not reach them."""

    def __init__(self, weights: TreeWeights, dtype: torch.dtype = torch.float32, device: str = "cpu") -> None:
        self._weights, self.device = weights, torch.empty(0, device=device).device  # with a GPU's index
        self.network = build_skeleton(weights.config, weights.name, dtype)
        compute_buffers(self.network)
        for name, buffer in list(self.network.named_buffers(remove_duplicate=False)):
            if not buffer.is_meta:
                self._set(name, buffer.to(self.device))
        self.loaded: dict[str, torch.Tensor] = {}
        self._unloaded: dict[str, _Unloaded] = {}
        for name, tensor in self.network.state_dict(keep_vars=True).items():
            if tensor.is_meta or weights.has(name):
                unloaded = _Unloaded._make_wrapper_subclass(
                    _Unloaded, tensor.shape, dtype=tensor.dtype, device=self.device
                )
                unloaded.load = partial(self.tensor, name)
                self._unloaded[name] = unloaded
                self._set(name, unloaded)

    def load(self, module: str) -> None:
        """All of a module at once, so that a stored tensor that makes several parameters is read once."""
        self._load(name for name in self._unloaded if is_inside(name, (module,)))

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self.loaded:
            self._load([name])
        return self.loaded[name]

    def drop(self) -> None:
        for name in self.loaded:
            self._set(name, self._unloaded[name])
        self.loaded.clear()

    def _load(self, names: Iterable[str]) -> None:
        wanted = [name for name in names if name not in self.loaded]
        for name, tensor in self._weights.materialize(self.network, wanted).items():
            self.loaded[name] = tensor.to(self.device)
            self._set(name, self.loaded[name])

    def _set(self, name: str, tensor: torch.Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        module = self.network.get_submodule(path)
        (module._parameters if leaf in module._parameters else module._buffers)[leaf] = tensor
