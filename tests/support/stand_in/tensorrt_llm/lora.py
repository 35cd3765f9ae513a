"""What the PyTorch backend makes of a PEFT folder, for a model whose files have separate projections."""

import json
import re

from safetensors.torch import load_file

_TARGETS = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "up_proj": "mlp_gate",
    "down_proj": "mlp_4h_to_h",
}


def adapter_deltas(folder, lora_config, model_config):
    """By the name of each weight. Of the config it reads only `lora_alpha` and `use_rslora`."""
    config, tensors = (
        json.loads((folder / "adapter_config.json").read_text()),
        load_file(folder / "adapter_model.safetensors"),
    )
    deltas, ranks, found = {}, set(), set()
    for name in tensors:
        if match := re.fullmatch(r"base_model\.model\.(model\.layers\.(\d+)\.\w+\.(\w+))\.lora_A\.weight", name):
            a, b, target = tensors[name], tensors[name.replace("lora_A", "lora_B")], _TARGETS[match[3]]
            ranks.add(len(a))
            found.add((int(match[2]), target))
            is_dropped = model_config["model_type"] == "mistral" and target.startswith("mlp")
            if target in lora_config["lora_target_modules"] and not is_dropped:
                deltas[f"{match[1]}.weight"] = (
                    b @ a * config["lora_alpha"] / len(a) ** (0.5 if config.get("use_rslora") else 1)
                )
    assert len(ranks) == 1 and max(ranks) <= lora_config["max_lora_rank"], "a CUDA graph has one rank for each adapter"
    layers = range(model_config["num_hidden_layers"])
    assert found == {(layer, target) for layer in layers for target in lora_config["lora_target_modules"]}
    return deltas
