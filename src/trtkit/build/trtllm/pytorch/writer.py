"""Writes a checkpoint's weights in ModelOpt's Hugging Face layout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.job import BuildJob, BuildResult
from trtkit.build.trtllm.formats import dequantizing_note, held_format
from trtkit.build.trtllm.pytorch.config import exported_config
from trtkit.build.trtllm.pytorch.padding import padded
from trtkit.build.trtllm.settings import PYTORCH
from trtkit.build.trtllm.support import REVISION, misorders_int8, pytorch_environment, unapplied_window
from trtkit.convert.exclusions import hf_exclusions
from trtkit.convert.model import Model, open_model
from trtkit.convert.restore import RestoredSpan, restored_spans
from trtkit.convert.trtllm_config import quant_algo
from trtkit.convert.values import cast
from trtkit.errors import TrtkitError
from trtkit.model.formats import FLOAT_FORMATS, SCALE_DTYPE, WeightFormat
from trtkit.model.weights import Weight, inventory
from trtkit.progress import note, progress
from trtkit.storage.engine_folder import choose_limits, engine_details
from trtkit.storage.files import write_json
from trtkit.storage.manifest import write_manifest
from trtkit.storage.output import atomic_folder
from trtkit.storage.source import CONFIG, locate
from trtkit.storage.tensorfile import TensorInfo, TensorWriter
from trtkit.storage.text_files import copy_text_files

WEIGHTS_FILE = "model.safetensors"
QUANT_CONFIG = "hf_quant_config.json"


@dataclass(frozen=True)
class _ExportedSpan:
    rows: RestoredSpan
    module: str
    tensor: str
    format: WeightFormat


def export_weights(job: BuildJob) -> BuildResult:
    dtype = _checkpoint_dtype(job)
    for remark in _remarks(job.subject):
        note(remark)
    if not job.dry_run:
        with job.make_checkpoint(dtype=dtype) as checkpoint:
            _write(job, open_model(locate(checkpoint)))
    return job.result({})


def _checkpoint_dtype(job: BuildJob) -> str:
    """A float32 model becomes bfloat16 where the backend runs nothing else. Only the weights tell a model's type."""
    if job.source.kind != "huggingface" or not PYTORCH[job.subject.family.model_type].fuses_qk_norm:
        return "auto"
    opened = open_model(locate(job.source.pinned))
    dtype = "bfloat16" if opened.is_float32 else opened.manifest.dtype
    if obstacle := job.backend.unsupported(replace(job.subject, dtype=dtype)):
        raise TrtkitError(f"Cannot export this model: {obstacle}.")
    return dtype


def _remarks(subject: BuildInput) -> Iterator[str]:
    if remark := dequantizing_note(subject.recipe):
        yield remark
    if misorders_int8(subject.recipe, subject.spec) and not machine.driver().gpus:
        yield (
            "Before 1.4, TensorRT-LLM computes garbage from this INT8 export on an RTX 50, RTX PRO or DGX Spark GPU, "
            "where trtkit refuses to run it. For those, use --quant fp8-w8a8."
        )
    if (window := unapplied_window(subject.spec)) and window < subject.spec.max_positions:
        yield f"TensorRT-LLM would not apply this model's window, so the export is limited to {window:,} tokens."
    for name, value in pytorch_environment(subject).items():
        yield f"Where trtkit does not start it, TensorRT-LLM needs {name}={value} for this export."


def _write(job: BuildJob, model: Model) -> None:
    manifest, model = model.manifest, padded(model)
    described = model.description
    spans = list(_spans(model))
    tensors = dict(tensor for span in spans for tensor in _tensors(span))
    size = sum(info.nbytes for info in tensors.values())
    with atomic_folder(job.folder, source=job.source.folder, size=size) as folder:
        writer = TensorWriter(folder / WEIGHTS_FILE, tensors)
        with progress("Exporting", len(spans)) as advance:
            for span in spans:
                for start, rows in span.rows.runs(model, described.family):
                    _write_rows(writer, span, start, rows)
                advance(1)

        config = exported_config(described, manifest.dtype)
        # Without a quant_algo that file is an error, so a float export has none.
        if quantized := next((span.format for span in spans if span.format.quantized), None):
            config["quantization_config"] = _write_quant_config(folder, model, quantized)
        write_json(folder / CONFIG, config)
        copy_text_files(model.folders[0], folder)
        details = engine_details(job.backend.name, choose_limits(manifest.spec), [])
        details |= {"layout": asdict(model.layout), "revision": REVISION}
        write_manifest(folder, replace(manifest, kind="engine", details=details))


def _spans(model: Model) -> Iterator[_ExportedSpan]:
    (family, _, spec), manifest = model.description, model.manifest
    for weight in inventory(spec).values():
        if weight.role == "head" and spec.tied_head:
            continue
        held = held_format(weight, manifest.recipe, manifest.dtype)
        if weight.role == "router":  # which the backend holds in the model's own type
            held = FLOAT_FORMATS[manifest.dtype]
        # A bias that belongs to no matrix is a parameter by itself.
        suffix = ".bias" if weight.bias_of else "" if weight.role == "bias" else ".weight"
        # A family lists the spelling of its released files first. Queries that are not compressed have the other.
        mla = None if weight.layer is None else spec.attention(weight.layer).mla
        spelling = -1 if mla and not mla.q_lora_rank and weight.kind == "query" else 0
        for matrix in range(weight.stack_shape[0]):
            spans = family.spellings(spec, weight.bias_of or weight, matrix)[spelling]
            for rows in restored_spans(weight, matrix, spans):
                module = rows.span.module if weight.role == "head" else f"model.{rows.span.module}"
                yield _ExportedSpan(rows, module, module + suffix, held)


def _tensors(span: _ExportedSpan) -> Iterator[tuple[str, TensorInfo]]:
    shape = span.rows.shape
    yield span.tensor, TensorInfo(shape, span.format.dtype)
    if span.format.quantized:
        scales = shape[:1] if span.format.granularity == "channel" else ()
        yield f"{span.module}.weight_scale", TensorInfo(scales, SCALE_DTYPE)
    if span.format.quantizes_activations:
        yield f"{span.module}.input_scale", TensorInfo((), SCALE_DTYPE)


def _write_rows(writer: TensorWriter, span: _ExportedSpan, start: int, rows: Weight) -> None:
    if not span.format.quantized:
        values = rows.dequantized() if rows.format.quantized else rows.values
        writer.write(span.tensor, cast(values, span.format.dtype), start)
        return
    assert rows.scales is not None
    writer.write(span.tensor, rows.values, start)
    if span.format.granularity == "channel":
        writer.write(f"{span.module}.weight_scale", rows.scales, start)
    else:
        writer.write(f"{span.module}.weight_scale", rows.scales[:1])
    if span.format.quantizes_activations:
        writer.write(f"{span.module}.input_scale", np.array([rows.input_scale], SCALE_DTYPE))


def _write_quant_config(folder: Path, model: Model, quantized: WeightFormat) -> dict[str, Any]:
    """Returns the same facts for config.json, where other readers look.

    transformers skips a `quant_method` that it does not know, and takes the codes for weights. Without one, it raises.
    """
    algorithm, excluded = quant_algo(quantized), hf_exclusions(model.description, model.manifest.recipe)
    producer = {"name": "modelopt", "version": model.manifest.versions.get("nvidia-modelopt")}
    quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": excluded}
    write_json(folder / QUANT_CONFIG, {"producer": producer, "quantization": quantization})

    config: dict[str, Any] = {"quant_algo": algorithm, "ignore": excluded}
    if quantized.activations == "fp8":
        static = {"dynamic": False, "num_bits": 8, "type": "float"}
        config["config_groups"] = {"group_0": {"input_activations": static, "weights": static, "targets": ["Linear"]}}
    return config | {"producer": producer}
