"""Writes a checkpoint's weights in ModelOpt's Hugging Face layout, as the PyTorch backend needs them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.job import BuildJob, BuildResult
from trtkit.build.trtllm.formats import (
    FP8_BLOCK_GEMM,
    FP8_CHANNEL_GEMM,
    FP8_OF_UNFUSED_MATRICES,
    PYTORCH_BACKEND,
    coded_format,
    dequantizing_note,
    gemms_in,
    held_format,
    held_recipe,
)
from trtkit.build.trtllm.pytorch.config import exported_config
from trtkit.build.trtllm.pytorch.encoding import ExportEncoding, TreeEncoding
from trtkit.build.trtllm.pytorch.padding import padded
from trtkit.build.trtllm.pytorch.serving import serve_command
from trtkit.build.trtllm.pytorch.support import (
    misorders_int8,
    pytorch_environment,
    pytorch_obstacle,
    pytorch_uses,
    unapplied_window,
)
from trtkit.build.trtllm.pytorch.tree import class_of, coded_formats, needs_bfloat16, tree_config
from trtkit.build.trtllm.support import REVISION
from trtkit.convert.exclusions import hf_exclusions
from trtkit.convert.hf_layout.writer import write_hf_folder
from trtkit.convert.model import Model, open_model
from trtkit.errors import TrtkitError
from trtkit.model.formats import FP8_W8A8
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight
from trtkit.progress import note
from trtkit.storage.engine_folder import choose_limits, engine_details
from trtkit.storage.source import locate


def export_weights(job: BuildJob) -> BuildResult:
    dtype = _checkpoint_dtype(job)
    if job.dry_run:
        return job.result({}, list(_remarks(job.subject)))
    with job.make_checkpoint(dtype=dtype) as checkpoint:
        model = open_model(locate(checkpoint))
        subject = replace(BuildInput.stored_in(checkpoint, model.manifest), layout=job.subject.layout)
        # Its type, and the formats of parts that do not fit the usual one, are known only now.
        if obstacle := job.backend.unsupported(subject):
            raise TrtkitError(f"Cannot export this model: {obstacle}.")
        for remark in _remarks(subject):
            note(remark)
        _write(job, subject, replace(model, layout=subject.layout))
    return replace(job.result({}), command=serve_command(job.folder))


def _checkpoint_dtype(job: BuildJob) -> str:
    """A float32 model becomes bfloat16 where the backend runs nothing else. Only the weights tell a model's type."""
    if job.source.kind != "huggingface" or not needs_bfloat16(job.subject):
        return "auto"
    opened = open_model(locate(job.source.pinned))
    dtype = "bfloat16" if opened.is_float32 else opened.manifest.dtype
    if obstacle := job.backend.unsupported(replace(job.subject, dtype=dtype)):
        raise TrtkitError(f"Cannot export this model: {obstacle}.")
    return dtype


def _remarks(subject: BuildInput) -> Iterator[str]:
    if obstacle := pytorch_obstacle(subject):
        yield f"This export is for other runtimes, since {obstacle.cause}."
        if remark := dequantizing_note(subject.recipe, engines=False):
            yield remark
        return
    uses, theirs = pytorch_uses(subject), class_of(subject)
    if subject.recipe.format and subject.recipe.format not in {use.format for use in uses}:
        if theirs and not theirs.loads:
            yield (
                "For this model, TensorRT-LLM gets only the MXFP4 codes of its released experts. "
                f"{subject.recipe.format} weights are dequantized to 16 bits, which keeps their rounding and saves no "
                "GPU memory. Use --quant none, or start from the released model."
            )
            return
        if remark := dequantizing_note(subject.recipe, engines=False):
            yield remark
    if misorders_int8(uses) and not machine.driver().gpus:
        yield (
            "Before 1.4, TensorRT-LLM computes garbage from this INT8 export on an RTX 50, RTX PRO or DGX Spark GPU, "
            "where trtkit refuses to run it. For those, use --quant fp8-w8a8."
        )
    if gemms_in(uses) & {FP8_BLOCK_GEMM, FP8_CHANNEL_GEMM}:
        yield "TensorRT-LLM rounds the inputs of these FP8 weights to FP8 too, which `trtkit report` does not measure."
    if subject.recipe.kv_cache.scales:
        yield f"{PYTORCH_BACKEND} does not use the KV cache's calibrated scales: its FP8 cache has a scale of 1."
    if subject.tree:
        coded = coded_formats(subject)
        if lost := [x for x in subject.weights.values() if coded_format(x, subject.recipe) and x.name not in coded]:
            yield (
                f"TensorRT-LLM's class for this model cannot load the codes of {len(lost):,} of its tensors, such as "
                f"{lost[0].name}. Those are dequantized to 16 bits, which keeps the accuracy and saves no GPU memory."
            )
    elif (window := unapplied_window(subject.spec)) and window < subject.spec.max_positions:
        yield f"TensorRT-LLM would not apply this model's window, so the export is limited to {window:,} tokens."
    for name, value in pytorch_environment(subject).items():
        yield f"Where trtkit does not start it, TensorRT-LLM needs {name}={value} for this export."


def _write(job: BuildJob, subject: BuildInput, model: Model) -> None:
    manifest, recipe, dtype = model.manifest, subject.recipe, subject.dtype
    details = engine_details(job.backend.name, choose_limits(manifest.spec), [])
    details |= {"layout": asdict(subject.layout), "revision": REVISION}
    manifest = replace(manifest, kind="engine", details=details)
    write = partial(write_hf_folder, output=job.folder, manifest=manifest, source=job.source.folder)
    if pytorch_obstacle(subject):
        write(model, formats=partial(held_format, recipe=recipe, dtype=dtype))
    elif model.tree and (theirs := class_of(subject)):
        coded = coded_formats(subject)
        write(
            model,
            formats=lambda weight: coded.get(weight.name) or Recipe().format_of(weight, dtype),
            config=tree_config(theirs, model.tree.config, dtype),
            encoding=TreeEncoding(theirs),
        )
    else:
        model = padded(_with_tensor_scales(model))
        formats = partial(held_format, recipe=held_recipe(recipe, subject.spec, engines=False), dtype=dtype)
        held = recipe.with_formats({weight: formats(weight) for weight in model.weights.values()})
        encoding = ExportEncoding(hf_exclusions(model.description, held))
        write(model, formats=formats, config=exported_config(model.description, dtype), encoding=encoding)


def _with_tensor_scales(model: Model) -> Model:
    """Apart again, fused FP8 matrices each have one scale. The files refuse one whose rows do differ."""

    def block(name: str, rows: range, matrix: int) -> Weight:
        weight = model.block(name, rows, matrix)
        return replace(weight, format=FP8_W8A8) if weight.format == FP8_OF_UNFUSED_MATRICES else weight

    return replace(model, block=block)
