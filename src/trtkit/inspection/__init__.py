"""What a model is, what it costs and where it fits, without reading its weights."""

from trtkit.inspection.plain_text import render
from trtkit.inspection.summary import Inspection, inspect
from trtkit.inspection.without_family import TreeInspection

__all__ = ["Inspection", "TreeInspection", "inspect", "render"]
