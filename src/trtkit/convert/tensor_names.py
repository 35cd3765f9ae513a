"""The names that training tools give to a model's tensors, and what else they leave among them."""

from __future__ import annotations

import re
from collections.abc import Collection

# Wrappers that may stand around any module: those of torch.compile, activation checkpointing, FSDP and Lightning.
_INNER_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_(checkpoint|fsdp|offload)_wrapped_module|_forward_module)\.")
# What holds the decoder: its own classes, a multimodal model, PEFT, DDP or DeepSpeed, TRL's model with a value head.
_HOLDERS = "(backbone|base_model|gpt_neox|language_model|model|module|pretrained_model|text_model|transformer)"
_LEADING_HOLDERS = re.compile(rf"^({_HOLDERS}\.)+")
_TRAILING_HOLDERS = re.compile(rf"(?<![^.])({_HOLDERS}\.)+$")

# Tensors that have no part in the logits.
LEFTOVERS = (
    # Buffers that follow from the config, though older files hold them.
    "*.inv_freq", "*.original_inv_freq", "*.cos_cached", "*.sin_cached", "position_ids", "*.position_ids",
    # Heads that reinforcement learning, reward modelling or speculation trained beside the model's own.
    "v_head.*", "value_head.*", "reward_head.*", "score.*", "multiple_choice_head.*", "medusa_head.*", "mtp.*",
    # Transformer Engine's bookkeeping.
    "*._extra_state",
)  # fmt: skip

# What quantizers store for an 8-bit KV cache or 8-bit attention, neither of which changes a weight.
KV_SCALES = (
    "*.[qkv]_scale", "*.[qkv]_zero_point", "*.[kv]_proj.[kv]_bias", "*.kv_scale", "*.prob_scale", "*_proj.output_scale",
)  # fmt: skip

_QUANTIZED = "it is quantized, though its config does not say so. Give the unquantized model that it was made from"
# Tensors that show why a folder cannot be read, each with the cause and its remedy.
_CAUSES = {
    r"\.(lora_(embedding_)?[AB]|modules_to_save)(\.|$)": (
        "a PEFT model was saved with its adapter inside, and nothing says whether the weights beside it already "
        "include it. Load these tensors into that PEFT model, and call merge_and_unload().save_pretrained(DIR)"
    ),
    r"\.weight_(orig|mask)$": "it was saved while being pruned. Call torch.nn.utils.prune.remove, and save it again",
    r"\.parametrizations\.": (
        "its weights were saved as parametrizations. Call torch.nn.utils.parametrize.remove_parametrizations, "
        "and save it again"
    ),
    r"(^|\.)_?flat_param": (
        "FSDP saved it flattened. Save it again with the state dict type FULL_STATE_DICT, or gather its shards with "
        "`accelerate merge-weights`"
    ),
    r"\.(qweight|qzeros|SCB|absmax|weight_packed|weight_scale(_inv)?|scales)$|_quantizer\.": _QUANTIZED,
}


def unwrapped(name: str) -> str:
    """The name that the module has in the model itself."""
    return _INNER_WRAPPERS.sub("", name)


def plain_name(name: str) -> str:
    """Less all that depends on which classes were around the model when it was saved."""
    return _LEADING_HOLDERS.sub("", unwrapped(name)).replace(".base_layer.", ".")


def unknown_holders(names: Collection[str], embeddings: Collection[str]) -> list[str]:
    """The prefixes, such as `policy.`, under which a class of the user's own holds a whole decoder."""
    if any(embedding in names for embedding in embeddings):
        return []
    prefixes = (name.removesuffix(x) for x in embeddings for name in names if name.endswith(f".{x}"))
    return sorted({_TRAILING_HOLDERS.sub("", prefix) for prefix in prefixes})


def known_cause(names: Collection[str]) -> tuple[str, str] | None:
    """One of these names, with what it says about the folder."""
    for pattern, cause in _CAUSES.items():
        if name := next(filter(re.compile(pattern).search, names), None):
            return name, cause
    return None
