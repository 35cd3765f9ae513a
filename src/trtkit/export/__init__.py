"""A model in the forms that other programs load."""

from trtkit.export.hf import export_hf

__all__ = ["export_hf"]
