"""Calls transformers' forward pass, whose arguments differ from model to model and from release to release."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import transformers

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # a model that takes several prefers the first

# Who makes a request's cache: the forward pass, the hook that `generate` calls before it, or the caller.
CacheMaker = Literal["forward", "prepare_inputs", "caller"]


@dataclass(frozen=True)
class Convention:
    """What a model must be given to carry on from its cache."""

    positions: bool = True
    mask: bool = False  # also where nothing is padded
    cache_maker: CacheMaker = "forward"
    masks_padding: bool = True  # a cache of recurrent states alone has none


class ModelCalls:
    def __init__(self, network: Any, head: str, device: torch.device) -> None:
        self.network, self.device = network, device
        self._arguments = inspect.signature(network.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._arguments), "past_key_values")
        self._last = 1
        network.get_submodule(head.removesuffix(".weight")).register_forward_pre_hook(self._keep_last)

    def uncached(self, tokens: Sequence[int], last: int) -> torch.Tensor:
        """[last, vocabulary], in the plainest call that there is."""
        # transformers 4 shares KV between layers only through a cache.
        use_cache = bool(getattr(self.network.config.get_text_config(decoder=True), "num_kv_shared_layers", 0))
        self._last = last
        output = self.network(input_ids=torch.tensor([tokens], device=self.device), use_cache=use_cache)
        logits: torch.Tensor = output.logits[0, -last:]
        return logits

    def cached(
        self, convention: Convention, tokens: list[list[int]], cache: Any, starts: Sequence[int], last: int
    ) -> tuple[torch.Tensor, Any]:
        """[rows, last, vocabulary], and the cache with the tokens in it. Rows are padded on the left.

        `starts` has the position of each row's first token, which is negative if the row begins with padding.
        """
        ids, cached = torch.tensor(tokens, device=self.device), max(starts)
        count, is_padded = ids.shape[1], convention.masks_padding and min(starts) < cached
        arguments: dict[str, Any] = {"input_ids": ids, "use_cache": True}
        first = torch.tensor(starts, device=self.device)[:, None]
        if convention.positions and "deprecated_arguments" not in self._arguments:  # BLOOM would warn of them
            arguments["position_ids"] = (first + torch.arange(count, device=self.device)).clamp_(min=0)
        if convention.mask or is_padded:
            arguments["attention_mask"] = (torch.arange(cached + count, device=self.device) >= cached - first).long()
        if "cache_position" in self._arguments:
            arguments["cache_position"] = torch.arange(cached, cached + count, device=self.device)
        if cache is None:
            cache = self._new_cache(convention.cache_maker, arguments)
        self._last = last
        output = self.network(**arguments, **{self._cache_name: cache})
        returned = next((own for name in _CACHE_NAMES if (own := getattr(output, name, None)) is not None), cache)
        return output.logits[:, -last:], returned

    def _new_cache(self, maker: CacheMaker, arguments: dict[str, Any]) -> Any:
        if maker == "prepare_inputs":
            return self.network.prepare_inputs_for_generation(**arguments).get(self._cache_name)
        return transformers.DynamicCache(config=self.network.config) if maker == "caller" else None

    def _keep_last(self, head: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Not every model has `logits_to_keep`."""
        is_longer = args and args[0].ndim == 3 and args[0].shape[1] > self._last
        return (args[0][:, -self._last :], *args[1:]) if is_longer else None
