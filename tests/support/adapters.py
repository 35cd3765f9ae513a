"""LoRA adapters that PEFT itself makes and runs."""

import peft
import torch

from support.tiny_models import reference_model


def save_adapter(source, folder, safe_serialization=True, seed=0, checkpoint=None, **settings):
    """Returns the adapted model; given a checkpoint, on its dequantized weights."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(reference_model(source, checkpoint), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model.eval()
