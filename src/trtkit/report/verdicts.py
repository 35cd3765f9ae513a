"""Whether a report passes, and what it says of each candidate."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from trtkit.measure.divergence import figure
from trtkit.measure.reference import KV_CACHE
from trtkit.report.document import Report, ranked
from trtkit.report.findings import Candidate, TaskScore
from trtkit.report.scale import placing

_LISTED_FAULTS = 4
_SAME_SIZE = 1.05  # times as many bytes


@dataclass(frozen=True)
class Verdict:
    name: str
    label: str
    tone: Literal["good", "fair", "bad"]
    text: str


def is_over_limit(candidate: Candidate, max_kl: float | None, max_task_loss: float | None) -> bool:
    """One that could not run the tasks has not shown that it is within their limit."""
    loses = max_task_loss is not None and max((x.loss for x in candidate.tasks), default=math.inf) > max_task_loss
    return loses or (max_kl is not None and candidate.kl_mean > max_kl)


def outcome(report: Report) -> str:
    """Empty without limits."""
    limits = [] if report.max_kl is None else [f"a mean KL of {report.max_kl:g}"]
    limits += [] if report.max_task_loss is None else [f"a loss of {100 * report.max_task_loss:g}% on any task"]
    over = [x.name for x in report.candidates if is_over_limit(x, report.max_kl, report.max_task_loss)]
    result = f"Not passed: {', '.join(over)}" if over else "Passed"
    if not over and (faulty := [x.name for x in report.candidates if x.faults]):
        result = f"Within the limits, but a fault was found in {', '.join(faulty)}"
    return f"{result}. The {'limits are' if limits[1:] else 'limit is'} {' and '.join(limits)}." if limits else ""


def verdicts(report: Report) -> list[Verdict]:
    return [_verdict(report, candidate) for candidate in report.candidates]


def _verdict(report: Report, candidate: Candidate) -> Verdict:
    placed = placing(candidate.kl_mean, report.reference.yardsticks)
    text = f"Mean KL is {figure(candidate.kl_mean)}"
    if report.max_kl is not None:
        text += f", {'above' if candidate.kl_mean > report.max_kl else 'within'} the limit of {report.max_kl:g}"
    size = candidate.bytes / report.reference.bytes
    text = f"It takes {size:.0%} of the source's memory. {text}. {placed.sentence}"
    text += _task_standing(candidate, report.max_task_loss)
    if faults := candidate.faults:
        more = f"; and {len(faults) - _LISTED_FAULTS} more" if len(faults) > _LISTED_FAULTS else ""
        text += f" This is more than rounding: {'; '.join(faults[:_LISTED_FAULTS])}{more}."
    elif candidate.weights:
        text += " Every weight is within rounding of the source."
    elif candidate.layers and not candidate.caveat:
        text += " Every weight equals the source's."
    text += _standing(report, candidate)
    if (candidate.weights or candidate.caveat) and candidate.layers and (worst := ranked(candidate)[0]).kl:
        text += f" The largest share of the KL, {worst.share:.0%}, comes from {worst.name}."
    for layer in candidate.outside_layers:
        if layer.name == KV_CACHE:
            text += f" By itself, the 8-bit KV cache costs KL {figure(layer.kl)}."
    if faults or is_over_limit(candidate, report.max_kl, report.max_task_loss):
        return Verdict(candidate.name, "Fault" if faults else "Over limit", "bad", text)
    if (report.max_kl, report.max_task_loss) != (None, None):
        return Verdict(candidate.name, "Within limit", "good", text)
    return Verdict(candidate.name, placed.label, "good" if placed.is_slight else "fair", text)


def _task_standing(candidate: Candidate, limit: float | None) -> str:
    if not candidate.tasks:
        return ""
    worst = max(candidate.tasks, key=lambda score: score.loss)
    if worst.loss <= 0:
        return " No task's score is worse than the source's." + _doubt(candidate.tasks, limit)
    text = f" Its largest loss on a task is {worst.loss:.1%} of the source's score, in {worst.task} ({worst.metric})"
    if limit is not None:
        text += f", {'above' if worst.loss > limit else 'within'} the limit of {100 * limit:g}%"
    is_chance = worst.interval and worst.interval[0] <= 0 <= worst.interval[1]
    text += f". With {worst.questions:,} questions, that could be chance." if is_chance else "."
    return text + ("" if limit is None or worst.loss > limit else _doubt(candidate.tasks, limit))


def _doubt(scores: list[TaskScore], limit: float | None) -> str:
    """A few questions can pass a limit without showing that the model is within it."""
    unproven = max(scores, key=lambda score: score.possible_loss)
    if limit is None or unproven.possible_loss <= limit:
        return ""
    return (
        f" But the {unproven.questions:,} questions of {unproven.task} are too few to rule out a loss of "
        f"{unproven.possible_loss:.1%}."
    )


def _standing(report: Report, candidate: Candidate) -> str:
    """Among the others of about its size or less, where the difference is beyond the errors of both."""

    def is_closer(first: Candidate, second: Candidate) -> bool:
        return second.kl_mean - first.kl_mean > 2 * math.hypot(first.kl_standard_error, second.kl_standard_error)

    others = [x for x in report.candidates if x is not candidate]
    if better := [x for x in others if x.bytes <= _SAME_SIZE * candidate.bytes and is_closer(x, candidate)]:
        best = min(better, key=lambda x: x.kl_mean)
        return f" {best.name} is closer to the source, at {best.bytes / candidate.bytes:.0%} of this size."
    if others and all(is_closer(candidate, x) for x in others):
        return " It is the closest to the source."
    return ""
