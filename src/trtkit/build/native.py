"""The `native` backend: weights packed for trtkit's own kernels, the same for every CPU and GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.kernels.panels import PANEL, pack, packed_shape
from trtkit.model.formats import BF16, FP8, FP8_W8A8, FP16, FP32, INT8, SCALE_DTYPE
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.progress import progress
from trtkit.storage.checkpoint import ONE_SCALE, Checkpoint
from trtkit.storage.engine_folder import INPUT_SCALE, SCALES, WEIGHTS_FILE, engine_details
from trtkit.storage.manifest import write_manifest
from trtkit.storage.output import atomic_folder
from trtkit.storage.tensorfile import TensorInfo, TensorWriter
from trtkit.storage.text_files import copy_text_files

# The formats that an engine's file can hold: whole elements in panels, and a float32 scale for each quantized row.
PACKED_FORMATS = frozenset({BF16, FP16, FP32, INT8, FP8, FP8_W8A8})
WORKERS = 4


def fusions(spec: ModelSpec, quantized: bool) -> list[str]:
    """What runs as one kernel in some layer, on the CPU and on the GPU alike."""
    mixers, ffns = [layer.mixer for layer in spec.layer_specs], [layer.ffn for layer in spec.layer_specs]
    applicable = {
        "QKV as one GEMM": any(not mixer.mla for mixer in mixers),
        "dequantize + GEMM": quantized,
        "residual add + norm": True,
        "RoPE + KV write": any(mixer.rope for mixer in mixers),
        "paged attention with an online softmax": True,
        "gate + up + activation": any(ffn.gated for ffn in ffns),
        "up + activation": any(not ffn.gated for ffn in ffns),
        "experts as one grouped GEMM": any(ffn.experts for ffn in ffns),
    }
    return [name for name, applies in applicable.items() if applies]


def write_engine(checkpoint: Checkpoint, output: Path, limits: Limits, fused: list[str], source: Path) -> None:
    """`source` is the folder that the user gave, which the output must not replace."""
    tensors = _stored_tensors(checkpoint)
    size = sum(info.nbytes for info in tensors.values())
    with atomic_folder(output, source=source, size=size) as folder:
        copy_text_files(checkpoint.folder, folder)
        writer = TensorWriter(folder / WEIGHTS_FILE, tensors)
        pool = ThreadPoolExecutor(WORKERS)
        try:
            with progress("Packing weights", size) as advance:
                for moved in pool.map(lambda run: _move(checkpoint, writer, *run), _runs(checkpoint, writer)):
                    advance(moved)
        finally:
            pool.shutdown(cancel_futures=True)
        for name, scale in checkpoint.input_scales.items():
            writer.write(name + INPUT_SCALE, np.array([scale], SCALE_DTYPE))
        details = engine_details("native", limits, fused)
        write_manifest(folder, replace(checkpoint.manifest, kind="engine", details=details))


def _stored_tensors(checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    tensors = {name + INPUT_SCALE: ONE_SCALE for name in checkpoint.input_scales}
    for name, info in checkpoint.inventory.items():
        weight_format = checkpoint.formats[name]
        if weight_format not in PACKED_FORMATS:
            raise TrtkitError(f"A native engine cannot hold {weight_format} weights. Choose another --quant.")
        if weight_format.quantized:
            tensors[name + SCALES] = TensorInfo((math.prod(info.shape[:-1]),), SCALE_DTYPE)
        elif info.role == "head" and checkpoint.spec.tied_head:
            continue
        tensors[name] = TensorInfo(packed_shape(info.shape), weight_format.dtype)
    return tensors


def _runs(checkpoint: Checkpoint, writer: TensorWriter) -> Iterator[tuple[str, int, range | None]]:
    """A weight's name, a matrix of its stack, and rows of that in whole panels. A vector goes whole."""
    for name, info in checkpoint.inventory.items():
        if len(info.shape) == 1:
            yield name, 0, None
        elif name in writer.tensors:
            for matrix in range(info.stack_shape[0]):
                yield from ((name, matrix, rows) for rows in info.row_runs(multiple=PANEL))


def _move(checkpoint: Checkpoint, writer: TensorWriter, name: str, matrix: int, rows: range | None) -> int:
    """Returns the number of bytes written."""
    weight = checkpoint.block(name, rows, matrix)
    packed = pack(weight.values)
    if rows is None:
        writer.write(name, packed)
        return packed.nbytes
    *_, panels, pairs, _, _ = writer.tensors[name].shape
    writer.write(name, packed, (matrix * panels * PANEL + rows.start) * pairs)
    if not weight.format.quantized:
        return packed.nbytes
    assert weight.scales is not None
    writer.write(name + SCALES, weight.scales, matrix * checkpoint.inventory[name].shape[-2] + rows.start)
    return packed.nbytes + weight.scales.nbytes
