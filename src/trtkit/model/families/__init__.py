"""The table of model families. Each maps a Hugging Face config to a `ModelSpec`, and its tensors to our weights."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from trtkit.errors import TrtkitError
from trtkit.model.families import (
    cohere,
    deepseek,
    ernie,
    falcon,
    gemma,
    gemma4,
    glm,
    glm_moe,
    gpt2,
    gpt_oss,
    granite,
    llama,
    minimax,
    ministral,
    nemotron,
    neox,
    olmo,
    opt,
    phi,
    qwen,
    qwen_next,
    smollm,
)
from trtkit.model.families.config import MAX_REPEATS, Config, NoFamilyError
from trtkit.model.families.family import Family
from trtkit.model.families.multimodal import MULTIMODAL, text_model_fields
from trtkit.model.families.rope import rope_fields
from trtkit.model.spec import ModelSpec

FAMILIES = {
    family.model_type: family
    for module in (
        llama, ministral, smollm, qwen, qwen_next, gemma, gemma4, phi, gpt2, gpt_oss, neox, opt, falcon, glm, glm_moe,
        granite, nemotron, deepseek, minimax, ernie, olmo, cohere,
    )
    for family in vars(module).values()
    if isinstance(family, Family)
}  # fmt: skip
# The commonest, which are refused without asking transformers.
_ENCODERS = ("bert", "roberta", "xlm-roberta", "electra", "mpnet", "t5", "bart", "whisper", "wav2vec2", "vit", "clip")
_OTHER_TASKS = re.compile(r"For(?!CausalLM|ConditionalGeneration|\w*Text(To|2)Text)[A-Z]|Reward|Classifi|Embedding")
# What training tools save as the architecture, when they have wrapped the model or renamed its class.
_WRAPPERS = re.compile(r"^FSDP|^(AutoModel.*WithValueHead|PeftModel.*|OptimizedModule|DistributedDataParallel)$")


class Description(NamedTuple):
    family: Family
    config: Config  # the text model's, with the family's defaults
    spec: ModelSpec


def describe(fields: Mapping[str, Any], owner: str) -> Description:
    """Reads the contents of a config.json. `owner` names the model in errors."""
    outer = Config(fields, owner)
    if is_multimodal(fields):
        fields = text_model_fields(outer)
    # Attention in both directions makes no decoder, and another name for the weights' file is not followed.
    Config(fields, owner).demand({"is_causal": True, "transformers_weights": None})
    family = _family(outer, str(fields.get("model_type")))
    config = Config({**family.defaults, **{key: fields[key] for key in fields if key not in family.foreign}}, owner)
    config.read |= {"is_causal", "transformers_weights"}
    config.require(family.requires)
    if not family.partial_rope:
        rope_fields(config).require({"partial_rotary_factor": 1.0})
    spec = family.describe(config)
    if "per_layer_config" not in config.read:  # transformers gives it to every class
        config.require({"per_layer_config": {}})
    for uniform in set(spec.uniform_specs):
        _check(uniform, config)
    return Description(family, config, spec)


def is_multimodal(fields: Mapping[str, Any]) -> bool:
    return str(fields.get("model_type")) in MULTIMODAL


def _family(config: Config, text_type: str) -> Family:
    model_type, architectures = str(config.get("model_type", "")), config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else ""
    architecture = _WRAPPERS.sub("", architecture)
    if not model_type:
        raise config.error("model_type is missing")
    what = f"{config.owner} is {architecture or 'a model'} (model_type {model_type!r})"
    if text_type != model_type:
        what += f", with a text model of type {text_type!r}"
    family = FAMILIES.get(text_type)
    # A model that brings a class of its own, under another name, has only borrowed the model type.
    stem = model_type.removesuffix("_text").replace("_", "")
    is_own_class = (
        config.get("auto_map") and architecture and not architecture.lower().replace("_", "").startswith(stem)
    )
    if not family and (config.get("is_encoder_decoder") or model_type in _ENCODERS):
        raise TrtkitError(f"{what}, an encoder or encoder-decoder model. Give a decoder-only language model.")
    if family and is_own_class:
        raise TrtkitError(f"{what}, which is not supported. It needs its own code, which trtkit never runs.")
    if _OTHER_TASKS.search(architecture):
        raise TrtkitError(f"{what}, which does not generate text. Give the causal language model instead.")
    if family:
        return family
    raise NoFamilyError(
        f"{what}, which has no family. Model types that have one: {', '.join(FAMILIES)}.",
        f"trtkit has no family for the model type {text_type}",
    )


def _check(spec: ModelSpec, config: Config) -> None:
    net, mamba = spec.delta_net, spec.mamba
    counts = (spec.heads, spec.experts and spec.experts.count, net and net.value_heads, mamba and mamba.heads)
    if max(count or 0 for count in counts) > MAX_REPEATS:
        raise config.error(f"at most {MAX_REPEATS} heads or experts are supported")
    if spec.heads % spec.kv_heads:
        raise config.error(f"{spec.heads} attention heads cannot share {spec.kv_heads} KV heads evenly")
    if net and net.value_heads % net.key_heads:
        raise config.error(f"{net.value_heads} value heads cannot share {net.key_heads} key heads evenly")
    if mamba and mamba.heads % mamba.groups:
        raise config.error(f"{mamba.heads} Mamba heads cannot form {mamba.groups} groups")
    if moe := spec.experts:
        if moe.count % moe.groups or moe.top_groups > moe.groups:
            raise config.error(f"{moe.count} experts cannot form {moe.groups} groups, {moe.top_groups} of them chosen")
        if moe.top_k > (eligible := moe.count // moe.groups * moe.top_groups):
            raise config.error(f"a token cannot choose {moe.top_k} of {eligible} experts")
