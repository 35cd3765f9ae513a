"""A report for the terminal, and as Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterator

from trtkit.measure.divergence import figure
from trtkit.report import document
from trtkit.report.document import Report, Table, visible
from trtkit.report.findings import Candidate, Choice
from trtkit.report.verdicts import outcome, verdicts

# An underscore inside a word is no markup. Colons and at signs would make links, mentions and emoji.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&#$!@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def summary(report: Report) -> str:
    tables = [_aligned(document.headline_table(report), 1), _aligned(document.task_table(report), 3)]
    remarks = [f"{x.name}: {x.label}. {x.text}" for x in verdicts(report)] + list(document.caveats(report))
    return "\n\n".join([*filter(None, tables), "\n".join(map(visible, remarks))])


def _aligned(table: Table, words: int) -> str:
    """The first `words` columns to the left, and the numbers to the right."""
    rows = [[visible(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([*map(str.ljust, row[:words], widths), *map(str.rjust, row[words:], widths[words:])] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def markdown(report: Report) -> str:
    return "\n\n".join(_paragraphs(report)) + "\n"


def _paragraphs(report: Report) -> Iterator[str]:
    yield f"# Accuracy of {_plain(report.reference.model)}"
    yield _plain(document.scope(report))
    if result := outcome(report):
        yield f"**{_plain(result)}**"
    yield "\n".join(f"- **{x.label}** ({_plain(x.name)}). {_plain(x.text)}" for x in verdicts(report))
    yield from map(_plain, document.caveats(report))
    yield from (_table(document.headline_table(report)), document.TERMS)
    if tasks := document.task_table(report):
        yield from ("## Tasks", _table(tasks))
    yield from ("## The scale of KL", _table(document.scale_table(report)))
    yield from ("## Where the divergence lies", _table(document.spread_table(report)))
    yield _table(document.span_table(report))
    for candidate in report.candidates:
        yield from _candidate(candidate)
    yield "## To reproduce"
    yield "\n".join(f"    {line}" for line in report.command.splitlines())
    yield "\n".join(f"- {name}: {_plain(fact)}" for name, fact in document.method(report).items())


def _candidate(candidate: Candidate) -> Iterator[str]:
    yield f"## {_plain(candidate.name)}"
    if document.has_blame(candidate):
        yield from ("### Blame", _table(document.layer_table(candidate)))
    if candidate.weights:
        yield _table(document.weight_table(candidate))
    yield "### Positions that moved most"
    if any(x.context is None for x in candidate.moved):
        yield from (_plain(document.UNQUOTED), _table(document.position_table(candidate)))
    else:
        moved = [
            [f"…{x.context}", f'"{x.next_token}"', _choice(x.reference), _choice(x.candidate), figure(x.kl)]
            for x in candidate.moved
        ]
        yield _table([["Context", "Came next", "Source expects", "Candidate expects", "KL"], *moved])
    if candidate.replies:
        yield from ("### Greedy replies", "⟦ ⟧ marks the first token that differs.")
        replies = [
            [x.prompt, x.shared + _marked(x.reference), x.shared + _marked(x.candidate) if x.candidate else "the same"]
            for x in candidate.replies
        ]
        yield _table([["Prompt", "Source", "Candidate"], *replies])


def _choice(choice: Choice) -> str:
    return f'"{choice.token}" {choice.probability:.0%}'


def _marked(ending: list[str]) -> str:
    return "⟦{}⟧{}".format(*ending) if ending else ""


def _table(rows: Table) -> str:
    heading, *body = ([_plain(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *body))


def _plain(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", visible(text))
