"""Hugging Face files to a checkpoint: read, plan, shard, stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trtkit.convert.model import Adapters, check_dtype, open_model
from trtkit.convert.write import write_checkpoint
from trtkit.storage.output import check_output, scratch_beside
from trtkit.storage.source import Source, locate

__all__ = ["as_checkpoint", "convert"]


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
    In the Hugging Face layout it always narrows to bfloat16.
    `tp`, `pp` and `ep` are the tensor, pipeline and expert parallel sizes; a checkpoint keeps its own if none is given.
    `lora` is a PEFT adapter to merge, or a list of them. A quantized model keeps its codes, but for block FP8 in
    TensorRT-LLM's layout.
    """
    check_dtype(dtype)
    check_output(output)
    source = locate(model)
    opened = open_model(source, lora)
    # TensorRT-LLM's engines have no block FP8, and ranks may split its blocks.
    own = opened.manifest.recipe
    if source.kind == "huggingface" and not opened.tree and own.format and own.may_be_rounded:
        opened = opened.dequantized()
    layout = opened.split(tp, pp, ep)
    return write_checkpoint(opened.for_writing(dtype), output, layout, dtype)


@contextmanager
def as_checkpoint(model: str | Path | Source, *, beside: str | Path, dtype: str = "auto") -> Iterator[Path]:
    """Yields a checkpoint's own folder, or a Hugging Face model converted to `dtype` in a temporary one.

    `beside` is the output that is being made, whose disk is used.
    """
    source = locate(model)
    if source.kind == "checkpoint":
        yield source.folder
        return
    with scratch_beside(beside) as scratch:
        opened = open_model(source)
        yield write_checkpoint(opened.for_writing(dtype), scratch / "checkpoint", opened.layout, dtype)
