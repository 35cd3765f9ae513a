"""Accuracy reports: measures, then writes the findings as HTML, Markdown and JSON."""

from trtkit.report.document import Report
from trtkit.report.writer import report

__all__ = ["Report", "report"]
