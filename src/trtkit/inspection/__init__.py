"""What a model is, what it costs and where it fits, without reading its weights."""

from trtkit.inspection.summary import Inspection, inspect
from trtkit.inspection.text import render

__all__ = ["Inspection", "inspect", "render"]
