"""What stops TensorRT-LLM's engines from running a model in a format, and the rules that its PyTorch backend shares.

`build`, `inspect` and the runtime all judge by these rules.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.formats import FLOAT_MULTIPLE, Use, held_recipe, missing_kernel, size_multiple, uses_of
from trtkit.build.trtllm.padding import padded_width
from trtkit.build.trtllm.settings import ENGINES
from trtkit.errors import Unsupported
from trtkit.model.families.rope import longrope_gain, trtllm_scaling
from trtkit.model.layers import Rope
from trtkit.model.limits import Limits
from trtkit.model.settings import unlisted_setting
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory

REVISION = 2  # of how trtkit prepares a model for TensorRT-LLM. Folders that state none are of the first.
WINDOWED_CHUNK = 256  # tokens, where a window is below the length; otherwise a chunk is a KV block
HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)  # of its decoding attention kernel
SHIFTED_WINDOWS = Unsupported(
    "TensorRT-LLM's KV cache loses track of this model's windows at this pp", "use another --pp, or --tp"
)


def family_uses(subject: BuildInput, *, engines: bool, where: Callable[[WeightInfo], bool] | None = None) -> list[Use]:
    recipe = held_recipe(subject.recipe, subject.spec, engines=engines)
    return uses_of(recipe, filter(where, inventory(subject.spec).values()))


def step_tokens(limits: Limits) -> int:
    """A `max_num_tokens` in which a chunk of a prompt always fits, beside a token for each other request.

    A prompt that does not fit a step is cut at multiples of the chunk size, so with less it would wait for ever.
    """
    return max(limits.max_num_tokens, WINDOWED_CHUNK + limits.max_batch_size - 1)


def engine_obstacle(subject: BuildInput) -> Unsupported | None:
    """Why no machine could build this engine."""
    return engine_fault(subject) or kernel_obstacle(subject, engines=True)


def engine_fault(subject: BuildInput) -> Unsupported | None:
    """What the engine backend's model classes and runtime lack or get wrong, mostly without an error."""
    spec, family, layout = subject.spec, subject.family, subject.layout
    reason, theirs = family.trtllm.obstacle(spec), ENGINES.get(family.model_type)
    if theirs is None:
        reason = reason or "it lacks this architecture"
    elif not reason and (setting := unlisted_setting(spec, theirs.settings) or inexpressible_magnitude(spec)):
        reason = f"it would ignore {setting}"
    if reason:
        return Unsupported(f"TensorRT-LLM cannot build this {family.model_type} model ({reason})")
    if shifts_windows(subject):
        return SHIFTED_WINDOWS
    # An engine pads its logits to a multiple of tp, and the runtime reads them as padded to one of tp x pp.
    if padded_width(spec.vocab_size, layout.tp) != padded_width(spec.vocab_size, layout.ranks):
        return Unsupported(
            f"TensorRT-LLM's runtime would misread the logits of a vocabulary of {spec.vocab_size:,} at tp {layout.tp} "
            f"and pp {layout.pp}",
            "choose another --pp, or --tp",
        )
    return format_obstacle(subject, engines=True)


def was_miscomputed(subject: BuildInput, max_seq_len: int, *, engines: bool) -> bool:
    """Whether a folder of the first revision gives wrong logits for a model that the rules above allow."""
    spec, tp = subject.spec, subject.layout.tp
    for rope in _ropes(spec):
        if rope.scaling == "yarn":
            is_fused = not engines and not has_mla(spec)
            if is_fused or "attention_factor" in (trtllm_scaling(subject.description.config, rope) or {}):
                return True
    if not engines:
        attentions = spec.attentions.values()
        return any(tp > x.kv_heads and (x.qkv_bias or subject.recipe.layers == "all") for x in attentions)
    return takes_long_factors(spec, max_seq_len) or (tp > 1 and sums_biases(spec))


def takes_long_factors(spec: ModelSpec, max_seq_len: int) -> bool:
    """Whether an engine of this length is past LongRoPE's original context."""
    return any(rope.scaling == "longrope" and max_seq_len > rope.original_length for rope in _ropes(spec))


def sums_biases(spec: ModelSpec) -> bool:
    """Whether an engine would add some output biases once for each rank."""
    return ENGINES[spec.family].sums_parallel_biases and any(
        own.block in ("parallel", "parallel_two_norms") and (spec.attention(layer).out_bias or spec.ffn(layer).bias)
        for layer, own in enumerate(spec.layer_specs)
    )


def has_mla(spec: ModelSpec) -> bool:
    return any(attention.mla for attention in spec.attentions.values())


def has_experts(spec: ModelSpec) -> bool:
    return any(layer.experts for layer in spec.layer_specs)


def has_dense_ffn(spec: ModelSpec) -> bool:
    return not all(ffn.experts for ffn in spec.ffns.values())


def _ropes(spec: ModelSpec) -> list[Rope]:
    return list(dict.fromkeys(attention.rope for attention in spec.attentions.values() if attention.rope))


def format_obstacle(subject: BuildInput, *, engines: bool) -> Unsupported | None:
    return float32_obstacle(subject) or missing_kernel(family_uses(subject, engines=engines), engines=engines)


def float32_obstacle(subject: BuildInput) -> Unsupported | None:
    if subject.dtype != "float32":
        return None
    return Unsupported(
        "TensorRT-LLM's paged attention needs 16 bits", "make the checkpoint with --dtype bfloat16 or float16"
    )


def inexpressible_magnitude(spec: ModelSpec) -> str | None:
    """TensorRT-LLM works out RoPE's magnitude itself. Only YaRN's, at a factor above 1, can be set through `mscale`."""
    for rope in _ropes(spec):
        if rope.scaling == "yarn" and rope.factor > 1:
            continue
        is_long = rope.scaling == "longrope"
        theirs = longrope_gain(spec.max_positions / rope.original_length, rope.original_length) if is_long else 1.0
        if not math.isclose(rope.magnitude, theirs, rel_tol=1e-6):
            return f"attention_factor = {rope.magnitude:.6g}"
    return None


def kernel_obstacle(subject: BuildInput, *, engines: bool) -> Unsupported | None:
    """TensorRT-LLM raises at these by itself, but only after minutes of work."""
    for attention in subject.spec.attentions.values():
        if not attention.mla and attention.head_size not in HEAD_SIZES:
            return Unsupported(f"TensorRT-LLM has no attention kernel for heads of size {attention.head_size}")
    return _misalignment(subject, engines=engines)


def shifts_windows(subject: BuildInput) -> bool:
    """Its KV pools count layers from the start of their stage, and its attention from the start of the model."""
    spec, layout = subject.spec, subject.layout
    windows = [cache.window for cache in spec.caches]
    stages = (layout.layers_of(spec, stage) for stage in range(layout.pp))
    return any(windows[index] != windows[layer] for layers in stages for index, layer in enumerate(layers))


def _misalignment(subject: BuildInput, *, engines: bool) -> Unsupported | None:
    """An FFN's own width is padded. These sizes cannot be, as other layers read them."""
    spec, tp, uses = subject.spec, subject.layout.tp, family_uses(subject, engines=engines)
    # An engine's integer linear layer rounds both of its sizes up for each rank, even the one that it does not split.
    rounded = [use.multiple(engines=True) * tp for use in uses if engines and use.format.is_integer and not use.routed]
    hidden = max([FLOAT_MULTIPLE, *rounded, *(use.hidden_multiple(engines=engines) for use in uses)])
    sizes = [("the hidden size", spec.hidden_size, hidden)]
    in_attention = family_uses(subject, engines=engines, where=lambda weight: weight.role == "attention")
    multiple = size_multiple(in_attention, engines=engines)
    for attention in dict.fromkeys(spec.attentions.values()):
        if in_attention and not attention.mla:
            queries = attention.heads // tp * attention.head_size
            cached = attention.cache.on_rank(tp).elements_per_token
            sizes += [("a rank's query width", queries, multiple), ("a rank's QKV width", queries + cached, multiple)]
            sizes += [("a rank's key width", cached // 2, use.format.group_rows) for use in in_attention]
    for name, size, wanted in sizes:
        if size % wanted:
            return Unsupported(
                f"TensorRT-LLM's kernels for this format need {name} to be a multiple of {wanted} at tp {tp}, and it "
                f"is {size}",
                "choose another --tp, --layers or --quant",
            )
    return None
