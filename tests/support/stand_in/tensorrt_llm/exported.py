"""What the PyTorch backend computes from an export: transformers, told only what that backend's classes heed."""

import json
import os
from fnmatch import fnmatchcase

import torch
from safetensors.torch import load_file

from tensorrt_llm.nibbles import fp4_values, int4_values
from tensorrt_llm.rope import yarn_magnitude
from tensorrt_llm.strict import is_before_1_4

INT8_TILE = 64
_DEMANDED = {"phi3": "attention_bias", "deepseek_v3": "moe_layer_freq", "starcoder2": "mlp_type"}
_APPLY_WINDOWS = ("gemma3_text", "exaone4", "gpt_oss", "starcoder2")
_FIXED = {
    "gemma3_text": {"final_logit_softcapping": None, "attention_bias": False},
    "qwen2_moe": {"norm_topk_prob": False},
    "qwen3_moe": {"norm_topk_prob": True},
    "seed_oss": {"hidden_act": "silu"},
    "deepseek_v3": {"norm_topk_prob": True, "rope_interleave": True},
}


def exported_model(folder, tp=1, ep=1, deltas=None):
    """A function from tokens to logits. It does not round activations."""
    import transformers

    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
    fields = json.loads((folder / "config.json").read_text())
    if fields.pop("quantization_config", None):
        quantization = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
        _check_llama_fusion(tensors, fields, quantization, tp)
        for name in [name for name, tensor in tensors.items() if tensor.ndim == 2 and name.endswith(".weight")]:
            _dequantize(tensors, name.removesuffix(".weight"), quantization, tp // ep if ".experts." in name else tp)
    assert all(tensor.element_size() > 1 for tensor in tensors.values())
    tensors |= {name: tensors[name].float() + delta for name, delta in (deltas or {}).items()}
    if tp > fields["num_key_value_heads"]:
        assert not any(name.endswith("k_proj.bias") for name in tensors), "it repeats each value, and not each head"

    config = transformers.AutoConfig.for_model(**_heeded(fields))
    model, loading = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert type(model).__name__ == fields["architectures"][0] and not any(loading.values()), loading
    return torch.no_grad()(lambda tokens: model(torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy())


def _heeded(fields):
    family, scaling = fields["model_type"], fields.get("rope_scaling")
    assert family not in _DEMANDED or _DEMANDED[family] in fields, f"the config has no {_DEMANDED[family]}"
    assert not fields.keys() & {"rotary_pct", "rotary_dim"}, "it obeys these, which transformers ignores"
    fields = fields | _FIXED.get(family, {})
    if family not in (*_APPLY_WINDOWS, *(() if is_before_1_4() else ("mistral", "mixtral"))):
        fields = {key: value for key, value in fields.items() if key != "layer_types"}
        fields |= {"sliding_window": None, "use_sliding_window": False}
    if scaling and family.startswith("qwen"):
        assert scaling["type"] == "yarn", "it takes the type for a kind of position embedding"
    if scaling and scaling.get("type", scaling.get("rope_type")) == "yarn" and family != "gpt_oss":
        is_applied = family == "deepseek_v3" or (family == "qwen2" and fields.get("disable_fuse_rope"))
        fields["rope_scaling"] = scaling | {"attention_factor": yarn_magnitude(scaling)} if is_applied else None
    return fields


def _check_llama_fusion(tensors, fields, quantization, tp):
    """The real one fuses only above a hidden size of 4,096."""
    is_on = fields["model_type"] == "llama" and tp > 1 and os.environ.get("TRTLLM_LLAMA_EAGER_FUSION_DISABLED") != "1"
    for layer in range(fields["num_hidden_layers"]) if is_on and quantization["quant_algo"] == "FP8" else ():
        if f"model.layers.{layer}.mlp.gate_proj.input_scale" not in tensors:
            raise AttributeError("'Linear' object has no attribute 'input_scale'")


def _dequantize(tensors, module, quantization, parts):
    weight = tensors[f"{module}.weight"]
    if any(fnmatchcase(module, pattern) for pattern in quantization["exclude_modules"]):
        return
    assert module != "lm_head"
    inputs = weight.shape[1] / (parts if module.endswith(("down_proj", "w2", "o_proj")) else 1)
    if quantization["quant_algo"] == "MIXED_PRECISION" and not (
        quantization := quantization["quantized_layers"].get(module)
    ):
        return
    if quantization["quant_algo"] == "W4A16_AWQ":
        size = quantization["group_size"]
        assert ".experts." not in module and inputs % size == 0
        factors = tensors.pop(f"{module}.pre_quant_scale") if module.endswith(("down_proj", "o_proj")) else 1
        scales = tensors.pop(f"{module}.weight_scale").repeat_interleave(size, 1)
        tensors[f"{module}.weight"] = int4_values(weight, 0) * scales * factors
        return
    if quantization["quant_algo"] == "NVFP4":
        assert tensors.pop(f"{module}.input_scale").shape == () and inputs % 16 == 0
        scales = tensors.pop(f"{module}.weight_scale").float().repeat_interleave(16, 1)
        tensors[f"{module}.weight"] = fp4_values(weight) * scales * tensors.pop(f"{module}.weight_scale_2")
        return
    if quantization["quant_algo"] == "W8A16":
        assert weight.dtype == torch.int8 and inputs % INT8_TILE == 0, "its shuffle takes rows in whole tiles"
        assert f"{module}.bias" not in tensors or not is_before_1_4(), "the bias would be dropped"
    else:
        assert quantization["quant_algo"] == "FP8" and weight.dtype == torch.float8_e4m3fn
        assert inputs % (32 if ".experts." in module else 16) == 0
        assert tensors.pop(f"{module}.input_scale").shape == (), "without it, activations are still rounded"
    tensors[f"{module}.weight"] = weight.float() * tensors.pop(f"{module}.weight_scale").reshape(-1, 1)
