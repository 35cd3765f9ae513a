"""Which fusions a TensorRT-LLM engine has, and why it lacks the others."""

from __future__ import annotations

from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from typing import Any

from trtkit.build.build_input import BuildInput
from trtkit.build.job import Fusions
from trtkit.build.trtllm.command import reduce_fusion_obstacle, switches
from trtkit.build.trtllm.formats import FP8_GEMM, gemm_of
from trtkit.build.trtllm.support import family_uses, has_experts
from trtkit.convert.trtllm_config import trtllm_config

PAGED_CONTEXT = "paged context attention"


def built_fusions(subject: BuildInput, plugins: Mapping[str, Any]) -> Fusions:
    """`plugins` is the `plugin_config` that the engine was saved with, after the builder's own overrides."""

    def needs(*names: str) -> str | None:
        return next((f"--{name} is off" for name in names if not plugins.get(name)), None)

    paged_context = needs("context_fmha", "use_paged_context_fmha")
    if paged_context and subject.recipe.kv_cache.quantized:
        paged_context = "it cannot read an 8-bit KV cache, so no blocks are reused and a prompt must fit one step"
    fusions: dict[str, str | None] = {"QKV as one GEMM": None}
    if any(use.format.is_integer for use in family_uses(subject, engines=True)):  # no flag turns those plugins off
        fusions["dequantize + GEMM"] = None
    fusions |= {
        "attention in one kernel, over a paged KV cache": needs("gpt_attention_plugin"),
        PAGED_CONTEXT: paged_context,
        "packed input": needs("remove_input_padding"),
        "all-reduce + bias + residual + RMSNorm": reduce_fusion_obstacle(subject) or needs("reduce_fusion"),
    }
    if any(ffn.gated for ffn in subject.spec.ffns.values()):
        is_stored_fused = subject.layout.fused_gate_up or has_experts(subject.spec)
        fusions["gate + up"] = None if is_stored_fused else _gate_up_obstacle(subject) or needs("use_fused_mlp")
    if has_experts(subject.spec):
        fusions["experts as one grouped GEMM"] = needs("moe_plugin")
    return fusions


def planned_fusions(subject: BuildInput, flags: Sequence[str]) -> Fusions:
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    for name, value in (switches(subject) | {"moe_plugin": "auto"}).items():
        parser.add_argument(f"--{name}", nargs="?", default=value)
    plugins = {name: value != "disable" for name, value in vars(parser.parse_known_args(flags)[0]).items()}
    return built_fusions(subject, plugins)


def _gate_up_obstacle(subject: BuildInput) -> str | None:
    """The saved config says that this fusion is on even where the builder skipped it."""
    uses = family_uses(subject, engines=True, where=lambda weight: weight.kind == "ffn.up")
    if skipped := next((use.format for use in uses if gemm_of(use.format) is not FP8_GEMM), None):
        return f"TensorRT-LLM skips it for {skipped.weight_only.name.upper()} weights"
    activation = trtllm_config(subject.description, subject.dtype, subject.layout, subject.recipe)["hidden_act"]
    return None if activation in ("silu", "gelu") else f"TensorRT-LLM skips it for the activation {activation}"
