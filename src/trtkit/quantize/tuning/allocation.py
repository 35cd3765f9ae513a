"""Which parts get more bits: those where a wider format removes the most KL for each byte that it adds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from trtkit.model.formats import FLOAT_FORMATS, WeightFormat
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo

Costs = dict[tuple[str, WeightFormat], float]  # the KL, by part and format. What is not listed costs nothing


@dataclass(frozen=True)
class Upgrade:
    """One part's step to its next wider format."""

    weights: tuple[WeightInfo, ...]
    format: WeightFormat
    extra_bytes: int
    saved_kl: float

    @property
    def part_name(self) -> str:
        return self.weights[0].part_name


def ladder(recipe: Recipe, weight: WeightInfo) -> list[WeightFormat]:
    """The quantized formats that a weight may have, the narrowest first."""
    own = recipe.quantized_format_of(weight)
    return [] if own is None else list(dict.fromkeys([own, own.wider]))


def ranked_upgrades(recipe: Recipe, weights: Iterable[WeightInfo], dtype: str, costs: Costs) -> list[Upgrade]:
    """The best first, and each part's in their order. All of them together leave one part quantized."""
    parts: dict[str, list[WeightInfo]] = defaultdict(list)
    for weight in weights:
        if recipe.covers(weight) and weight.role != "head":
            parts[weight.part_name].append(weight)
    # Where experts have FP4 inputs, TensorRT-LLM's PyTorch backend takes no second quantized format.
    rungs = 1 if recipe.scales_inputs and any(members[0].routed for members in parts.values()) else None
    ranked: list[tuple[float, Upgrade]] = []
    for name, members in parts.items():
        worth = math.inf
        for narrow, wide in pairwise([*ladder(recipe, members[0])[:rungs], FLOAT_FORMATS[dtype]]):
            extra_bytes = sum(wide.nbytes(weight.shape) - narrow.nbytes(weight.shape) for weight in members)
            saved_kl = costs.get((name, narrow), 0) - costs.get((name, wide), 0)
            worth = min(worth, saved_kl / max(extra_bytes, 1))
            ranked.append((worth, Upgrade(tuple(members), wide, extra_bytes, saved_kl)))
    return [upgrade for _, upgrade in sorted(ranked, key=lambda entry: -entry[0])][:-1]


def within_budget(ranking: Sequence[Upgrade], room: float) -> list[Upgrade]:
    """`room` is in bytes. Where a large part does not fit, smaller ones further down still may."""
    chosen, stuck = [], set[str]()
    for upgrade in ranking:
        if upgrade.part_name in stuck or upgrade.extra_bytes > room:
            stuck.add(upgrade.part_name)
        else:
            chosen.append(upgrade)
            room -= upgrade.extra_bytes
    return chosen


def upgraded(recipe: Recipe, upgrades: Iterable[Upgrade]) -> Recipe:
    return recipe.with_formats({weight: upgrade.format for upgrade in upgrades for weight in upgrade.weights})
