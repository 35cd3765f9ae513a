"""The arguments of `trtllm-build`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.formats import FP8_GEMM, NVFP4_GEMM, gemms_in
from trtkit.build.trtllm.settings import ENGINES
from trtkit.build.trtllm.support import family_uses, takes_long_factors
from trtkit.errors import TrtkitError
from trtkit.model.limits import BLOCK_SIZE, Limits

TIMING_CACHE = "timing.cache"

_SET_BY_TRTKIT = "trtkit sets it itself"
_RESERVED = {
    "--checkpoint_dir": "give the checkpoint as MODEL",
    "--model_config": "give the checkpoint as MODEL",
    "--output_dir": "use --output",
    "--max_batch_size": "use --max-batch-size",
    "--max_seq_len": "use --max-seq-len",
    "--max_decoder_seq_len": "use --max-seq-len",
    "--max_num_tokens": "use --max-num-tokens",
    "--dry_run": "use --dry-run",
    "--build_config": "it would replace the limits, and lose its own plugin settings; give each setting as a flag",
    "--model_cls_file": _SET_BY_TRTKIT,
    "--model_cls_name": _SET_BY_TRTKIT,
    "--kv_cache_type": "the runtime needs a paged KV cache",
    "--paged_kv_cache": "the runtime needs a paged KV cache",
}


def switches(subject: BuildInput) -> dict[str, str]:
    """The plugins and fusions that trtkit asks for."""
    gemms = gemms_in(family_uses(subject, engines=True))
    return {
        "tokens_per_block": str(BLOCK_SIZE),
        "gpt_attention_plugin": "auto",
        "context_fmha": "enable",
        # Over an 8-bit cache, it exists only with attention computed in FP8, for which no scales were calibrated.
        "use_paged_context_fmha": "disable" if subject.recipe.kv_cache.quantized else "enable",
        "use_fp8_context_fmha": "disable",
        "remove_input_padding": "enable",
        "use_fused_mlp": "enable",
        "reduce_fusion": "disable" if reduce_fusion_obstacle(subject) else "enable",
        # TensorRT fuses FP8 by itself.
        "gemm_plugin": "nvfp4" if NVFP4_GEMM in gemms else "disable" if FP8_GEMM in gemms else "auto",
    }


def reduce_fusion_obstacle(subject: BuildInput) -> str | None:
    fuses = ENGINES[subject.family.model_type].fuses_all_reduce
    if subject.layout.tp == 1:
        return "one rank has no all-reduce, and residual and norm are left for TensorRT to fuse"
    if fuses == "never":
        return "TensorRT-LLM has it only for Llama and Gemma 2"
    if fuses == "without a bias" and any(x.out_bias for x in subject.spec.attentions.values()):
        return f"TensorRT-LLM has it for {subject.family.title} only without a bias"
    return None


def arguments(
    subject: BuildInput, checkpoint: Path, output: Path, limits: Limits, logits: bool, flags: Sequence[str]
) -> list[str]:
    """The user's `flags` come last, where they overrule ours."""
    is_long = takes_long_factors(subject.spec, limits.max_seq_len)
    settings = {
        "checkpoint_dir": checkpoint,
        "output_dir": output,
        "model_cls_file": Path(__file__).with_name("model_class.py"),
        "model_cls_name": "LongRopeModel" if is_long else "StagedModel",
        "output_timing_cache": output / TIMING_CACHE,  # by default it lands in the current folder
        **asdict(limits),
        "max_input_len": min(limits.max_seq_len, limits.max_num_tokens),  # read only where fused attention is off
        "kv_cache_type": "paged",
        **switches(subject),
    }
    # It takes a checkpoint_dir that ends in ".json" for a config file, and then builds random weights.
    if checkpoint.suffix.lower() == ".json":
        settings["checkpoint_dir"] = f"{checkpoint}/"
    words = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
    return [*words, *(["--gather_context_logits"] if logits else []), *flags]


def check_flags(flags: Sequence[str]) -> None:
    if flags and not flags[0].startswith("--"):
        raise TrtkitError(
            f"{flags[0]!r} is not a flag of trtllm-build. Its flags go after --, and each starts with --."
        )
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        # trtllm-build also takes the first letters of a flag.
        if reserved := next((name for name in _RESERVED if name.startswith(flag)), None):
            raise TrtkitError(f"{flag} cannot be passed on to trtllm-build: {_RESERVED[reserved]}.")
