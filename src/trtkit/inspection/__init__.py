"""What a model is, what it costs and where it fits, without reading its weights."""

from trtkit.inspection.plain_text import render
from trtkit.inspection.summary import Inspection, inspect

__all__ = ["Inspection", "inspect", "render"]
