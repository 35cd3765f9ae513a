"""Some of the architectures that 1.3.0rc3 registers, spelled as it does."""

MODEL_CLASS_MAPPING = {}


def register_auto_model(name):
    return lambda cls: MODEL_CLASS_MAPPING.setdefault(name, cls)


@register_auto_model("LlamaForCausalLM")
@register_auto_model("MistralForCausalLM")
@register_auto_model("MixtralForCausalLM")
@register_auto_model("Qwen2ForCausalLM")
@register_auto_model("Qwen2MoeForCausalLM")
@register_auto_model("Qwen3ForCausalLM")
@register_auto_model("Qwen3MoeForCausalLM")
@register_auto_model("Gemma3ForCausalLM")
@register_auto_model("Phi3ForCausalLM")
@register_auto_model("DeepseekV3ForCausalLM")
@register_auto_model("Exaone4ForCausalLM")
@register_auto_model("GptOssForCausalLM")
@register_auto_model("Qwen3NextForCausalLM")
@register_auto_model("SeedOssForCausalLM")
@register_auto_model("Starcoder2ForCausalLM")
@register_auto_model("HunYuanDenseV1ForCausalLM")
class Model:
    pass
