"""The geometry of the report's plots. The page's template draws them, and escapes their text."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from trtkit.measure.divergence import figure
from trtkit.report.document import Report, has_blame, megabytes, scale
from trtkit.report.findings import Candidate

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 28, 14, 42
_HEIGHT = 270
_WIDE, _NARROW = 1000, 490
_LEAST_KL = 1e-8  # where a logarithmic axis puts zero
_LINEAR_RANGE = 20  # the ratio up to which the smallest value still shows on a linear axis


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: dict[float, str]
    is_log: bool = False

    def fraction(self, value: float) -> float:
        scale: Callable[[float], float] = math.log if self.is_log else float
        return (scale(max(value, self.low)) - scale(self.low)) / (scale(self.high) - scale(self.low))


@dataclass(frozen=True)
class Mark:
    series: int | None  # the candidate's number, or None for the source
    tip: str
    points: Sequence[tuple[float, float]]  # one is a dot, two are the corners of a bar, and more are an outline
    is_line: bool = False  # whatever their number


@dataclass(frozen=True)
class Plot:
    title: str
    width: int
    x_axis: Axis
    y_axis: Axis
    marks: list[Mark]
    limit: float | None = None  # drawn as a level line
    height: int = _HEIGHT

    def x(self, value: float) -> float:
        return round(_LEFT + self.x_axis.fraction(value) * (self.width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(self.height - _BOTTOM - self.y_axis.fraction(value) * (self.height - _TOP - _BOTTOM), 1)


def plots(report: Report) -> list[Plot]:
    blamed = any(has_blame(candidate) and candidate.layers for candidate in report.candidates)
    by_layer = [_by_layer(report.candidates)] if blamed else []
    return [*by_layer, _by_position(report.candidates), _distribution(report), _against_size(report)]


def scale_axis(report: Report) -> Axis:
    return _log_axis("Mean KL", [kl / share for _, kl, _ in scale(report) for share in (1, 2)])  # no bar is a sliver


def _by_position(candidates: Sequence[Candidate]) -> Plot:
    marks = []
    for series, candidate in enumerate(candidates):
        steps = [(x, span.kl_mean) for span in candidate.kl_by_position for x in (span.first, span.last + 1)]
        marks.append(Mark(series, candidate.name, steps, is_line=True))
    xs, ys = zip(*(point for mark in marks for point in mark.points), strict=True)
    ticks = {float(2**power): f"{2**power:,}" for power in range(max(xs).bit_length()) if 2**power >= min(xs) - 1}
    x_axis = Axis("Position in the window", min(xs), max(xs), ticks, is_log=True)
    return Plot("KL by position", _WIDE, x_axis, _log_axis("Mean KL", ys), marks)


def _by_layer(candidates: Sequence[Candidate]) -> Plot:
    count, width = max(len(candidate.layers) for candidate in candidates), 0.8 / len(candidates)
    # Logarithmic, so that a good candidate stays readable beside a bad one.
    y_axis = _log_axis("KL of the layer alone", [layer.kl for x in candidates for layer in x.layers if layer.kl])
    marks = []
    for series, candidate in enumerate(candidates):
        for layer in candidate.layers:
            left = (layer.index or 0) - 0.4 + series * width
            tip = f"{candidate.name}, {layer.name}: KL {figure(layer.kl)}, {layer.share:.1%}"
            marks.append(Mark(series, tip, [(left, layer.kl), (left + width, 0)]))
    ticks = {float(index): str(index) for index in range(0, count, math.ceil(count / 40))}
    return Plot("KL by layer", _WIDE, Axis("Layer", -0.6, count - 0.4, ticks), y_axis, marks)


def _distribution(report: Report) -> Plot:
    marks = []
    for series, candidate in enumerate(report.candidates):
        bins = list(zip(pairwise(candidate.kl_histogram.edges), candidate.kl_histogram.counts, strict=True))
        filled = [index for index, (_, count) in enumerate(bins) if count]
        top = [(x, count / report.text.positions) for ends, count in bins[filled[0] : filled[-1] + 1] for x in ends]
        marks.append(Mark(series, candidate.name, [(top[0][0], 0), *top, (top[-1][0], 0)]))
    xs, ys = zip(*(point for mark in marks for point in mark.points), strict=True)
    y_axis = _linear_axis("Share of positions", max(ys), lambda share: f"{share:.0%}")
    return Plot("Distribution of KL", _NARROW, _log_axis("KL at one position", xs), y_axis, marks)


def _against_size(report: Report) -> Plot:
    source = report.reference
    marks = [Mark(None, f"source: {megabytes(source.bytes)}", [(source.bytes, 0)])]
    for series, x in enumerate(report.candidates):
        marks.append(Mark(series, f"{x.name}: {megabytes(x.bytes)}, KL {figure(x.kl_mean)}", [(x.bytes, x.kl_mean)]))
    sizes, kls = zip(*(mark.points[0] for mark in marks), strict=True)
    shown = [max(kl, _LEAST_KL) for kl in (*kls[1:], *filter(None, [report.max_kl]))]
    # 4 bits cost hundreds of times what 8 do.
    is_wide = max(shown) > _LINEAR_RANGE * min(shown)
    y_axis = _from_zero(_log_axis("Mean KL", shown)) if is_wide else _linear_axis("Mean KL", max(shown), figure)
    x_axis = _linear_axis("Size of the weights", max(sizes), megabytes)
    return Plot("Accuracy against size", _NARROW, x_axis, y_axis, marks, report.max_kl)


def _from_zero(axis: Axis) -> Axis:
    """A logarithmic axis with a step more, which stands for the source's KL of 0."""
    return replace(axis, low=axis.low / 10, ticks={axis.low / 10: "0"} | axis.ticks)


def _linear_axis(title: str, largest: float, label: Callable[[float], str]) -> Axis:
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if largest / (unit * factor) <= 5)
    ticks = [index * step for index in range(math.ceil(largest / step) + 1)]
    return Axis(title, 0, ticks[-1], {tick: label(tick) for tick in ticks})


def _log_axis(title: str, values: Sequence[float]) -> Axis:
    powers = [math.log10(max(value, _LEAST_KL)) for value in values or [0]]
    low = math.floor(min(powers))
    high = max(math.ceil(max(powers)), low + 1)
    ticks = {10.0**power: f"1e{power}" if power < -3 else f"{10.0**power:g}" for power in range(low, high + 1)}
    return Axis(title, 10.0**low, 10.0**high, ticks, is_log=True)
