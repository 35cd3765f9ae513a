"""Hugging Face files to a TensorRT-LLM checkpoint: read, plan, shard, stream."""

from __future__ import annotations

from pathlib import Path

from trtkit.convert.model import Adapters, check_dtype, open_model
from trtkit.convert.write import write_checkpoint
from trtkit.storage.output import check_output
from trtkit.storage.source import Source, locate

__all__ = ["convert"]


def convert(
    model: str | Path | Source,
    output: str | Path,
    *,
    dtype: str = "auto",
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    lora: Adapters = None,
) -> Path:
    """Writes a Hugging Face model as a checkpoint, or splits a checkpoint anew, and returns the folder.

    `dtype` "auto" keeps a 16-bit type, and narrows float32 to float16 or, if the activations need its range, bfloat16.
    `tp`, `pp` and `ep` are the tensor, pipeline and expert parallel sizes; a checkpoint keeps its own if none is given.
    `lora` is a PEFT adapter to merge, or a list of them.
    """
    check_dtype(dtype)
    check_output(output)
    opened = open_model(locate(model), lora)
    layout = opened.split(tp, pp, ep)
    return write_checkpoint(opened.for_writing(dtype), output, layout, dtype)
