"""The `native` backend: weights packed for trtkit's own kernels, the same for every CPU and GPU."""

from __future__ import annotations

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.kernels.panels import PANEL, is_packable, pack_weight, stored_as
from trtkit.model.formats import SCALE_DTYPE
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.progress import progress
from trtkit.storage.checkpoint import ONE_SCALE, DecoderWeights
from trtkit.storage.engine_folder import GROUP_INDEX, INPUT_FACTORS, INPUT_SCALE, SCALES, WEIGHTS_FILE, engine_details
from trtkit.storage.manifest import write_manifest
from trtkit.storage.output import atomic_folder
from trtkit.storage.tensorfile import TensorInfo, TensorWriter
from trtkit.storage.text_files import copy_text_files

WORKERS = 4


def fusions(spec: ModelSpec, quantized: bool) -> list[str]:
    """What runs as one kernel in some layer, on the CPU and on the GPU alike."""
    mixers, ffns = spec.attentions.values(), spec.ffns.values()
    applicable = {
        "QKV as one GEMM": any(not mixer.mla for mixer in mixers),
        "dequantize + GEMM": quantized,
        "residual add + norm": True,
        "RoPE + KV write": any(mixer.rope for mixer in mixers),
        "paged attention with an online softmax": bool(mixers),
        "gate + up + activation": any(ffn.gated for ffn in ffns),
        "up + activation": any(not ffn.gated for ffn in ffns),
        "experts as one grouped GEMM": any(ffn.experts for ffn in ffns),
    }
    return [name for name, applies in applicable.items() if applies]


def write_engine(checkpoint: DecoderWeights, output: Path, limits: Limits, fused: list[str], source: Path) -> None:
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


def _stored_tensors(checkpoint: DecoderWeights) -> dict[str, TensorInfo]:
    tensors = {name + INPUT_SCALE: ONE_SCALE for name in checkpoint.input_scales}
    for name, info in checkpoint.inventory.items():
        weight_format = checkpoint.formats[name]
        if not is_packable(weight_format):
            raise TrtkitError(f"A native engine cannot hold {weight_format} weights. Choose another --quant.")
        if weight_format.quantized:
            tensors[name + SCALES] = TensorInfo((math.prod(info.shape[:-1]),), SCALE_DTYPE)
        elif info.role == "head" and checkpoint.spec.tied_head:
            continue
        tensors[name] = TensorInfo(*stored_as(weight_format, info.shape))
        matrices, _, columns = info.stack_shape
        if weight_format.has_input_factors:
            tensors[name + INPUT_FACTORS] = TensorInfo((matrices * columns,), SCALE_DTYPE)
        if weight_format.has_group_index:
            tensors[name + GROUP_INDEX] = TensorInfo((matrices * columns,), np.dtype(np.int32))
    return tensors


def _runs(checkpoint: DecoderWeights, writer: TensorWriter) -> Iterator[tuple[str, int, range | None]]:
    """A weight's name, a matrix of its stack, and rows of that in whole panels. A vector goes whole."""
    for name, info in checkpoint.inventory.items():
        if len(info.shape) == 1:
            yield name, 0, None
        elif name in writer.tensors:
            for matrix in range(info.stack_shape[0]):
                yield from ((name, matrix, rows) for rows in info.row_runs(multiple=PANEL))


def _move(checkpoint: DecoderWeights, writer: TensorWriter, name: str, matrix: int, rows: range | None) -> int:
    """Returns the number of bytes written."""
    packed = pack_weight(checkpoint.block(name, rows, matrix))
    if rows is None:
        writer.write(name, packed.values)
        return packed.values.nbytes
    _, height, width = checkpoint.inventory[name].stack_shape
    first_panel = matrix * -(-height // PANEL) + rows.start // PANEL
    # By the suffix of a tensor's name: what goes there, and from which element on.
    pieces = {"": (packed.values, first_panel * packed.values[0].size)}
    if packed.scales is not None:
        pieces[SCALES] = packed.scales, matrix * height + rows.start
    for suffix, of_columns in (INPUT_FACTORS, packed.input_factors), (GROUP_INDEX, packed.group_index):
        if of_columns is not None and rows.start == 0:
            pieces[suffix] = of_columns, matrix * width
    for suffix, (values, first) in pieces.items():
        writer.write_flat(name + suffix, values, first)
    return sum(values.nbytes for values, _ in pieces.values())
