"""A report, and the words and tables that all its forms share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from trtkit.measure.divergence import figure, with_error
from trtkit.report.diagnosis import SAMPLE_LEN, SAMPLE_WINDOWS
from trtkit.report.findings import BY_LAYER, Baseline, Candidate, Findings, LayerBlame, Rates, TaskScore, WeightError
from trtkit.report.timing import MAX_SPREAD, ROUNDS, TIMED_PROMPT, TIMED_REPLY

FORMAT_VERSION = 1
UNQUOTED = "The text is not quoted, since it may be private. --quote-text shows it."
TERMS = (
    "KL is how far the predictions are from the source's: 0 means the same. Top-1 is how often the likeliest token is "
    "the same, and Top-5 how many of the five likeliest are."
)
_LISTED_ROWS = 6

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


def megabytes(size: float) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.3g} MB"


def scope(report: Report) -> str:
    text = report.text
    what = f"the assistant's turns in {text.file}" if text.is_chat_log else text.file or "the source's own text"
    return f"Measured on {report.date}, on {text.positions:,} tokens of {what}."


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
