"""What the ONNX graph, and with it the `tensorrt` backend, cannot express."""

from __future__ import annotations

from trtkit.errors import TrtkitError
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec


def graph_obstacle(spec: ModelSpec, recipe: Recipe | None = None) -> str | None:
    has_usual_heads = spec.heads > 1 and 16 <= spec.head_size <= 256
    lacking = {
        "latent attention": spec.mla,
        "experts": spec.experts,
        "soft cap in attention": spec.attention_softcap,  # TensorRT has no fused kernel with one
        "kernel for one head, or a head size outside 16 to 256": not (spec.mla or has_usual_heads),
        "FP8 activations (fp8-w8a8)": recipe and recipe.scales_inputs,
        "8-bit KV cache": recipe and recipe.kv_cache.quantized,
    }
    needed = [name for name, is_needed in lacking.items() if is_needed]
    return f"its graph has no {' or '.join(needed)}" if needed else None


def check_graph_support(spec: ModelSpec, recipe: Recipe) -> None:
    if obstacle := graph_obstacle(spec, recipe):
        raise TrtkitError(f"The tensorrt backend cannot take this model: {obstacle}. --backend native runs it.")


def overflow(cause: str) -> TrtkitError:
    return TrtkitError(
        f"The model overflows FP16, in which the graph for TensorRT computes: {cause}. "
        "--backend native runs it in bfloat16 or float32."
    )
