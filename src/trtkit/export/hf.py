"""ModelOpt's Hugging Face layout, which TensorRT-LLM's PyTorch backend loads."""

from __future__ import annotations

from pathlib import Path

from trtkit.build.backends import TRTLLM_PYTORCH
from trtkit.export.making import export_for
from trtkit.storage.source import Source


def export_hf(
    model: str | Path | Source,
    output: str | Path,
    *,
    quant: str | None = None,
    layers: str | None = None,
) -> Path:
    """Writes a checkpoint's weights, or a Hugging Face model's once they are quantized, and returns the folder."""
    return export_for(TRTLLM_PYTORCH, model, output, quant, layers, limits={})
