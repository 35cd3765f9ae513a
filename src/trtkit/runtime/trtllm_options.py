"""trtkit's settings as TensorRT-LLM's keywords. Where its defaults differ from ours, they are spelled out."""

from __future__ import annotations

import random
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.model.engine import PYTORCH_BACKEND, EngineFolder
from trtkit.model.files import read_json
from trtkit.model.layout import Layout
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.model.source import CONFIG
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import Request

MAX_TOP_K = 1024  # its kernels would silently lower a larger one
# With an end_id it would leave that token out of the reply, so end tokens go in as stop tokens instead.
_TOKENS_ONLY = {"end_id": -1, "pad_id": 0, "detokenize": False}
_IGNORED_BY_PYTORCH = ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "seed")


@dataclass(frozen=True)
class Abilities:
    """What an engine was built to do."""

    is_pytorch: bool
    logits: bool
    paged_context: bool = True  # which both block reuse and chunked prefill need
    block_size: int = BLOCK_SIZE

    @classmethod
    def of(cls, stored: EngineFolder, logits: bool) -> Abilities:
        """The PyTorch backend has no build, so it returns logits if they are asked for here."""
        if stored.backend == PYTORCH_BACKEND:
            return cls(True, logits)
        try:
            built = read_json(stored.folder / CONFIG)["build_config"]
            plugins = built["plugin_config"]
            return cls(
                False, built["gather_context_logits"], plugins["use_paged_context_fmha"], plugins["tokens_per_block"]
            )
        except (KeyError, TypeError) as error:
            raise TrtkitError(f"{stored.folder / CONFIG} is damaged ({error!r}). Build the engine again.") from error


def llm_options(stored: EngineFolder, abilities: Abilities, limits: Limits, layout: Layout) -> dict[str, Any]:
    options = {
        "model": str(stored.folder),
        "skip_tokenizer_init": True,
        "max_batch_size": limits.max_batch_size,
        "max_num_tokens": max(limits.max_num_tokens, abilities.block_size),  # a chunk is at least a block
        "enable_chunked_prefill": abilities.paged_context,
    }
    if not abilities.is_pytorch:
        # Short of KV memory, it would otherwise narrow the attention window, and only warn.
        return options | {"fail_fast_on_attention_window_too_large": True, "gather_generation_logits": abilities.logits}
    options |= {
        "max_seq_len": limits.max_seq_len,
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
    }
    if stored.spec.experts:
        options |= {"moe_tensor_parallel_size": layout.tp // layout.ep, "moe_expert_parallel_size": layout.ep}
    return options


def kv_cache_options(
    stored: EngineFolder, abilities: Abilities, limits: Limits, kv_cache_tokens: int | None
) -> dict[str, Any]:
    """`limits.max_seq_len` must fit in `kv_cache_tokens`."""
    spec, length, block = stored.spec, limits.max_seq_len, abilities.block_size
    # Windows are no part of an engine. A layer that has none gets the longest request, so that the pool needs no more.
    windows = [min(spec.window(layer) or length, length) for layer in range(spec.layers)]
    # It insists on a block to slide into, wherever a window is shorter than the engine's own limit.
    spare = block if min(windows) < (length if abilities.is_pytorch else stored.limits.max_seq_len) else 0
    usable = limits.max_batch_size * -(-length // block) * block
    return {
        "max_tokens": min(usable, kv_cache_tokens or usable) + spare,
        "max_attention_window": windows if len(set(windows)) > 1 else windows[:1],
        "enable_block_reuse": abilities.paged_context and not abilities.logits,  # a reused block gives no logits
    }


def sampling_options(request: Request, abilities: Abilities, vocab_size: int, known: Collection[str]) -> dict[str, Any]:
    """`known` holds the keywords of the installed `SamplingParams`. What it would get wrong is refused."""
    params = request.draw.params if request.draw else None
    if not abilities.logits and (params is None or params.logprobs is not None):
        remedy = "Open it with logits=True" if abilities.is_pytorch else "Build it again with --logits"
        raise TrtkitError(
            f"This TensorRT-LLM engine returns neither logits nor log-probabilities. {remedy}, which turns off the "
            "reuse of KV blocks, or use --backend native."
        )
    if params is None:
        return _TOKENS_ONLY | {"max_tokens": 1, "top_k": 1, "return_context_logits": True}

    if params.json_schema is not None:
        raise TrtkitError("JSON output needs trtkit's own sampler. Use --backend native.")
    changed = {name for name in _IGNORED_BY_PYTORCH if getattr(params, name) != getattr(SamplingParams, name)}
    if not params.temperature:
        changed -= {"min_p", "seed"}
    if abilities.is_pytorch and changed:
        raise TrtkitError(
            f"TensorRT-LLM's PyTorch backend would ignore {min(changed)}. Leave it out, or use an engine."
        )
    options = _TOKENS_ONLY | {name: getattr(params, name) for name in changed} | _randomness(params, vocab_size)
    if changed & {"presence_penalty", "frequency_penalty"}:
        if "prompt_ignore_length" not in known:
            raise TrtkitError(
                "This TensorRT-LLM would count the prompt in presence_penalty and frequency_penalty. "
                "Use repetition_penalty, or --backend native."
            )
        options["prompt_ignore_length"] = request.prompt_length
    return options | {
        "max_tokens": request.max_length - request.prompt_length,
        "stop_token_ids": sorted(token for token in request.end_tokens if 0 <= token < vocab_size) or None,
        "include_stop_str_in_output": True,
        "logprobs": None if params.logprobs is None else max(params.logprobs, 1),  # some releases take 0 for none
    }


def _randomness(params: SamplingParams, vocab_size: int) -> dict[str, Any]:
    if not params.temperature:
        return {"top_k": 1}
    if MAX_TOP_K < params.top_k < vocab_size:
        raise TrtkitError(f"TensorRT-LLM takes a top_k of at most {MAX_TOP_K}, not {params.top_k}. Use 0 for all.")
    return {
        "temperature": params.temperature,
        "top_k": params.top_k if 0 < params.top_k < vocab_size else None,
        "top_p": params.top_p,  # with neither filter it would be greedy
        "seed": random.getrandbits(63) if params.seed is None else params.seed % 2**63,  # its default is a fixed one
    }
