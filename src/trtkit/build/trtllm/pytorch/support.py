"""What stops TensorRT-LLM's PyTorch backend from running a model. `export hf` and the runtime judge by these rules."""

from __future__ import annotations

from collections.abc import Iterable

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm import support
from trtkit.build.trtllm.formats import (
    FP8_BLOCK_GEMM,
    FP8_GEMM,
    INT8_GEMM,
    NVFP4_GEMM,
    PYTORCH_BACKEND,
    Use,
    coded_format,
    gemm_of,
    gemms_in,
    gpu_lacks,
)
from trtkit.build.trtllm.pytorch.classes import FUSED_QK_NORM_HEAD_SIZES
from trtkit.build.trtllm.pytorch.tree import tree_fault, tree_uses
from trtkit.build.trtllm.settings import PYTORCH
from trtkit.errors import Unsupported
from trtkit.model.formats import INT8
from trtkit.model.settings import unlisted_setting
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory

_USE_NATIVE = "use --backend native"


def pytorch_obstacle(subject: BuildInput) -> Unsupported | None:
    """Why no machine could run this export, with the installed release or else the one that trtkit is written for."""
    if subject.tree:
        return tree_fault(subject)
    if subject.layout.ranks > 1:
        subject.layout.check(subject.spec)  # one that is given at run time has been through no checkpoint
    return pytorch_fault(subject) or support.kernel_obstacle(subject, engines=False)


def pytorch_fault(subject: BuildInput) -> Unsupported | None:
    """What its model classes and runtime lack or get wrong, mostly without an error."""
    if subject.tree:
        return tree_fault(subject)
    return _model_fault(subject) or support.format_obstacle(subject, engines=False) or _recipe_fault(subject)


def pytorch_uses(subject: BuildInput) -> list[Use]:
    return tree_uses(subject) if subject.tree else support.family_uses(subject, engines=False)


def pytorch_gpu_obstacle(gpu: machine.Gpu, uses: Iterable[Use], kv_dtype: str) -> Unsupported | None:
    if gpu.sm >= 120 and misorders_int8(uses):
        return Unsupported(
            f"before 1.4, {PYTORCH_BACKEND} orders INT8 weights wrongly for the {gpu}",
            "use --quant fp8-w8a8, or build an engine",
        )
    return gpu_lacks(gpu, uses, kv_dtype, engines=False)


def misorders_int8(uses: Iterable[Use]) -> bool:
    """Whether it would compute garbage from SM120 on. Routed experts are not affected."""
    return INT8_GEMM in gemms_in(use for use in uses if not use.routed) and not machine.trtllm_is_mended()


def unapplied_window(spec: ModelSpec) -> int | None:
    """The smallest window, if the PyTorch backend would attend past it. Sequences no longer than it are right."""
    windows, applies = [cache.window for cache in spec.caches], PYTORCH[spec.family].applies_windows
    if applies == "always" or (applies == "if uniform, from 1.4" and all(windows) and machine.trtllm_is_mended()):
        return None
    return min(filter(None, windows), default=None)


def pytorch_environment(subject: BuildInput) -> dict[str, str]:
    """Turns off a fused all-reduce that would read an input scale which does not exist."""
    if subject.tree or not PYTORCH[subject.spec.family].all_reduce_reads_input_scales or subject.layout.tp == 1:
        return {}
    is_broken = gemms_in(support.family_uses(subject, engines=False)) == {FP8_GEMM} and _keeps_gate_up(subject)
    return {"TRTLLM_LLAMA_EAGER_FUSION_DISABLED": "1"} if is_broken else {}


def _keeps_gate_up(subject: BuildInput) -> bool:
    return any(x.kind == "ffn.up" and not coded_format(x, subject.recipe) for x in inventory(subject.spec).values())


def _model_fault(subject: BuildInput) -> Unsupported | None:
    spec, family = subject.spec, subject.family
    if not (theirs := PYTORCH.get(family.model_type)):
        return Unsupported(f"{PYTORCH_BACKEND} has no {family.model_type} model (it has {', '.join(PYTORCH)})")
    if machine.trtllm_lacks(architecture := family.trtllm.architecture):
        return Unsupported(f"the installed TensorRT-LLM has no {architecture} in its PyTorch backend")
    if setting := unlisted_setting(spec, theirs.settings) or support.inexpressible_magnitude(spec):
        return Unsupported(
            f"{PYTORCH_BACKEND} would ignore or refuse this model's {setting}", f"build an engine, or {_USE_NATIVE}"
        )
    if support.shifts_windows(subject) and not unapplied_window(spec):
        return support.SHIFTED_WINDOWS
    for layer in dict.fromkeys(spec.layer_specs):
        attention, experts = layer.attention, layer.experts
        if not attention:
            continue
        if attention.mla and experts and not experts.shared_width:
            return Unsupported(f"{PYTORCH_BACKEND} needs this model to have a shared expert", _USE_NATIVE)
        if theirs.fuses_qk_norm and attention.head_size not in FUSED_QK_NORM_HEAD_SIZES:
            heads = f"{family.title} heads of size {attention.head_size}"
            return Unsupported(f"{PYTORCH_BACKEND} has no kernel for {heads}", _USE_NATIVE)
    if theirs.fuses_qk_norm and subject.dtype == "float16":
        return Unsupported(
            f"{PYTORCH_BACKEND} runs {family.title} only in bfloat16", "make a checkpoint with --dtype bfloat16"
        )
    return None


def _recipe_fault(subject: BuildInput) -> Unsupported | None:
    spec, recipe, title = subject.spec, subject.recipe, subject.family.title
    theirs, uses, weights = PYTORCH[spec.family], support.family_uses(subject, engines=False), inventory(spec).values()
    gemms = gemms_in(uses)
    if support.has_mla(spec) and support.family_uses(subject, engines=False, where=lambda x: x.role == "attention"):
        return Unsupported(f"{PYTORCH_BACKEND} fuses MLA's latent projections without their scales", "use --layers ffn")
    if unsplit := next((use.format for use in uses if gemm_of(use.format) in theirs.cannot_split), None):
        return Unsupported(
            f"{PYTORCH_BACKEND} cannot split the {unsplit.name.upper()} scales of the fused matrices of {title}",
            "use --quant fp8-w8a8 or none",
        )
    # The formats of single modules do not reach the kernel of routed experts, which would take codes for floats.
    can_mix = theirs.mixes_formats and not any(use.routed for use in uses)
    if len(mixed := {use.format for use in uses}) > 1 and not can_mix:
        names = " and ".join(sorted(map(str, mixed)))
        return Unsupported(
            f"{PYTORCH_BACKEND} takes one quantized format for {title}, and this has {names}", "build an engine"
        )
    if gemms == {NVFP4_GEMM} and theirs.norms_read_nvfp4_scales and _keeps_gate_up(subject):
        return Unsupported(
            f"beside NVFP4, {PYTORCH_BACKEND} cannot run a gate and up of {title} in 16 bits", "build an engine"
        )
    if FP8_BLOCK_GEMM in gemms and subject.dtype == "float16":
        return Unsupported(f"{PYTORCH_BACKEND} has block FP8 only beside bfloat16")
    biased = [x.bias_of for x in weights if x.bias_of and coded_format(x.bias_of, recipe) == INT8]
    if biased and not machine.trtllm_is_mended():
        remedy = "--quant fp8-w8a8 or none" if any(weight.role == "ffn" for weight in biased) else "--layers ffn"
        return Unsupported(
            f"before 1.4, {PYTORCH_BACKEND} drops the bias of an INT8 layer, and {biased[0].name} has one",
            f"use {remedy}",
        )
    return None
