"""What TensorRT-LLM's PyTorch backend cannot load, or would load and then compute wrongly."""

from __future__ import annotations

from trtkit.build.subject import Subject
from trtkit.model.weights import inventory

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
}


def pytorch_obstacle(subject: Subject) -> str | None:
    """Completes "TensorRT-LLM's PyTorch backend ...", and gives the remedy."""
    spec, recipe, model_type = subject.spec, subject.recipe, subject.family.model_type
    if model_type not in ARCHITECTURES:
        return f"has no {model_type} model; it has {', '.join(ARCHITECTURES)}"
    if spec.activation != ("gelu_tanh" if model_type == "gemma3_text" else "silu"):
        return f"would ignore this model's activation, {spec.activation}; use --backend native"
    if recipe.kv_cache.quantized:
        return "would ignore the calibrated scales of an 8-bit KV cache; leave out --kv-cache, or build an engine"
    if spec.latent and recipe.layers == "all" and recipe.quant in ("int8", "fp8-w8a8"):
        return "fuses latent attention's matrices without their scales; use --layers ffn"
    if recipe.quant != "int8":
        return None
    weights = inventory(spec)
    if biased := next((x for x, info in weights.items() if recipe.covers(info) and f"{x}.bias" in weights), None):
        remedy = "--layers ffn" if not spec.ffn_bias else "--quant fp8-w8a8 or none"
        return f"drops the bias of an INT8 layer, and {biased} has one; use {remedy}"
    if model_type == "phi3":
        return "cannot split the INT8 scales of Phi-3's fused matrices; use --quant fp8-w8a8 or none"
    return None
