"""transformers' own rules for turning the tensors of released files into a model's parameters."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trtkit.convert.module_tree.skeleton import IS_TRANSFORMERS_4
from trtkit.convert.tensor_names import plain_name

# Operations that only rearrange a matrix's rows or columns, or stack matrices.
_REARRANGING = frozenset(
    {"Chunk", "Concatenate", "Interleave", "MergeModulelist", "PermuteForRope", "Split", "Transpose"}
    | {"ErnieFuseAndSplitTextVisionExperts", "Force16BytesAlignment"}
    | {"Inkling2LoopDequantizeExperts"}  # passes floats through, and codes are refused
)


@dataclass
class Conversion:
    """Some tensors of the files, and how they become one parameter or more."""

    target: str  # the first parameter that it makes
    rule: Any = None  # a `WeightConverter`, or None for a tensor that is at most renamed
    sources: dict[str, list[str]] = field(default_factory=dict)  # names in the files, by the pattern that they match

    @property
    def names(self) -> list[str]:
        return [name for names in self.sources.values() for name in names]

    @property
    def only_rearranges(self) -> bool:
        return all(type(operation).__name__ in _REARRANGING for operation in self._operations)

    def transposes(self, stored_shape: tuple[int, ...], shape: tuple[int, ...]) -> bool:
        flips = [
            not (getattr(operation, "check_dims", False) and stored_shape == shape)
            for operation in self._operations
            if type(operation).__name__ == "Transpose"
        ]
        return sum(flips) % 2 == 1

    def apply(self, network: Any, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.rule is None:
            return {self.target: read(self.names[0])}
        rule = copy.deepcopy(self.rule)  # it collects the tensors in itself
        for pattern, names in self.sources.items():
            for name in names:
                rule.add_tensor(self.target, name, pattern, lambda name=name: read(name))
        made = rule.convert(self.target, model=network, config=network.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}

    @property
    def _operations(self) -> list[Any]:
        return [] if self.rule is None else list(self.rule.operations)


class NameRules:
    def __init__(self, network: Any, expected: Mapping[str, torch.Tensor]) -> None:
        self._network, self._expected, self._prefix = network, expected, network.base_model_prefix
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if not IS_TRANSFORMERS_4:
            from transformers.conversion_mapping import get_model_conversion_mapping

            for rule in get_model_conversion_mapping(network):
                (self._converters if hasattr(rule, "operations") else self._renamings).append(rule)

    def group(self, names: Iterable[str]) -> tuple[list[Conversion], dict[str, str]]:
        """The conversions, and the names that none takes, each with the name that it would have in the model."""
        conversions: dict[str, Conversion] = {}
        unmatched = {}
        for name in sorted(names, key=_natural_order):
            target, rule, pattern = self._match(name)
            if target in self._expected:
                conversions.setdefault(target, Conversion(target, rule)).sources.setdefault(pattern, []).append(name)
            else:
                unmatched[name] = target
        return list(conversions.values()), unmatched

    def released_names(self, parameters: Iterable[str]) -> list[str]:
        """The names under which `save_pretrained` would store these."""
        if IS_TRANSFORMERS_4:
            return list(parameters)
        from transformers.core_model_loading import revert_weight_conversion

        return list(revert_weight_conversion(self._network, {name: self._expected[name] for name in parameters}))

    def _match(self, name: str) -> tuple[str, Any, str]:
        """As transformers matches it or, failing that, without the prefixes of training wrappers."""
        first = self._renamed(name)
        if self._in_model(first[0]):
            return self._in_model(first[0]), first[1], first[2]
        if self._in_model(name):
            return self._in_model(name), None, ""
        plain = plain_name(name.removeprefix("thinker."))
        for prefix in ("", f"{self._prefix}.", "model.", "model.language_model.", "language_model.model."):
            target, rule, pattern = self._renamed(prefix + plain)
            if self._in_model(target):
                return self._in_model(target), rule, pattern
        return first

    def _renamed(self, name: str) -> tuple[str, Any, str]:
        if IS_TRANSFORMERS_4:
            for pattern, replacement in self._network._checkpoint_conversion_mapping.items():
                name, count = re.subn(pattern, replacement, name)
                if count:
                    break
        for renaming in self._renamings:
            name, _ = renaming.rename_source_key(name)
        for converter in self._converters:
            target, pattern = converter.rename_source_key(name)
            if pattern is not None:
                return target, converter, pattern
        return name, None, ""

    def _in_model(self, name: str) -> str:
        """With the base model's prefix added or dropped, as it needs; empty if the model has no such tensor."""
        spellings = (name, name.removeprefix(f"{self._prefix}."), f"{self._prefix}.{name}")
        return next((spelling for spelling in spellings if spelling in self._expected), "")


def _natural_order(name: str) -> list[str | int]:
    """Experts are stacked in this order, so 10 must follow 9."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"([0-9]+)", name))]
