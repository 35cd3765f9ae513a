"""Which parts to keep as floats: those that remove the most divergence for each byte that they add."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trtkit.measure.ablation import Ablation
from trtkit.measure.corpus import Windows
from trtkit.model.recipe import Recipe
from trtkit.model.weights import WeightInfo, inventory
from trtkit.progress import counted
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.manifest import Manifest

GROWTH = 1 / 15  # of the FFN's bytes: about what a scale for every 32 weights would cost
# Windows and their lengths. Every part is tried on the first sample, and the costliest again on the second.
_SCREEN, _CLOSER_LOOK = (4, 64), (4, 256)
_CLOSER_FRACTION = 1 / 5


@dataclass(frozen=True)
class FfnPart:
    """The weights of one `WeightInfo.part`, which are quantized or kept together."""

    name: str
    weights: tuple[str, ...]
    bytes: int  # quantized
    extra_bytes: int  # as floats


def parts(quantized: Manifest) -> list[FfnPart]:
    members: dict[str, list[WeightInfo]] = defaultdict(list)
    for weight in inventory(quantized.spec).values():
        if name := weight.part:
            members[name].append(weight)
    found = []
    for name, weights in members.items():
        codes = sum(quantized.recipe.format_of(weight, quantized.dtype).nbytes(weight.shape) for weight in weights)
        floats = sum(Recipe().format_of(weight, quantized.dtype).nbytes(weight.shape) for weight in weights)
        found.append(FfnPart(name, tuple(weight.name for weight in weights), codes, floats - codes))
    return found


def ranked_parts(unquantized: EngineFolder, quantized: EngineFolder, windows: Windows) -> list[FfnPart]:
    """The most worth keeping first."""

    def ranked(tried: list[FfnPart], count: int, length: int, description: str) -> list[FfnPart]:
        # A model's own windows are raw text and chat in turn, and an odd stride takes both.
        stride = max(len(windows) // count - 1, 1) | 1
        sample = [window[:length] for window in windows[::stride][:count]]
        ablation = Ablation(unquantized, sample)
        costs = {part: ablation.kl(quantized, part.weights).mean() for part in counted(tried, description, len(tried))}
        return sorted(tried, key=lambda part: -costs[part] / max(part.extra_bytes, 1))

    screened = ranked(parts(quantized.manifest), *_SCREEN, "Trying each part alone")
    closer = round(len(screened) * _CLOSER_FRACTION)
    return ranked(screened[:closer], *_CLOSER_LOOK, "Trying the costliest again") + screened[closer:]


def within_budget(ranking: Sequence[FfnPart]) -> list[FfnPart]:
    room, kept = GROWTH * sum(part.bytes for part in ranking), []
    for part in ranking:
        if part.extra_bytes <= room:
            kept.append(part)
            room -= part.extra_bytes
    return kept


def fewest(ranking: Sequence[FfnPart], suffices: Callable[[Sequence[FfnPart]], bool]) -> Sequence[FfnPart]:
    """The shortest prefix of `ranking` that suffices, as all of it must. A smaller part may replace its last."""
    too_few, enough = -1, len(ranking)
    while enough - too_few > 1:
        # Most limits need only a few parts, so the search doubles from below before it halves.
        count = min((too_few + enough) // 2, 2 * too_few + 2)
        too_few, enough = (too_few, count) if suffices(ranking[:count]) else (count, enough)
    kept = ranking[:enough]
    smaller = next((part for part in ranking[enough:] if kept and part.extra_bytes < kept[-1].extra_bytes), None)
    return [*kept[:-1], smaller] if smaller and suffices([*kept[:-1], smaller]) else kept
