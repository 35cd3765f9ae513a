"""Triton's entry point. Where trtkit is not installed, the copy beside this file is used."""

from trtkit.serve.triton.model import TritonPythonModel

__all__ = ["TritonPythonModel"]
