"""The PyTorch backend's model classes for architectures without a family, as 1.3.0rc3's source has them.

Any other class that a release registers counts as `UNREAD`. Whichever it is, the first start of an export compares its
logits with transformers', so these rules are there to refuse early, and for what a short prompt would not show.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trtkit import machine
from trtkit.build.trtllm.formats import FP8_BLOCK_GEMM, FP8_CHANNEL_GEMM, FP8_GEMM, INT4_GEMM, INT8_GEMM, NVFP4_GEMM
from trtkit.build.trtllm.formats import TrtllmGemm as Gemm

FUSED_QK_NORM_HEAD_SIZES = (64, 128, 256)  # of the kernel that fuses the q/k norms with RoPE
Config = Mapping[str, Any]

_EVERY_GEMM = (INT8_GEMM, FP8_GEMM, INT4_GEMM, NVFP4_GEMM, FP8_CHANNEL_GEMM, FP8_BLOCK_GEMM)
# Roles are the module tree's, and "stack" is routed experts that the files hold as one tensor.
_USUAL = dict.fromkeys(("ffn", "shared_expert", "expert", "attention"), _EVERY_GEMM)
# An INT4 layer that is fused with no other wants factors for its input, and only a down or output projection has them.
_UNGATED = _USUAL | dict.fromkeys(("ffn", "shared_expert"), tuple(x for x in _EVERY_GEMM if x is not INT4_GEMM))
_TABLES = ("default", "linear", "llama3")  # YaRN's table is laid out for MLA, and the ordinary kernel misreads it
_SILU = {"hidden_act": ("silu",)}
_NEMOTRON_H_LETTERS = {
    "linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E",
}  # fmt: skip


@dataclass(frozen=True)
class TreeClass:
    fixed: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # config keys whose values it hard-codes
    # Keys that it works out by itself. Given the config, what it takes them for.
    derived: Callable[[Config], Config] = lambda config: {}
    # Keys that it demands, and that transformers does not write.
    demanded: Callable[[Config], Config] = lambda config: {}
    scalings: tuple[str, ...] | None = ("default",)  # of RoPE; None leaves them to the check at the start
    loads: Mapping[str, tuple[Gemm, ...]] = field(default_factory=lambda: _USUAL)  # other matrices go in 16 bits
    takes_mxfp4_stacks: bool = False
    renames: Mapping[str, str] = field(default_factory=dict)  # from parts of the files' names to its modules'
    mixes_formats: bool = True
    only_bfloat16: bool = False
    fuses_qk_norm: Callable[[Config], bool] = lambda config: False
    pipelines: bool = True
    reuses_blocks: bool = True
    speculates: bool = True
    follows_schemas: bool = True


def _layer_types(config: Config, usual: str, is_full: Callable[[int], bool]) -> Config:
    layers = range(config["num_hidden_layers"])
    return {"layer_types": ["full_attention" if is_full(layer) else usual for layer in layers]}


def _exaone4_layers(config: Config) -> Config:
    pattern, last = config.get("sliding_window_pattern", 4), config["num_hidden_layers"] - 1

    def is_full(layer: int) -> bool:
        if config.get("sliding_window", True) is None or not pattern:
            return True
        if isinstance(pattern, str):
            return layer == last or pattern[layer % len(pattern)] != "L"
        return bool((layer + 1) % pattern == 0)

    return _layer_types(config, "sliding_attention", is_full)


def _llama4_layers(config: Config) -> Config:
    step, has_rope = config.get("interleave_moe_layer_step", 1), config.get("no_rope_layers")
    derived = {"moe_layers": list(range(step - 1, config["num_hidden_layers"], step))}
    return {**derived, **_layer_types(config, "chunked_attention", lambda x: not has_rope[x])} if has_rope else derived


def _qwen3_next_interval(config: Config) -> int:
    """Its cache manager goes by this key, and its model by `layer_types`."""
    types = config.get("layer_types") or ()
    return types.index("full_attention") + 1 if "full_attention" in types else config.get("full_attention_interval", 4)


def _nemotron_h_keys(config: Config) -> Config:
    blocks = config.get("layers_block_type")
    pattern = "".join(_NEMOTRON_H_LETTERS[x] for x in blocks) if blocks else config["hybrid_override_pattern"]
    return {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


TREE_CLASSES = {
    "Exaone4ForCausalLM": TreeClass(_SILU, _exaone4_layers, scalings=_TABLES, only_bfloat16=True),
    "Glm4MoeForCausalLM": TreeClass(
        _SILU | {"norm_topk_prob": (True,)},
        mixes_formats=False,
        fuses_qk_norm=lambda config: bool(config.get("use_qk_norm")),
        follows_schemas=False,  # with llguidance, by its own notes
    ),
    # Its modules have names of their own, so only those exclusions hold that it makes by itself.
    "GptOssForCausalLM": TreeClass(
        {"swiglu_limit": (7.0,), "swiglu_alpha": (1.702,), "attention_bias": (True,)},
        lambda config: _layer_types(config, "sliding_attention", lambda layer: layer % 2 == 1),
        scalings=("yarn",),
        loads={},
        takes_mxfp4_stacks=True,
        pipelines=False,
    ),
    "Llama4ForConditionalGeneration": TreeClass(
        _SILU | {"num_experts_per_tok": (1,)},
        _llama4_layers,
        scalings=_TABLES,
        loads=_USUAL | {"stack": (FP8_GEMM, NVFP4_GEMM)},
        renames={"language_model.": ""},
        mixes_formats=False,
        speculates=False,  # before Blackwell, it then drops the chunks from attention
    ),
    "MiniMaxM2ForCausalLM": TreeClass(_SILU, only_bfloat16=True),
    "NemotronForCausalLM": TreeClass({"hidden_act": ("relu2",)}, scalings=_TABLES, loads=_UNGATED),
    # It reorders the rows of a Mamba layer's in_proj for each rank, but not their scales. Its experts have no gate.
    "NemotronHForCausalLM": TreeClass(
        {"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu",), "norm_topk_prob": (True,)}
        | {"mlp_bias": (False,), "use_bias": (False,), "use_conv_bias": (True,), "sliding_window": (None,)},
        demanded=_nemotron_h_keys,
        loads=_UNGATED | {"expert": (FP8_GEMM, NVFP4_GEMM), "recurrent": (FP8_GEMM,)},
        mixes_formats=False,
        reuses_blocks=False,
        speculates=False,
    ),
    "Qwen3NextForCausalLM": TreeClass(
        _SILU | {"norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([], None)},
        lambda config: _layer_types(config, "linear_attention", lambda x: (x + 1) % _qwen3_next_interval(config) == 0),
        lambda config: {"full_attention_interval": _qwen3_next_interval(config)},
        reuses_blocks=False,
        speculates=False,
    ),
    "SeedOssForCausalLM": TreeClass(_SILU, scalings=_TABLES),
    # It computes GELU exactly, which is within 0.0005 of the tanh form that the released models name.
    "Starcoder2ForCausalLM": TreeClass(
        {"hidden_act": ("gelu", "gelu_pytorch_tanh")},
        demanded=lambda config: {"mlp_type": "default"},
        scalings=_TABLES,
        loads=_UNGATED,
        renames={"c_fc": "up_proj", "c_proj": "down_proj"},
        mixes_formats=False,
    ),
}
UNREAD = TreeClass(scalings=None, mixes_formats=False, reuses_blocks=False, speculates=False)


def tree_class(architecture: str) -> TreeClass | None:
    """None where TensorRT-LLM has none. Without an installation to ask, it has those that were read."""
    if machine.trtllm_lacks(architecture):
        return None
    return TREE_CLASSES.get(architecture, UNREAD if machine.trtllm_architectures() else None)
