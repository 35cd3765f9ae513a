"""The `native` backend: weights packed for trtkit's own kernels, the same for every CPU and GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtkit.kernels.panels import PANEL, pack, packed_shape
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.progress import progress
from trtkit.storage.checkpoint import ONE_SCALE, Checkpoint
from trtkit.storage.engine_folder import INPUT_SCALE, SCALES, WEIGHTS_FILE, engine_details
from trtkit.storage.manifest import write_manifest
from trtkit.storage.output import staged_folder
from trtkit.storage.tensorfile import TensorInfo, TensorWriter
from trtkit.storage.text_files import copy_text_files

BLOCK_VALUES = 2**21  # moved at a time
WORKERS = 4


def fusions(spec: ModelSpec, quantized: bool) -> list[str]:
    """What runs as one kernel, on the CPU and on the GPU alike."""
    applicable = {
        "QKV as one product": not spec.mla,
        "dequantize + product": quantized,
        "residual add + norm": True,
        "RoPE + KV write": spec.rope is not None,
        "paged attention with an online softmax": True,
        "gate + up + activation": spec.gated,
        "up + activation": not spec.gated,
        "experts as one grouped product": spec.experts is not None,
    }
    return [name for name, applies in applicable.items() if applies]


def write_engine(checkpoint: Checkpoint, output: Path, limits: Limits, fused: list[str], source: Path) -> None:
    """`source` is the folder that the user gave, which the output must not replace."""
    tensors = _stored_tensors(checkpoint)
    size = sum(info.nbytes for info in tensors.values())
    with staged_folder(output, source=source, size=size) as folder:
        copy_text_files(checkpoint.folder, folder)
        writer = TensorWriter(folder / WEIGHTS_FILE, tensors)
        pool = ThreadPoolExecutor(WORKERS)
        try:
            with progress("Packing weights", size) as advance:
                for moved in pool.map(lambda block: _move(checkpoint, writer, *block), _blocks(checkpoint, writer)):
                    advance(moved)
        finally:
            pool.shutdown(cancel_futures=True)
        for name, scale in checkpoint.input_scales.items():
            writer.write(name + INPUT_SCALE, np.array([scale], np.float32))
        details = engine_details("native", limits, fused)
        write_manifest(folder, replace(checkpoint.manifest, kind="engine", details=details))


def _stored_tensors(checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    tensors = {name + INPUT_SCALE: ONE_SCALE for name in checkpoint.input_scales}
    for name, info in checkpoint.inventory.items():
        sample = checkpoint.block(name, range(1))
        if sample.scales is not None:
            tensors[name + SCALES] = TensorInfo((math.prod(info.shape[:-1]),), np.dtype(np.float32))
        elif name == "head" and checkpoint.spec.tied_head:
            continue
        tensors[name] = TensorInfo(packed_shape(info.shape), sample.values.dtype)
    return tensors


def _blocks(checkpoint: Checkpoint, writer: TensorWriter) -> Iterator[tuple[str, int, range | None]]:
    """A weight's name, a matrix of its stack, and rows of that in whole panels."""
    for name, info in checkpoint.inventory.items():
        if len(info.shape) == 1:
            yield name, 0, None
        elif name in writer.tensors:
            *stack, height, width = info.shape
            step = max(1, BLOCK_VALUES // (width * PANEL)) * PANEL
            for matrix in range(math.prod(stack)):
                yield from ((name, matrix, range(start, start + step)) for start in range(0, height, step))


def _move(checkpoint: Checkpoint, writer: TensorWriter, name: str, matrix: int, rows: range | None) -> int:
    """Returns the number of bytes written."""
    block = checkpoint.block(name, rows, matrix)
    packed = pack(block.values)
    if rows is None:
        writer.write(name, packed)
        return packed.nbytes
    *_, panels, pairs, _, _ = writer.tensors[name].shape
    writer.write(name, packed, (matrix * panels * PANEL + rows.start) * pairs)
    if block.scales is None:
        return packed.nbytes
    writer.write(name + SCALES, block.scales, matrix * checkpoint.inventory[name].shape[-2] + rows.start)
    return packed.nbytes + block.scales.nbytes
