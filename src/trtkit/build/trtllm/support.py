"""What stops TensorRT-LLM from running a model in a format on a GPU. Each obstacle reads "cause; remedy".

`build`, `export hf`, `inspect` and the runtime all judge by these rules.
"""

from __future__ import annotations

import math

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.settings import ENGINES, PYTORCH
from trtkit.model.families.rope import longrope_gain, trtllm_scaling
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
_QWEN3_HEAD_SIZES = (64, 128, 256)  # of the kernel that fuses the q/k norms with RoPE
_PYTORCH = "TensorRT-LLM's PyTorch backend"
_SHIFTED_WINDOWS = "TensorRT-LLM's KV cache loses track of this model's windows at this pp; use another --pp, or --tp"


def is_mended() -> bool:
    return machine.trtllm_release() >= _MENDED_IN


def multiple_for(quant: str, *, engines: bool = True) -> int:
    """What the sizes of a rank's matrices must be multiples of."""
    return {"int8": 64, "fp8-w8a8": 16 if engines else 32}.get(quant, 8)


def padded_width(width: int, step: int) -> int:
    return -(-width // step) * step


def step_tokens(limits: Limits) -> int:
    """A `max_num_tokens` in which a chunk of a prompt always fits, beside a token for each other request.

    A prompt that does not fit a step is cut at multiples of the chunk size, so with less it would wait for ever.
    """
    return max(limits.max_num_tokens, WINDOWED_CHUNK + limits.max_batch_size - 1)


def engine_obstacle(subject: BuildInput) -> str | None:
    """Why no machine could build this engine."""
    return engine_fault(subject) or _kernel_obstacle(subject, engines=True)


def pytorch_obstacle(subject: BuildInput) -> str | None:
    """Why no machine could run this export, with the installed release or else the one that trtkit is written for."""
    return pytorch_fault(subject) or _kernel_obstacle(subject, engines=False)


def engine_fault(subject: BuildInput) -> str | None:
    """What the engine backend's model classes and runtime lack or get wrong, mostly without an error."""
    spec, family, layout = subject.spec, subject.family, subject.layout
    reason = family.trtllm.obstacle(spec)
    if not reason and family.model_type not in ENGINES:
        reason = "it lacks this architecture"
    if not reason and (setting := unlisted_setting(spec, ENGINES[family.model_type]) or _inexpressible_magnitude(spec)):
        reason = f"it would ignore {setting}"
    if reason:
        return f"TensorRT-LLM cannot build this {family.model_type} model ({reason})"
    if _shifts_windows(subject):
        return _SHIFTED_WINDOWS
    # An engine pads its logits to a multiple of tp, and the runtime reads them as padded to one of tp x pp.
    if padded_width(spec.vocab_size, layout.tp) != padded_width(spec.vocab_size, layout.ranks):
        return (
            f"TensorRT-LLM's runtime would misread the logits of a vocabulary of {spec.vocab_size:,} at tp {layout.tp} "
            f"and pp {layout.pp}; choose another --pp, or --tp"
        )
    return None


def pytorch_fault(subject: BuildInput) -> str | None:
    """The same for the PyTorch backend."""
    spec, recipe, model_type = subject.spec, subject.recipe, subject.family.model_type
    if model_type not in PYTORCH:
        return f"{_PYTORCH} has no {model_type} model; it has {', '.join(PYTORCH)}"
    if setting := unlisted_setting(spec, PYTORCH[model_type]) or _inexpressible_magnitude(spec):
        return f"{_PYTORCH} would ignore or refuse this model's {setting}; build an engine, or use --backend native"
    if _shifts_windows(subject) and not unapplied_window(spec):
        return _SHIFTED_WINDOWS
    if spec.mla and spec.experts and not spec.experts.shared_width:
        return f"{_PYTORCH} needs this model to have a shared expert; use --backend native"
    if model_type.startswith("qwen3") and spec.head_size not in _QWEN3_HEAD_SIZES:
        return f"{_PYTORCH} has no kernel for Qwen3 heads of size {spec.head_size}; use --backend native"
    if needs_bfloat16(spec) and subject.dtype == "float16":
        return f"{_PYTORCH} runs Qwen3 only in bfloat16; make a checkpoint with --dtype bfloat16"
    if recipe.kv_cache.quantized:
        return f"{_PYTORCH} would ignore the scales of an 8-bit KV cache; leave out --kv-cache, or build an engine"
    if spec.mla and recipe.layers == "all" and recipe.quant in ("int8", "fp8-w8a8"):
        return f"{_PYTORCH} fuses latent attention's matrices without their scales; use --layers ffn"
    if recipe.quant == "int8" and model_type == "phi3":
        return f"{_PYTORCH} cannot split the INT8 scales of Phi-3's fused matrices; use --quant fp8-w8a8 or none"
    if recipe.quant == "int8" and not is_mended():
        weights = inventory(spec)
        if biased := next((x for x, info in weights.items() if recipe.covers(info) and f"{x}.bias" in weights), None):
            remedy = "--quant fp8-w8a8 or none" if spec.ffn_bias else "--layers ffn"
            return f"before 1.4, {_PYTORCH} drops the bias of an INT8 layer, and {biased} has one; use {remedy}"
    return None


def gpu_obstacle(gpu: machine.Gpu, recipe: Recipe, spec: ModelSpec | None = None, *, engines: bool) -> str | None:
    """Why this GPU cannot run the format, as an engine or else on PyTorch. Without `spec`, for a dense model."""
    is_datacenter_blackwell = 100 <= gpu.sm < 120
    if gpu.sm < machine.OLDEST_SM:
        return f"TensorRT-LLM needs a GPU of SM{machine.OLDEST_SM} or later, and this is a {gpu}"
    if recipe.quant == "int8" and is_datacenter_blackwell and (engines or gpu.sm not in (100, 103)):
        lacks = "builds no INT8 weight-only engines" if engines else "has no INT8 weight-only kernels"
        return f"TensorRT-LLM {lacks} for the {gpu}; use --quant fp8-w8a8"
    if recipe.quant == "int8" and gpu.sm >= 120 and not engines and misorders_int8(recipe, spec):
        return (
            f"before 1.4, {_PYTORCH} orders INT8 weights wrongly for the {gpu}; "
            "use --quant fp8-w8a8, or build an engine"
        )
    if recipe.kv_cache.dtype == "int8" and is_datacenter_blackwell:
        return f"TensorRT-LLM has no INT8 KV cache for the {gpu}; use --kv-cache fp8"
    if recipe.kv_cache.dtype == "fp8" and gpu.sm < machine.OLDEST_FP8_SM:
        return f"TensorRT-LLM's FP8 KV cache needs a GPU of SM89 or later, and this is a {gpu}; use --kv-cache int8"
    if recipe.quant == "fp8-w8a8" and gpu.sm < machine.OLDEST_FP8_SM:
        return f"FP8 products need a GPU of SM89 or later, and this is a {gpu}; use --quant int8"
    return None


def needs_bfloat16(spec: ModelSpec) -> bool:
    """On the PyTorch backend, whose kernel for Qwen3's q/k norms and RoPE takes no other type."""
    return spec.family.startswith("qwen3")


def misorders_int8(recipe: Recipe, spec: ModelSpec | None) -> bool:
    """Whether the PyTorch backend would compute garbage from SM120 on. Routed experts are not affected."""
    return recipe.quant == "int8" and not is_mended() and (spec is None or _has_linear_layers(spec, recipe))


def unapplied_window(spec: ModelSpec) -> int | None:
    """The smallest window, if the PyTorch backend would attend past it. Sequences no longer than it are right."""
    is_applied = spec.family == "gemma3_text" or (
        spec.family in ("mistral", "mixtral") and all(spec.windows) and is_mended()
    )
    return None if is_applied else min(filter(None, spec.windows), default=None)


def pytorch_environment(subject: BuildInput) -> dict[str, str]:
    """Llama's fused all-reduce reads the input scale of every gate and up, which one kept as floats lacks."""
    recipe = subject.recipe
    keeps_gate_up = recipe.scales_inputs and any(part.endswith(".gate_up") for part in recipe.kept)
    is_affected = subject.family.model_type == "llama" and subject.layout.tp > 1 and keeps_gate_up
    return {"TRTLLM_LLAMA_EAGER_FUSION_DISABLED": "1"} if is_affected else {}


def was_miscomputed(subject: BuildInput, max_seq_len: int, *, engines: bool) -> bool:
    """Whether a folder of the first revision gives wrong logits for a model that the rules above allow."""
    spec, rope, tp = subject.spec, subject.spec.rope, subject.layout.tp
    if rope and rope.scaling == "yarn":
        is_fused = not engines and not spec.mla
        if is_fused or "attention_factor" in (trtllm_scaling(subject.description.config, rope) or {}):
            return True
    if not engines:
        return tp > spec.kv_heads and (spec.qkv_bias or subject.recipe.layers == "all")
    is_long = rope is not None and rope.scaling == "longrope" and max_seq_len > rope.original_length
    return is_long or (tp > 1 and sums_biases(spec))


def sums_biases(spec: ModelSpec) -> bool:
    """A parallel block of an engine adds its output biases on every rank, before the all-reduce."""
    return spec.block.startswith("parallel") and (spec.out_bias or spec.ffn_bias)


def _inexpressible_magnitude(spec: ModelSpec) -> str | None:
    """TensorRT-LLM works out RoPE's magnitude itself. Only YaRN's, at a factor above 1, can be set through `mscale`."""
    rope = spec.rope
    if rope is None or (rope.scaling == "yarn" and rope.factor > 1):
        return None
    is_long = rope.scaling == "longrope"
    theirs = longrope_gain(spec.max_positions / rope.original_length, rope.original_length) if is_long else 1.0
    return None if math.isclose(rope.magnitude, theirs, rel_tol=1e-6) else f"attention_factor = {rope.magnitude:.6g}"


def _kernel_obstacle(subject: BuildInput, *, engines: bool) -> str | None:
    """TensorRT-LLM raises at these by itself, but only after minutes of work."""
    if subject.dtype == "float32":
        return "TensorRT-LLM's paged attention needs 16 bits; make the checkpoint with --dtype bfloat16 or float16"
    if not subject.spec.mla and subject.spec.head_size not in _HEAD_SIZES:
        return f"TensorRT-LLM has no attention kernel for heads of size {subject.spec.head_size}"
    return _misalignment(subject, engines=engines)


def _shifts_windows(subject: BuildInput) -> bool:
    """Its KV pools count layers from the start of their stage, and its attention from the start of the model."""
    spec, layout = subject.spec, subject.layout
    stages = (layout.layers_of(spec, stage) for stage in range(layout.pp))
    return any(spec.window(index) != spec.window(layer) for layers in stages for index, layer in enumerate(layers))


def _has_linear_layers(spec: ModelSpec, recipe: Recipe) -> bool:
    """Whether the recipe covers more than routed experts."""
    return recipe.layers == "all" or not spec.experts_of(0) or bool(spec.experts and spec.experts.shared_width)


def _misalignment(subject: BuildInput, *, engines: bool) -> str | None:
    """An FFN's own width is padded. These sizes cannot be, as other layers read them."""
    spec, recipe, tp = subject.spec, subject.recipe, subject.layout.tp
    multiple = multiple_for(recipe.quant, engines=engines)
    # An engine's INT8 linear layer rounds both of its sizes up to 64 a rank, even the one that it does not split.
    rounds_both = engines and recipe.quant == "int8" and _has_linear_layers(spec, recipe)
    sizes = [("the hidden size", spec.hidden_size, multiple * (tp if rounds_both else 1))]
    if recipe.quant != "none" and recipe.layers == "all" and not spec.mla:
        queries, keys = spec.heads // tp * spec.head_size, max(spec.kv_heads // tp, 1) * spec.head_size
        sizes += [("a rank's query width", queries, multiple), ("a rank's QKV width", queries + 2 * keys, multiple)]
    for name, size, wanted in sizes:
        if size % wanted:
            return (
                f"TensorRT-LLM's kernels for this format need {name} to be a multiple of {wanted} at tp {tp}, and it "
                f"is {size}; choose another --tp, --layers or --quant"
            )
    return None
