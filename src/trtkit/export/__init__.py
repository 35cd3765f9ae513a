"""A model in the forms that other programs load."""

from trtkit.export.hf import export_hf
from trtkit.export.onnx import export_onnx

__all__ = ["export_hf", "export_onnx"]
