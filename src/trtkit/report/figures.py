"""A candidate's headline figures, from what was found at each position."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.measure.divergence import mean_and_error, perplexity
from trtkit.model.costs import model_bytes, stored_bytes
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory
from trtkit.report import examples
from trtkit.report.candidates import CandidateModel
from trtkit.report.findings import BY_LAYER, Candidate, Histogram, Span
from trtkit.report.settings import differences
from trtkit.report.source_run import SourceRun
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.manifest import Manifest
from trtkit.storage.source import weight_files

_BIN_EDGES = np.logspace(-8, 2, 41)
_FIRST_SPAN = 8  # positions
_SHORT_REMAINDER = 1.25  # times a span's last position


def memory_bytes(manifest: Manifest, weights: Mapping[str, WeightInfo]) -> int:
    if isinstance(manifest.spec, ModelSpec):
        return model_bytes(manifest.spec, manifest.dtype, manifest.recipe)
    return sum(stored_bytes(weight, manifest.dtype, manifest.recipe) for weight in weights.values())


def disk_bytes(folder: Path) -> int:
    """A Hugging Face folder may hold its weights in several forms, of which only one counts."""
    return sum(file.stat().st_size for file in weight_files(folder) or folder.rglob("*") if file.is_file())


def by_position(positions: NDArray[Any]) -> list[Span]:
    """Each span is as long as all those before it. The last takes in a short remainder, whose mean would be noise."""
    numbers, spans, first, last = positions["position"] + 1, [], 1, _FIRST_SPAN
    while first <= numbers.max():
        if numbers.max() < _SHORT_REMAINDER * last:
            last = int(numbers.max())
        if (within := (first <= numbers) & (numbers <= last)).any():
            spans.append(Span(first, last, float(positions["kl"][within].mean())))
        first, last = last + 1, 2 * last
    return spans


def summary(
    given: CandidateModel,
    manifest: Manifest,
    weights: Mapping[str, WeightInfo],
    folder: Path,
    windows: Sequence[NDArray[Any]],
    source: SourceRun,
    tokenizer: Tokenizer | None,
) -> Candidate:
    positions = np.concatenate(windows)
    kl, choices = positions["kl"], positions["choice"]
    if isinstance(manifest.spec, ModelSpec):
        weights = inventory(manifest.spec)
    mean, error = mean_and_error(window["kl"] for window in windows)
    counts, _ = np.histogram(kl.clip(_BIN_EDGES[0], _BIN_EDGES[-1]), _BIN_EDGES)
    faults = list(map(str, differences(source.model.manifest, manifest)))
    faults += [f"{name} has changed since it was written" for name in given.changed]
    if broken := np.count_nonzero(positions["is_broken"]):
        faults.append(f"the logits are NaN or infinite at {broken:,} of {positions.size:,} positions")
    return Candidate(
        name=given.name,
        model=given.source.name,
        recipe=str(manifest.recipe),
        backend=BY_LAYER,
        device="cpu",
        bytes=memory_bytes(manifest, weights),
        disk_bytes=disk_bytes(folder),
        perplexity=perplexity(positions["nll"][..., 1]),
        kl_mean=mean,
        kl_standard_error=error,
        kl_median=float(np.median(kl)),
        kl_p99=float(np.percentile(kl, 99)),
        kl_max=float(kl.max()),
        top1_agreement=float(np.mean(choices[..., 0] == choices[..., 1])),
        top5_agreement=float(positions["shared_top"].mean()),
        kl_histogram=Histogram(_BIN_EDGES.tolist(), counts.tolist()),
        kl_by_position=by_position(positions),
        moved=examples.most_moved(positions, source.windows, tokenizer),
        faults=faults,
        imported=manifest.recipe.imported_format is not None,
        bits=manifest.recipe.mean_bits(weights.values(), manifest.dtype),
    )
