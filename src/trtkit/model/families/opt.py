"""OPT: GPT-2's arithmetic under other names. The 350m model norms after each sum, and has a narrower embedding."""

from __future__ import annotations

from trtkit.model.families.config import Config
from trtkit.model.families.family import Family, Trtllm
from trtkit.model.families.llama import TENSORS
from trtkit.model.families.tensors import Span
from trtkit.model.spec import ModelSpec

_POSITION_OFFSET = 2  # the table's first rows were fairseq's padding


def _opt(config: Config) -> ModelSpec:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size, embedding_size = config.even_head_size(hidden, heads), config.count("word_embed_proj_dim", hidden)
    bias, norms_first = config.flag("enable_bias", True), config.flag("do_layer_norm_before", True)
    return ModelSpec(
        family="opt",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        layers=config.layers(),
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        ffn_width=config.count("ffn_dim"),
        max_positions=config.count("max_position_embeddings", 2048),
        attention_scale=head_size**-0.5,
        block="sequential" if norms_first else "post_ln",
        norm="layer",
        activation=config.activation("activation_function", "relu"),
        gated=False,
        qkv_bias=bias,
        out_bias=bias,
        ffn_bias=bias,
        tied_head=config.flag("tie_word_embeddings", True),
        positions="learned",
        final_norm=not config.flag("_remove_final_layer_norm") and norms_first,
        embedding_size=0 if embedding_size == hidden else embedding_size,
    )


def _positions(spec: ModelSpec, shape: tuple[int, ...], matrix: int) -> list[Span]:
    height = _POSITION_OFFSET + shape[0]
    return [Span("decoder.embed_positions", (height, shape[1]), range(_POSITION_OFFSET, height))]


OPT = Family(
    "opt",
    "OPT",
    _opt,
    {
        "embedding": "decoder.embed_tokens",
        "project_in": "decoder.project_in",
        "positions": _positions,
        "attention_norm": "self_attn_layer_norm",
        "qkv": TENSORS["qkv"],
        "out": "self_attn.out_proj",
        "ffn_norm": "final_layer_norm",
        "ffn.up": "fc1",
        "ffn.down": "fc2",
        "final_norm": "decoder.final_layer_norm",
        "project_out": "decoder.project_out",
        "head": "lm_head",
    },
    Trtllm(
        "OPTForCausalLM",
        lambda spec, config: {"do_layer_norm_before": spec.block != "post_ln"},
        pipelines=False,
        gaps={
            "a final norm after post-LN blocks, or none after others": lambda spec: (
                spec.final_norm == (spec.block == "post_ln")
            )
        },
    ),
    layer_prefix="decoder.layers",
    requires={"layer_norm_elementwise_affine": True},
    inert=frozenset({"dropout", "activation_dropout", "layerdrop", "init_std"}),
    ignored=lambda spec, config: ["decoder.version"],  # fairseq's
)
