"""The graph that TensorRT is given, as a folder that trtkit also runs, through onnxruntime."""

from __future__ import annotations

from pathlib import Path

from trtkit.build.backends import ONNX
from trtkit.export.making import export_for


def export_onnx(
    model: str | Path,
    output: str | Path,
    *,
    quant: str | None = None,
    layers: str | None = None,
    max_batch_size: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
) -> Path:
    """Writes the graph of a checkpoint, or of a Hugging Face model once it is quantized, and returns the folder."""
    limits = {"max_batch_size": max_batch_size, "max_seq_len": max_seq_len, "max_num_tokens": max_num_tokens}
    return export_for(ONNX, model, output, quant, layers, limits)
