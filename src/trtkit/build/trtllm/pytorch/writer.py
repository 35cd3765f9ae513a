"""Writes a checkpoint's weights in ModelOpt's Hugging Face layout."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.job import BuildJob, BuildResult
from trtkit.build.trtllm.formats import dequantizing_note, held_format
from trtkit.build.trtllm.pytorch.config import exported_config
from trtkit.build.trtllm.pytorch.padding import padded
from trtkit.build.trtllm.settings import PYTORCH
from trtkit.build.trtllm.support import REVISION, misorders_int8, pytorch_environment, unapplied_window
from trtkit.convert.exclusions import hf_exclusions
from trtkit.convert.hf_layout.encoding import ModelOptEncoding
from trtkit.convert.hf_layout.writer import write_hf_folder
from trtkit.convert.model import Model, open_model
from trtkit.errors import TrtkitError
from trtkit.progress import note
from trtkit.storage.engine_folder import choose_limits, engine_details
from trtkit.storage.source import locate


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
    if job.subject.tree or job.source.kind != "huggingface":
        return "auto"
    if not PYTORCH[job.subject.family.model_type].fuses_qk_norm:
        return "auto"
    opened = open_model(locate(job.source.pinned))
    dtype = "bfloat16" if opened.is_float32 else opened.manifest.dtype
    if obstacle := job.backend.unsupported(replace(job.subject, dtype=dtype)):
        raise TrtkitError(f"Cannot export this model: {obstacle}.")
    return dtype


def _remarks(subject: BuildInput) -> Iterator[str]:
    if remark := dequantizing_note(subject.recipe):
        yield remark
    if subject.tree:
        return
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
    manifest, config, encoding = model.manifest, None, None
    if not model.tree:
        model = padded(model)
        config = exported_config(model.description, manifest.dtype)
        encoding = ModelOptEncoding(hf_exclusions(model.description, manifest.recipe))
    details = engine_details(job.backend.name, choose_limits(manifest.spec), [])
    details |= {"layout": asdict(model.layout), "revision": REVISION}
    write_hf_folder(
        model,
        job.folder,
        replace(manifest, kind="engine", details=details),
        source=job.source.folder,
        formats=partial(held_format, recipe=manifest.recipe, dtype=manifest.dtype),
        config=config,
        encoding=encoding,
    )
