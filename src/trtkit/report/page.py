"""A report as one HTML file, with no script and nothing to fetch."""

from __future__ import annotations

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from trtkit.measure.divergence import figure
from trtkit.report import document
from trtkit.report.plots import plots, scale_axis
from trtkit.report.verdicts import outcome, verdicts


def html(report: document.Report) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"figure": figure, "visible": document.visible}
    environment.globals |= {"outcome": outcome, "verdicts": verdicts}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.render(report=report, document=document, plots=plots(report), scale_axis=scale_axis(report))
