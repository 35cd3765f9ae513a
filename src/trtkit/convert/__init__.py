"""Hugging Face files to a TensorRT-LLM checkpoint: read, plan, shard, stream."""

from __future__ import annotations

from pathlib import Path

from trtkit.convert.model import check_dtype, open_model
from trtkit.convert.write import write_checkpoint
from trtkit.model.output import check_output
from trtkit.model.source import Source, locate

__all__ = ["convert"]


def convert(
    model: str | Path | Source,
    output: str | Path,
    *,
    dtype: str = "auto",
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    lora: str | Path | None = None,
) -> Path:
    """Writes a Hugging Face model as a checkpoint, or splits a checkpoint anew, and returns the folder.

    `dtype` "auto" keeps a 16-bit type and narrows float32 to float16. `tp`, `pp` and `ep` are the tensor, pipeline and
    expert parallel sizes; a checkpoint keeps its own if none is given. `lora` is a PEFT adapter to merge.
    """
    check_dtype(dtype)
    check_output(output)
    opened = open_model(locate(model), lora)
    return write_checkpoint(opened, output, opened.split(tp, pp, ep), dtype)
