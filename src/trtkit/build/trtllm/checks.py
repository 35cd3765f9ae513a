"""Everything that can be known to stop a build, before it takes minutes to find out."""

from __future__ import annotations

from trtkit import machine
from trtkit.build.subject import Subject
from trtkit.build.trtllm.staging import INT8_MULTIPLE, multiple_for
from trtkit.model.recipe import Recipe

_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)  # of its decoding attention kernel


def model_obstacle(subject: Subject) -> str | None:
    """Why no machine could build this engine."""
    spec, family = subject.spec, subject.family
    if reason := family.trtllm.obstacle(spec):
        return f"TensorRT-LLM cannot build this {family.model_type} model ({reason})"
    if subject.dtype == "float32":
        return "TensorRT-LLM's paged attention needs 16 bits; make the checkpoint with --dtype bfloat16 or float16"
    if spec.head_size not in _HEAD_SIZES:
        return f"TensorRT-LLM has no attention kernel for heads of size {spec.head_size}"
    if _shifts_windows(subject):
        return "TensorRT-LLM's KV cache loses track of this model's windows at this pp; choose another --pp, or --tp"
    return _misalignment(subject)


def machine_obstacle(recipe: Recipe, *, engines: bool = True) -> str | None:
    """Why this machine cannot build or run the format."""
    if obstacle := machine.trtllm_obstacle(engines=engines):
        return obstacle
    gpu = machine.driver().gpus[0]
    if recipe.quant == "int8" and 100 <= gpu.sm < 120:
        return f"TensorRT-LLM has no INT8 weight-only kernels for the {gpu}; use --quant fp8-w8a8"
    if recipe.kv_cache.dtype == "int8" and 100 <= gpu.sm < 120:
        return f"TensorRT-LLM has no INT8 KV cache for the {gpu}; use --kv-cache fp8"
    if recipe.kv_cache.dtype == "fp8" and gpu.sm < 89:
        return f"TensorRT-LLM's FP8 KV cache needs a GPU of SM89 or later, and this is a {gpu}; use --kv-cache int8"
    if recipe.quant == "fp8-w8a8" and gpu.sm < 89:
        return f"FP8 products need a GPU of SM89 or later, and this is a {gpu}; use --quant int8"
    return None


def _shifts_windows(subject: Subject) -> bool:
    """Its KV pools count layers from the start of their stage, and its attention from the start of the model."""
    spec, layout = subject.spec, subject.layout
    stages = (layout.layers_of(spec, stage) for stage in range(layout.pp))
    return any(spec.window(index) != spec.window(layer) for layers in stages for index, layer in enumerate(layers))


def _misalignment(subject: Subject) -> str | None:
    """An FFN's own width is padded. These sizes cannot be, as other layers read them."""
    spec, recipe, tp = subject.spec, subject.recipe, subject.layout.tp
    multiple = multiple_for(recipe.quant)
    # An INT8 linear layer rounds both of its sizes up to 64 a rank, even the one that it does not split.
    has_linears = recipe.layers == "all" or not spec.experts_of(0) or bool(spec.experts and spec.experts.shared_width)
    sizes = [("the hidden size", spec.hidden_size, multiple * (tp if multiple == INT8_MULTIPLE and has_linears else 1))]
    if recipe.quant != "none" and recipe.layers == "all":
        queries, keys = spec.heads // tp * spec.head_size, max(spec.kv_heads // tp, 1) * spec.head_size
        sizes += [("a rank's query width", queries, multiple), ("a rank's QKV width", queries + 2 * keys, multiple)]
    for name, size, wanted in sizes:
        if size % wanted:
            return (
                f"TensorRT-LLM's kernels for this format need {name} to be a multiple of {wanted} at tp {tp}, and it "
                f"is {size}; choose another --tp, --layers or --quant"
            )
    return None
