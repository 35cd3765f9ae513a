"""A report, and the words and tables that all its forms share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from trtkit.measure.divergence import figure, with_error
from trtkit.measure.reference import KV_CACHE
from trtkit.report.diagnosis import SAMPLE_LEN, SAMPLE_WINDOWS
from trtkit.report.findings import BY_LAYER, Baseline, Candidate, Findings, LayerBlame, Rates, TaskScore, WeightError
from trtkit.report.scale import placing
from trtkit.report.timing import MAX_SPREAD, ROUNDS, TIMED_PROMPT, TIMED_REPLY

FORMAT_VERSION = 1
UNQUOTED = "The text is not quoted, since it may be private. --quote-text shows it."
TERMS = (
    "KL is how far the predictions are from the source's: 0 means the same. Top-1 is how often the likeliest token is "
    "the same, and Top-5 how many of the five likeliest are."
)
_LISTED_FAULTS = 4
_LISTED_ROWS = 6
_SAME_SIZE = 1.05  # times as many bytes

Table = list[list[str]]  # the first row is the heading


@dataclass(frozen=True)
class Report(Findings):
    max_kl: float | None
    max_task_loss: float | None
    passed: bool  # no candidate is over either limit
    date: str  # in UTC
    command: str
    machine: str
    versions: dict[str, str]
    format_version: int = FORMAT_VERSION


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


def megabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def scope(report: Report) -> str:
    text = report.text
    what = f"the assistant's turns in {text.file}" if text.is_chat_log else text.file or "the source's own text"
    return f"Measured on {report.date}, on {text.positions:,} tokens of {what}."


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


def ranked(candidate: Candidate) -> list[LayerBlame]:
    return sorted([*candidate.layers, *candidate.outside_layers], key=lambda layer: -layer.kl)


def has_blame(candidate: Candidate) -> bool:
    return bool(candidate.weights) or any(layer.kl for layer in ranked(candidate))


def caveats(report: Report) -> Iterator[str]:
    """What changes how the figures must be read."""
    reference = report.reference
    if reference.run_by != "transformers":
        yield (
            "transformers lacks this family, so the reference is trtkit's own 16-bit run. A fault that it shares with "
            "the candidates cannot show."
        )
    if report.text.file is None:
        yield "The model wrote the text itself, so its perplexity compares with no published one."
    if any(candidate.imported for candidate in report.candidates):
        yield (
            "Of other tools' models, only the weights and calibrated FP8 or FP4 activations are measured. A runtime "
            "that rounds other activations, or the KV cache, adds to their KL."
        )
    speeds = [reference.speed, *(candidate.speed for candidate in report.candidates)]
    if any("" in _rates(speed) for speed in speeds if speed):
        yield f"Speeds are left out where rounds differed by more than {MAX_SPREAD:.0%}: the machine was busy."
    for candidate in report.candidates:
        if candidate.caveat:
            yield f"{candidate.name}: {candidate.caveat}"


def headline_table(report: Report) -> Table:
    source = report.reference
    rows = [
        ["", "In memory", "On disk", "Perplexity", "Mean KL", "Top-1", "Top-5", "Prefill tok/s", "Decode tok/s"],
        ["source", *_sizes(source), _perplexity(source.perplexity), "", "", "", *_rates(source.speed)],
    ]
    for x in report.candidates:
        kl = with_error(x.kl_mean, x.kl_standard_error)
        agreement = [f"{share:.1%}" for share in (x.top1_agreement, x.top5_agreement)]
        rows.append([x.name, *_sizes(x), _perplexity(x.perplexity), kl, *agreement, *_rates(x.speed)])
    return _without_empty_columns(rows)


def task_table(report: Report) -> Table:
    """Empty without tasks."""
    rows = [
        [x.task, x.metric, candidate.name, f"{x.questions:,}", *_task_cells(x)]
        for candidate in report.candidates
        for x in candidate.tasks
    ]
    heading = [
        "Task",
        "Metric",
        "Model",
        "Questions",
        "Source's score",
        "Its score",
        "Difference",
        "95% interval",
        "Now wrong",
        "Now right",
    ]
    return _without_empty_columns([heading, *sorted(rows, key=lambda row: row[:2])]) if rows else []


def scale(report: Report) -> list[tuple[str, float, int | None]]:
    """Candidates and yardsticks from the least KL to the most: a name, its KL, and a candidate's number."""
    entries: list[tuple[str, float, int | None]] = [(x.name, x.kl, None) for x in report.reference.yardsticks]
    entries += [(x.name, x.kl_mean, number) for number, x in enumerate(report.candidates)]
    return sorted(entries, key=lambda entry: entry[1])


def scale_table(report: Report) -> Table:
    return [["Change", "Mean KL"]] + [[name, figure(kl)] for name, kl, _ in scale(report)]


def span_table(report: Report) -> Table:
    spans = zip(*(x.kl_by_position for x in report.candidates), strict=True)
    return [["Positions", *(x.name for x in report.candidates)]] + [
        [f"{each[0].first:,} to {each[0].last:,}", *(figure(span.kl_mean) for span in each)] for each in spans
    ]


def spread_table(report: Report) -> Table:
    return [["", "Format", "Bits", "Median KL", "99th percentile", "Maximum"]] + [
        [x.name, x.recipe, f"{x.bits:.2f}", *map(figure, (x.kl_median, x.kl_p99, x.kl_max))] for x in report.candidates
    ]


def layer_table(candidate: Candidate) -> Table:
    layers = ranked(candidate)[:_LISTED_ROWS]
    return [["Layer", "KL alone", "Share"]] + [[x.name, figure(x.kl), f"{x.share:.1%}"] for x in layers]


def weight_table(candidate: Candidate) -> Table:
    weights = candidate.weights[:_LISTED_ROWS]
    return [["Weight", "Error", "Cause"]] + [[x.name, f"{figure(100 * x.error)}%", _cause(x)] for x in weights]


def position_table(candidate: Candidate) -> Table:
    """The positions that moved most, without their text."""
    return [["Window", "Position", "KL"]] + [[str(x.window), str(x.position), figure(x.kl)] for x in candidate.moved]


def method(report: Report) -> dict[str, str]:
    source, text = report.reference, report.text
    model = f"{source.model}@{source.revision}" if source.revision else source.model
    model += f", with {source.lora}" if source.lora else ""
    windows = f"{text.windows} windows of {text.window_len:,} tokens, {text.positions:,} predictions"
    if text.is_chat_log:
        windows = f"{text.windows} conversations of up to {text.window_len:,} tokens, "
        windows += f"scored on the {text.positions:,} tokens that the assistant wrote"
    facts = {
        "Date": report.date,
        "Source": f"{model}, run by {'transformers in float32' if source.run_by == 'transformers' else 'trtkit'}",
        "Text": f"{text.file or 'written by the source model'}: {windows}",
        "SHA-256 of its tokens": text.tokens_sha256,
        "KL": "KL(source ‖ candidate) in nats, over the whole vocabulary; ± is the standard error of the mean",
        "Yardsticks": f"the source against itself with one change, on the first {source.yardstick_windows} windows",
        "Run on": "; ".join(f"{x.name}: {_runner(x)}, {x.device}" for x in report.candidates),
    }
    if source.runtime_kl is not None:
        facts["Unquantized run"] = f"KL {figure(source.runtime_kl)} from transformers, on the first window"
    if any(candidate.layers for candidate in report.candidates):
        facts["Blame"] = (
            "the unquantized model with one layer taken from the candidate, on the first "
            f"{min(SAMPLE_LEN, text.window_len)} tokens of {min(SAMPLE_WINDOWS, text.windows)} windows"
        )
    if any(candidate.tasks for candidate in report.candidates):
        facts["Tasks"] = (
            "by lm-evaluation-harness, without a chat template; the source runs unquantized on trtkit; intervals are "
            "of the paired difference"
        )
    if source.speed:
        facts["Speed"] = (
            f"one request, {TIMED_PROMPT} tokens in and {TIMED_REPLY} out; the median of {ROUNDS} rounds in which the "
            "models take turns; the source runs on trtkit"
        )
    return facts | {"Machine": report.machine, "Versions": ", ".join(map(" ".join, report.versions.items()))}


def visible(text: str) -> str:
    """With line breaks and control characters spelled out."""
    return "".join(x if x.isprintable() else "↵" if x == "\n" else ascii(x)[1:-1] for x in text)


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


def _runner(candidate: Candidate) -> str:
    return "transformers in float32, a layer at a time" if candidate.backend == BY_LAYER else candidate.backend


def _cause(weight: WeightError) -> str:
    return (
        f"fault in {weight.faulty_rows:,} of {weight.rows:,} rows"
        if weight.faulty_rows
        else f"rounding to {weight.format}"
    )


def _perplexity(value: float) -> str:
    return f"{value:,.3f}" if value < 1e6 else f"{value:.2e}"


def _sizes(model: Baseline | Candidate) -> list[str]:
    return [megabytes(model.bytes), megabytes(model.disk_bytes)]


def _task_cells(score: TaskScore) -> list[str]:
    interval = "{:+.4f} to {:+.4f}".format(*score.interval) if score.interval else ""
    flips = ["" if count is None else f"{count:,}" for count in (score.worse, score.better)]
    values = [f"{value:,.4f}" if abs(value) < 1e6 else f"{value:.2e}" for value in (score.reference, score.candidate)]
    return [*values, f"{score.candidate - score.reference:+.4f}", interval, *flips]


def _rates(speed: Rates | None) -> list[str]:
    prefill, decode = (speed.prefill_tokens_per_s, speed.decode_tokens_per_s) if speed else (None, None)
    return [f"{prefill:,.0f}" if prefill else "", f"{decode:,.1f}" if decode else ""]


def _without_empty_columns(rows: Table) -> Table:
    return [list(row) for row in zip(*(cells for cells in zip(*rows, strict=True) if any(cells[1:])), strict=True)]
