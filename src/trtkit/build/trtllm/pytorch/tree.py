"""What the PyTorch backend can be given of a model in the Hugging Face layout: its config, formats and split."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.formats import (
    FP8_BLOCK_GEMM,
    PYTORCH_BACKEND,
    Use,
    coded_format,
    gemm_of,
    missing_kernel,
    uses_of,
)
from trtkit.build.trtllm.pytorch.classes import FUSED_QK_NORM_HEAD_SIZES, UNREAD, Config, TreeClass, tree_class
from trtkit.build.trtllm.settings import PYTORCH
from trtkit.build.trtllm.support import HEAD_SIZES, float32_obstacle
from trtkit.convert.module_tree.weight_infos import TreeWeightInfo
from trtkit.errors import Unsupported
from trtkit.model.formats import INT8, MXFP4, WeightFormat
from trtkit.model.parallelism import Layout
from trtkit.model.weights import WeightInfo

LONGEST_CHECKED_WINDOW = 1024  # the check at the start reads a prompt of twice a window's length
_MOST_RANKS = 128
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def text_config(config: Config) -> Config:
    return config.get("text_config") or config


def class_of(subject: BuildInput) -> TreeClass | None:
    return tree_class(subject.tree.spec.architecture) if subject.tree else None


def tree_fault(subject: BuildInput) -> Unsupported | None:
    assert subject.tree
    spec, theirs = subject.tree.spec, class_of(subject)
    text = text_config(subject.tree.config)
    elsewhere = f"use --backend {'native or ' * subject.has_family}transformers"
    if text.get("model_type") in PYTORCH:  # its class for the family would ignore the same setting
        return Unsupported(f"{PYTORCH_BACKEND} is not known to be right where {spec.no_family}", elsewhere)
    if theirs is None:
        whose = "the installed" if machine.trtllm_architectures() else f"release {machine.TRTLLM_RELEASE} of"
        return Unsupported(f"{whose} TensorRT-LLM has no {spec.architecture}", elsewhere)
    if setting := _ignored_setting(theirs, text):
        return Unsupported(f"{PYTORCH_BACKEND} would ignore or refuse this model's {setting}", elsewhere)
    if subject.dtype == "float16" and needs_bfloat16(subject):
        return Unsupported(
            f"{PYTORCH_BACKEND} runs this {spec.model_type} model only in bfloat16",
            "make a checkpoint with --dtype bfloat16",
        )
    lacking = missing_kernel(uses_of(subject.recipe, subject.weights.values()), engines=False)
    return float32_obstacle(subject) or lacking or _split_obstacle(subject, theirs, text)


def needs_bfloat16(subject: BuildInput) -> bool:
    if not subject.tree:
        return subject.family.model_type in PYTORCH and PYTORCH[subject.family.model_type].fuses_qk_norm
    theirs = class_of(subject) or UNREAD
    in_blocks = any(gemm_of(own) is FP8_BLOCK_GEMM for own in subject.recipe.formats)
    return theirs.only_bfloat16 or theirs.fuses_qk_norm(text_config(subject.tree.config)) or in_blocks


def coded_formats(subject: BuildInput) -> dict[str, WeightFormat]:
    """By name, the weights whose codes the model's class loads rightly. An export has the others in 16 bits."""
    assert subject.tree
    theirs, recipe, layout, weights = class_of(subject) or UNREAD, subject.recipe, subject.layout, subject.weights
    stacks = {name: recipe.quantized_format_of(x) for name, x in weights.items() if x.routed and len(x.shape) > 2}
    if theirs.takes_mxfp4_stacks and set(stacks.values()) == {MXFP4}:
        return dict.fromkeys(stacks, MXFP4)
    kv_heads = text_config(subject.tree.config).get("num_key_value_heads") or layout.tp
    mixes_formats = theirs.mixes_formats and not subject.tree.spec.has_experts  # a mix does not reach routed experts
    drops_int8_biases = not machine.trtllm_is_mended()

    def loads(weight: WeightInfo, own: WeightFormat) -> bool:
        role, (rows, columns) = _role(weight), weight.shape[-2:]
        parts = layout.tp // (layout.ep if weight.routed else 1)
        split, whole = (columns, rows) if weight.row_parallel else (rows, columns)
        use = Use(own, weight.routed, weight.row_parallel)
        has_bias = f"{weight.name.removesuffix('.weight')}.bias" in weights
        return (
            gemm_of(own) in theirs.loads.get(role, ())
            and (mixes_formats or own == recipe.format)
            and split % (parts * use.multiple(engines=False)) == whole % use.hidden_multiple(engines=False) == 0
            and not (own == INT8 and has_bias and drops_int8_biases)
            and not (role == "attention" and kv_heads < layout.tp)  # it would copy heads without their scales
        )

    coded = {weight: own for weight in weights.values() if (own := coded_format(weight, recipe))}
    as_floats = {weight.part_name for weight, own in coded.items() if not loads(weight, own)}
    return {weight.name: own for weight, own in coded.items() if weight.part_name not in as_floats}


def tree_uses(subject: BuildInput) -> list[Use]:
    weights, coded = subject.weights, coded_formats(subject)
    return list(dict.fromkeys(Use(own, weights[x].routed, weights[x].row_parallel) for x, own in coded.items()))


def tree_window(subject: BuildInput) -> int | None:
    assert subject.tree
    text = text_config(subject.tree.config)
    is_on = text.get("use_sliding_window", True)
    return (is_on and text.get("sliding_window")) or text.get("attention_chunk_size") or None


def unchecked_window(subject: BuildInput) -> int | None:
    """A window that nothing shows to be applied. Sequences no longer than it are right either way."""
    window = tree_window(subject)
    return window if class_of(subject) is UNREAD and window and window > LONGEST_CHECKED_WINDOW else None


def tree_config(theirs: TreeClass, config: Config, dtype: str) -> dict[str, Any]:
    """`config` as that backend needs it spelled. Both transformers 4 and 5 read the result as the same model."""
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    fields = config if theirs is UNREAD else _with_rope_of_transformers_4(config)
    text = {**text_config(fields), **theirs.demanded(text_config(fields))}
    text |= {"dtype": dtype, "torch_dtype": dtype}  # an inner config without one makes float32 modules
    return fields | {"text_config": text} if fields.get("text_config") else text


def _with_rope_of_transformers_4(config: Config) -> dict[str, Any]:
    """TensorRT-LLM 1.2 pins that release, which would ignore `rope_parameters` and take its defaults."""
    fields = {
        key: _with_rope_of_transformers_4(value) if key.endswith("_config") and isinstance(value, dict) else value
        for key, value in config.items()
    }
    if rope := dict(fields.pop("rope_parameters", None) or {}):
        fields |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        fields["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
    return fields


def _role(weight: WeightInfo) -> str:
    """Stacks that are not multiplied as one batch are stored singly, once they are quantized."""
    assert isinstance(weight, TreeWeightInfo)
    return "stack" if weight.shares_scale else weight.stored.role


def _ignored_setting(theirs: TreeClass, text: Config) -> str | None:
    allowed = {**theirs.fixed, **{key: (value, None) for key, value in theirs.derived(text).items()}}
    if key := next((key for key in allowed if key in text and text[key] not in allowed[key]), None):
        return key if isinstance(text[key], list) else f"{key} = {text[key]}"
    if theirs.scalings is None:
        return None
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if (scaling := rope.get("rope_type") or rope.get("type") or "default") not in theirs.scalings:
        return f"RoPE scaling {scaling}"
    if key := next((key for key in ("attention_factor", "mscale", "mscale_all_dim") if rope.get(key)), None):
        return f"{key} = {rope[key]}"
    size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
    sizes = FUSED_QK_NORM_HEAD_SIZES if theirs.fuses_qk_norm(text) else HEAD_SIZES
    return None if size in sizes else f"heads of size {size}"


def _split_obstacle(subject: BuildInput, theirs: TreeClass, text: Config) -> Unsupported | None:
    assert subject.tree
    layout, spec, remedy = subject.layout, subject.tree.spec, "choose another --tp, --pp or --ep"
    if layout.pp > (spec.layers if theirs.pipelines else 1):
        return Unsupported(f"{PYTORCH_BACKEND} cannot run this model in {layout.pp} pipeline stages", remedy)
    if layout.ep > 1 and not spec.has_experts:
        return Unsupported("ep splits a mixture of experts, and this model has none", "use --tp or --pp")
    if not (cause := _uneven_size(subject, layout, theirs, text)):
        return None
    splits = (replace(layout, tp=tp) for tp in range(1, _MOST_RANKS + 1))
    sizes = ", ".join(str(split.tp) for split in splits if not _uneven_size(subject, split, theirs, text))
    return Unsupported(cause, f"choose a --tp of {sizes}" if sizes else "choose another --ep")


def _uneven_size(subject: BuildInput, layout: Layout, theirs: TreeClass, text: Config) -> str | None:
    if layout.tp % layout.ep:
        return f"ep {layout.ep} does not divide tp {layout.tp}"
    # Where ranks outnumber KV heads it copies the heads, and scrambles their biases.
    kv_heads = text.get("num_key_value_heads") or layout.tp
    has_bias = text.get("attention_bias") or text.get("use_bias") or theirs is UNREAD
    copies_heads = layout.tp % kv_heads == 0 and not has_bias
    sizes = dict.fromkeys(("num_attention_heads", "mamba_num_heads", "n_groups", "linear_num_key_heads"), layout.tp)
    sizes |= dict.fromkeys(_EXPERT_COUNTS, layout.ep) | {"num_key_value_heads": 1 if copies_heads else layout.tp}
    for key, parts in sizes.items():
        if isinstance(size := text.get(key), int) and size % parts:
            return f"this model's {key} of {size} cannot be split over {parts} ranks"
    obstacle = layout.obstacle(subject.spec) if subject.has_family else None
    return obstacle and f"this model cannot be split at tp {layout.tp}: {obstacle}"
