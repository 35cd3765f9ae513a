"""What stops TensorRT-LLM from running a model in a format on a GPU.

`build`, `export hf`, `inspect` and the runtime all judge by these rules.
"""

from __future__ import annotations

import math

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.formats import GEMMS, KV_FORMATS, gemm_of
from trtkit.build.trtllm.settings import ENGINES, PYTORCH
from trtkit.errors import Unsupported
from trtkit.model.families.rope import longrope_gain, trtllm_scaling
from trtkit.model.formats import FP32
from trtkit.model.layers import Rope
from trtkit.model.limits import Limits
from trtkit.model.recipe import Recipe
from trtkit.model.settings import unlisted_setting
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory

REVISION = 2  # of how trtkit prepares a model for TensorRT-LLM. Folders that state none are of the first.
# 1.3's candidates got these one by one, so only the release after them is known to have them all: the PyTorch backend's
# penalties, min_p and seeds, its INT8 biases, its INT8 layout for SM120, and its windows for Mistral and Mixtral.
_MENDED_IN = (1, 4)
WINDOWED_CHUNK = 256  # tokens, where a window is below the length; otherwise a chunk is a KV block
_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)  # of its decoding attention kernel
_FUSED_QK_NORM_HEAD_SIZES = (64, 128, 256)  # of the kernel that fuses the q/k norms with RoPE
_PYTORCH = "TensorRT-LLM's PyTorch backend"
_USE_NATIVE = "use --backend native"
_SHIFTED_WINDOWS = Unsupported(
    "TensorRT-LLM's KV cache loses track of this model's windows at this pp", "use another --pp, or --tp"
)


def is_mended() -> bool:
    return machine.trtllm_release() >= _MENDED_IN


def padded_width(width: int, step: int) -> int:
    return -(-width // step) * step


def step_tokens(limits: Limits) -> int:
    """A `max_num_tokens` in which a chunk of a prompt always fits, beside a token for each other request.

    A prompt that does not fit a step is cut at multiples of the chunk size, so with less it would wait for ever.
    """
    return max(limits.max_num_tokens, WINDOWED_CHUNK + limits.max_batch_size - 1)


def engine_obstacle(subject: BuildInput) -> Unsupported | None:
    """Why no machine could build this engine."""
    return engine_fault(subject) or _kernel_obstacle(subject, engines=True)


def pytorch_obstacle(subject: BuildInput) -> Unsupported | None:
    """Why no machine could run this export, with the installed release or else the one that trtkit is written for."""
    return pytorch_fault(subject) or _kernel_obstacle(subject, engines=False)


def engine_fault(subject: BuildInput) -> Unsupported | None:
    """What the engine backend's model classes and runtime lack or get wrong, mostly without an error."""
    spec, family, layout = subject.spec, subject.family, subject.layout
    reason, theirs = family.trtllm.obstacle(spec), ENGINES.get(family.model_type)
    if theirs is None:
        reason = reason or "it lacks this architecture"
    elif not reason and (setting := unlisted_setting(spec, theirs.settings) or _inexpressible_magnitude(spec)):
        reason = f"it would ignore {setting}"
    if reason:
        return Unsupported(f"TensorRT-LLM cannot build this {family.model_type} model ({reason})")
    if _shifts_windows(subject):
        return _SHIFTED_WINDOWS
    # An engine pads its logits to a multiple of tp, and the runtime reads them as padded to one of tp x pp.
    if padded_width(spec.vocab_size, layout.tp) != padded_width(spec.vocab_size, layout.ranks):
        return Unsupported(
            f"TensorRT-LLM's runtime would misread the logits of a vocabulary of {spec.vocab_size:,} at tp {layout.tp} "
            f"and pp {layout.pp}",
            "choose another --pp, or --tp",
        )
    return _format_obstacle(subject)


def pytorch_fault(subject: BuildInput) -> Unsupported | None:
    """The same for the PyTorch backend."""
    return _pytorch_model_fault(subject) or _format_obstacle(subject) or _pytorch_recipe_fault(subject)


def gpu_obstacle(
    gpu: machine.Gpu, recipe: Recipe, spec: ModelSpec | None = None, *, engines: bool
) -> Unsupported | None:
    """Why this GPU cannot run a format that is in `GEMMS`, as an engine or else on PyTorch.

    Without `spec`, it judges a dense model.
    """
    if obstacle := machine.too_old_for_trtllm(gpu):
        return obstacle
    gemm, is_datacenter_blackwell = gemm_of(recipe), 100 <= gpu.sm < 120
    if gemm.weight_only and is_datacenter_blackwell and (engines or gpu.sm not in (100, 103)):
        lacks = "builds no INT8 weight-only engines" if engines else "has no INT8 weight-only kernels"
        return Unsupported(f"TensorRT-LLM {lacks} for the {gpu}", "use --quant fp8-w8a8")
    if gpu.sm >= 120 and not engines and misorders_int8(recipe, spec):
        return Unsupported(
            f"before 1.4, {_PYTORCH} orders INT8 weights wrongly for the {gpu}",
            "use --quant fp8-w8a8, or build an engine",
        )
    if kv_cache := KV_FORMATS.get(recipe.kv_cache.dtype):
        title, remedy = f"{recipe.kv_cache.dtype.upper()} KV cache", f"use --kv-cache {kv_cache.alternative}"
        if is_datacenter_blackwell and not kv_cache.on_datacenter_blackwell:
            return Unsupported(f"TensorRT-LLM has no {title} for the {gpu}", remedy)
        if gpu.sm < kv_cache.oldest_sm:
            needs = f"needs a GPU of SM{kv_cache.oldest_sm} or later"
            return Unsupported(f"TensorRT-LLM's {title} {needs}, and this is a {gpu}", remedy)
    if gemm.fp8 and gpu.sm < machine.OLDEST_FP8_SM:
        needs = f"need a GPU of SM{machine.OLDEST_FP8_SM} or later"
        return Unsupported(f"FP8 GEMMs {needs}, and this is a {gpu}", "use --quant int8")
    return None


def misorders_int8(recipe: Recipe, spec: ModelSpec | None) -> bool:
    """Whether the PyTorch backend would compute garbage from SM120 on. Routed experts are not affected."""
    return gemm_of(recipe).weight_only and not is_mended() and (spec is None or _has_linear_layers(spec, recipe))


def unapplied_window(spec: ModelSpec) -> int | None:
    """The smallest window, if the PyTorch backend would attend past it. Sequences no longer than it are right."""
    windows, applies = [cache.window for cache in spec.caches], PYTORCH[spec.family].applies_windows
    if applies == "always" or (applies == "if uniform, from 1.4" and all(windows) and is_mended()):
        return None
    return min(filter(None, windows), default=None)


def pytorch_environment(subject: BuildInput) -> dict[str, str]:
    """Turns off a fused all-reduce that would read an input scale which does not exist."""
    spec, recipe = subject.spec, subject.recipe
    if not (PYTORCH[spec.family].all_reduce_reads_input_scales and subject.layout.tp > 1 and recipe.scales_inputs):
        return {}
    keeps_gate_up = any(weight.kind == "ffn.up" and not recipe.covers(weight) for weight in inventory(spec).values())
    return {"TRTLLM_LLAMA_EAGER_FUSION_DISABLED": "1"} if keeps_gate_up else {}


def was_miscomputed(subject: BuildInput, max_seq_len: int, *, engines: bool) -> bool:
    """Whether a folder of the first revision gives wrong logits for a model that the rules above allow."""
    spec, tp = subject.spec, subject.layout.tp
    for rope in _ropes(spec):
        if rope.scaling == "yarn":
            is_fused = not engines and not has_mla(spec)
            if is_fused or "attention_factor" in (trtllm_scaling(subject.description.config, rope) or {}):
                return True
    if not engines:
        attentions = (layer.mixer for layer in spec.layer_specs)
        return any(tp > x.kv_heads and (x.qkv_bias or subject.recipe.layers == "all") for x in attentions)
    return takes_long_factors(spec, max_seq_len) or (tp > 1 and sums_biases(spec))


def takes_long_factors(spec: ModelSpec, max_seq_len: int) -> bool:
    """Whether an engine of this length is past LongRoPE's original context."""
    return any(rope.scaling == "longrope" and max_seq_len > rope.original_length for rope in _ropes(spec))


def sums_biases(spec: ModelSpec) -> bool:
    """A parallel block of an engine adds its output biases on every rank, before the all-reduce."""
    return any(
        layer.block in ("parallel", "parallel_two_norms") and (layer.mixer.out_bias or layer.ffn.bias)
        for layer in spec.layer_specs
    )


def has_mla(spec: ModelSpec) -> bool:
    return any(layer.mixer.mla for layer in spec.layer_specs)


def has_experts(spec: ModelSpec) -> bool:
    return any(layer.ffn.experts for layer in spec.layer_specs)


def has_dense_ffn(spec: ModelSpec) -> bool:
    return not all(layer.ffn.experts for layer in spec.layer_specs)


def _ropes(spec: ModelSpec) -> list[Rope]:
    return list(dict.fromkeys(layer.mixer.rope for layer in spec.layer_specs if layer.mixer.rope))


def _format_obstacle(subject: BuildInput) -> Unsupported | None:
    if FP32 in subject.weight_formats:
        return Unsupported(
            "TensorRT-LLM's paged attention needs 16 bits", "make the checkpoint with --dtype bfloat16 or float16"
        )
    lacking = subject.unlisted_format(GEMMS)
    return Unsupported(f"TensorRT-LLM has no kernel for {lacking}", "choose another --quant") if lacking else None


def _pytorch_model_fault(subject: BuildInput) -> Unsupported | None:
    spec, family = subject.spec, subject.family
    if not (theirs := PYTORCH.get(family.model_type)):
        return Unsupported(f"{_PYTORCH} has no {family.model_type} model (it has {', '.join(PYTORCH)})")
    if setting := unlisted_setting(spec, theirs.settings) or _inexpressible_magnitude(spec):
        return Unsupported(
            f"{_PYTORCH} would ignore or refuse this model's {setting}", f"build an engine, or {_USE_NATIVE}"
        )
    if _shifts_windows(subject) and not unapplied_window(spec):
        return _SHIFTED_WINDOWS
    for layer in dict.fromkeys(spec.layer_specs):
        attention, experts = layer.mixer, layer.ffn.experts
        if attention.mla and experts and not experts.shared_width:
            return Unsupported(f"{_PYTORCH} needs this model to have a shared expert", _USE_NATIVE)
        if theirs.fuses_qk_norm and attention.head_size not in _FUSED_QK_NORM_HEAD_SIZES:
            heads = f"{family.title} heads of size {attention.head_size}"
            return Unsupported(f"{_PYTORCH} has no kernel for {heads}", _USE_NATIVE)
    if theirs.fuses_qk_norm and subject.dtype == "float16":
        return Unsupported(
            f"{_PYTORCH} runs {family.title} only in bfloat16", "make a checkpoint with --dtype bfloat16"
        )
    return None


def _pytorch_recipe_fault(subject: BuildInput) -> Unsupported | None:
    spec, recipe, gemm = subject.spec, subject.recipe, gemm_of(subject.recipe)
    if recipe.kv_cache.quantized:
        return Unsupported(
            f"{_PYTORCH} would ignore the scales of an 8-bit KV cache", "leave out --kv-cache, or build an engine"
        )
    if has_mla(spec) and recipe.layers == "all" and gemm.keeps_codes():
        return Unsupported(f"{_PYTORCH} fuses MLA's latent projections without their scales", "use --layers ffn")
    if gemm.weight_only and not PYTORCH[spec.family].splits_int8_scales:
        return Unsupported(
            f"{_PYTORCH} cannot split the INT8 scales of the fused matrices of {subject.family.title}",
            "use --quant fp8-w8a8 or none",
        )
    if gemm.weight_only and not is_mended():
        biased = [x.bias_of for x in inventory(spec).values() if x.bias_of and recipe.covers(x.bias_of)]
        if biased:
            remedy = "--quant fp8-w8a8 or none" if any(weight.role == "ffn" for weight in biased) else "--layers ffn"
            return Unsupported(
                f"before 1.4, {_PYTORCH} drops the bias of an INT8 layer, and {biased[0].name} has one", f"use {remedy}"
            )
    return None


def _inexpressible_magnitude(spec: ModelSpec) -> str | None:
    """TensorRT-LLM works out RoPE's magnitude itself. Only YaRN's, at a factor above 1, can be set through `mscale`."""
    for rope in _ropes(spec):
        if rope.scaling == "yarn" and rope.factor > 1:
            continue
        is_long = rope.scaling == "longrope"
        theirs = longrope_gain(spec.max_positions / rope.original_length, rope.original_length) if is_long else 1.0
        if not math.isclose(rope.magnitude, theirs, rel_tol=1e-6):
            return f"attention_factor = {rope.magnitude:.6g}"
    return None


def _kernel_obstacle(subject: BuildInput, *, engines: bool) -> Unsupported | None:
    """TensorRT-LLM raises at these by itself, but only after minutes of work."""
    for layer in subject.spec.layer_specs:
        if not layer.mixer.mla and layer.mixer.head_size not in _HEAD_SIZES:
            return Unsupported(f"TensorRT-LLM has no attention kernel for heads of size {layer.mixer.head_size}")
    return _misalignment(subject, engines=engines)


def _shifts_windows(subject: BuildInput) -> bool:
    """Its KV pools count layers from the start of their stage, and its attention from the start of the model."""
    spec, layout = subject.spec, subject.layout
    windows = [cache.window for cache in spec.caches]
    stages = (layout.layers_of(spec, stage) for stage in range(layout.pp))
    return any(windows[index] != windows[layer] for layers in stages for index, layer in enumerate(layers))


def _has_linear_layers(spec: ModelSpec, recipe: Recipe) -> bool:
    """Whether the recipe covers more than routed experts."""
    ffns = (layer.ffn for layer in spec.layer_specs)
    return recipe.layers == "all" or any(not ffn.experts or ffn.experts.shared_width for ffn in ffns)


def _misalignment(subject: BuildInput, *, engines: bool) -> Unsupported | None:
    """An FFN's own width is padded. These sizes cannot be, as other layers read them."""
    spec, recipe, tp = subject.spec, subject.recipe, subject.layout.tp
    gemm = gemm_of(recipe)
    multiple = gemm.engine_multiple if engines else gemm.pytorch_multiple
    # An engine's INT8 linear layer rounds both of its sizes up to 64 a rank, even the one that it does not split.
    rounds_both = engines and gemm.weight_only and _has_linear_layers(spec, recipe)
    sizes = [("the hidden size", spec.hidden_size, multiple * (tp if rounds_both else 1))]
    for attention in dict.fromkeys(layer.mixer for layer in spec.layer_specs):
        if recipe.format and recipe.layers == "all" and not attention.mla:
            queries = attention.heads // tp * attention.head_size
            qkv = queries + attention.cache.on_rank(tp).elements_per_token
            sizes += [("a rank's query width", queries, multiple), ("a rank's QKV width", qkv, multiple)]
    for name, size, wanted in sizes:
        if size % wanted:
            return Unsupported(
                f"TensorRT-LLM's kernels for this format need {name} to be a multiple of {wanted} at tp {tp}, and it "
                f"is {size}",
                "choose another --tp, --layers or --quant",
            )
    return None
