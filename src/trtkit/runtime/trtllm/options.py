"""trtkit's settings as TensorRT-LLM's keywords. Where its defaults differ from ours, they are spelled out."""

from __future__ import annotations

import random
from collections.abc import Collection
from dataclasses import fields
from typing import Any

import numpy as np

from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm import support
from trtkit.build.trtllm.pytorch.support import pytorch_environment
from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.model.limits import Limits
from trtkit.model.tree_spec import TreeSpec
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import Request
from trtkit.runtime.trtllm.abilities import Abilities as Abilities
from trtkit.storage.engine_folder import EngineFolder

MAX_TOP_K = 1024  # its kernels would silently lower a larger one
# With an end_id it would leave that token out of the reply, so end tokens go in as stop tokens instead.
TOKENS_ONLY = {"end_id": -1, "pad_id": 0, "detokenize": False}
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_ONCE_IGNORED_BY_PYTORCH = ("min_p", *_PENALTIES, "seed")
# The fields of `SamplingParams` that are passed on, or that trtkit applies to the tokens itself. Others are refused.
_UNDERSTOOD = {
    *_ONCE_IGNORED_BY_PYTORCH,
    *("max_tokens", "temperature", "top_k", "top_p", "logprobs", "stop_token_ids", "ignore_eos"),
    *("stop", "n", "skip_special_tokens", "logit_bias", "min_tokens", "prompt_logprobs"),
    *("json_schema", "regex", "choices"),  # as the request's grammar
}


def llm_options(stored: EngineFolder, subject: BuildInput, abilities: Abilities, limits: Limits) -> dict[str, Any]:
    options = {
        "model": str(stored.folder),
        "skip_tokenizer_init": True,
        "max_batch_size": limits.max_batch_size,
        "max_num_tokens": limits.max_num_tokens,
        "enable_chunked_prefill": abilities.paged_context,
    }
    if not abilities.is_pytorch:
        # Short of KV memory, it would otherwise narrow the attention window, and only warn.
        return options | {"fail_fast_on_attention_window_too_large": True, "gather_generation_logits": abilities.logits}
    layout = subject.layout
    options |= {
        "max_seq_len": limits.max_seq_len,
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
    }
    if subject.tree.spec.has_experts if subject.tree else support.has_experts(subject.spec):
        options |= {"moe_tensor_parallel_size": layout.tp // layout.ep, "moe_expert_parallel_size": layout.ep}
    if environment := pytorch_environment(subject):
        options["env_overrides"] = environment
    return options


def kv_cache_options(
    stored: EngineFolder, abilities: Abilities, limits: Limits, kv_cache_tokens: int | None
) -> dict[str, Any]:
    """`limits.max_seq_len` must fit in `kv_cache_tokens`."""
    length, block = limits.max_seq_len, abilities.block_size
    windows = _windows(stored, abilities, length)
    # It needs a block to slide into below a window, and the PyTorch backend runs one token ahead.
    spare = block if windows or abilities.is_pytorch else 0
    ahead = 3 * abilities.draft_tokens  # it keeps room for those of two steps, and the draft model's own
    usable = limits.max_batch_size * -(-(length + ahead) // block) * block
    return {
        "max_tokens": min(usable, (kv_cache_tokens or usable) + ahead) + spare,
        "max_attention_window": windows,
        # A reused block gives no logits.
        "enable_block_reuse": abilities.paged_context and abilities.reuses_blocks and not abilities.logits,
    }


def _windows(stored: EngineFolder, abilities: Abilities, length: int) -> list[int] | None:
    """None where nothing slides: any window makes chunks larger, and keeps a running request's blocks from reuse."""
    if isinstance(stored.spec, TreeSpec):  # its class applies the windows, in a pool that keeps every token
        return None
    # A layer that has no window gets the longest request, so that an engine's pool needs no more than that.
    windows = [cache.tokens_kept(length) for cache in stored.spec.caches]
    if min(windows) >= (length if abilities.is_pytorch else abilities.max_seq_len):
        return None
    return windows if len(set(windows)) > 1 else windows[:1]


def longest_prompt(stored: EngineFolder, abilities: Abilities, limits: Limits) -> int:
    """A prompt that is longer than a step is cut into chunks, of which a step must hold one."""
    chunk = support.WINDOWED_CHUNK if _windows(stored, abilities, limits.max_seq_len) else 0
    can_chunk = abilities.paged_context and limits.max_num_tokens >= max(chunk, abilities.block_size)
    return limits.max_seq_len if can_chunk else limits.max_num_tokens


def check_prompt_length(length: int, longest: int) -> None:
    if length > longest:
        raise ContextLengthError(
            f"The prompt has {length} tokens, and this engine cannot split a prompt over steps, which take {longest}. "
            "Shorten the prompt, or build with a higher --max-num-tokens."
        )


def sampling_options(request: Request, abilities: Abilities, vocab_size: int, known: Collection[str]) -> dict[str, Any]:
    """`known` holds the keywords of the installed `SamplingParams`. What it would get wrong is refused."""
    params = request.params
    scores = {name for name in ("logprobs", "prompt_logprobs") if getattr(params, name, None) is not None}
    if not abilities.logits and (params is None or scores):
        remedy = "Open it with logits=True" if abilities.is_pytorch else "Build it again with --logits"
        raise TrtkitError(
            f"This TensorRT-LLM engine returns neither logits nor log-probabilities. {remedy}, which turns off the "
            "reuse of KV blocks, or use --backend native."
        )
    if params is None:
        return TOKENS_ONLY | {"max_tokens": 1, "top_k": 1, "return_context_logits": True}

    _check_understood(params)
    if params.min_tokens and request.end_tokens:  # without any, it has nothing to hold back
        raise TrtkitError(
            "TensorRT-LLM would not hold back the end tokens for min_tokens. Use ignore_eos, or --backend native."
        )
    changed = {name for name in _ONCE_IGNORED_BY_PYTORCH if getattr(params, name) != getattr(SamplingParams, name)}
    if not params.temperature:
        changed -= {"min_p", "seed"}
    if changed and not abilities.samples_fully:
        raise TrtkitError(
            f"Before 1.4, TensorRT-LLM's PyTorch backend would ignore {min(changed)}. Leave it out, or use an engine."
        )
    if abilities.draft_tokens:
        _check_with_drafts(changed | scores | ({"logit_bias"} if params.logit_bias else set()), abilities)
    options = TOKENS_ONLY | {name: getattr(params, name) for name in changed} | _randomness(params, vocab_size)
    if changed & {"presence_penalty", "frequency_penalty"}:
        if "prompt_ignore_length" not in known:
            raise TrtkitError(
                "This TensorRT-LLM would count the prompt in presence_penalty and frequency_penalty. "
                "Use repetition_penalty, or --backend native."
            )
        options["prompt_ignore_length"] = request.prompt_length
    if params.logit_bias:
        options["embedding_bias"] = _dense_bias(params, abilities, vocab_size)
    if params.prompt_logprobs is not None:  # its own prompt_logprobs can leave out the prompt's token
        options["return_context_logits"] = True
    if params.logprobs is not None and abilities.pads_logits:
        options["return_generation_logits"] = True
    elif params.logprobs is not None:
        options["logprobs"] = max(params.logprobs, 1)  # some releases take 0 for none
    return options | {
        "max_tokens": max(1, request.max_length - request.prompt_length),
        "stop_token_ids": sorted(token for token in request.end_tokens if 0 <= token < vocab_size) or None,
        "include_stop_str_in_output": True,
    }


def _dense_bias(params: SamplingParams, abilities: Abilities, vocab_size: int) -> np.typing.NDArray[np.float32]:
    if params.logprobs is not None:
        raise TrtkitError("TensorRT-LLM would count logit_bias in the log-probabilities. Ask for only one of them.")
    if abilities.pads_logits:
        raise TrtkitError("TensorRT-LLM takes no logit_bias where --tp does not divide the vocabulary. Leave it out.")
    bias, (tokens, values) = np.zeros(vocab_size, np.float32), params.bias_arrays
    bias[tokens] = values
    return bias


def _check_with_drafts(asked: set[str], abilities: Abilities) -> None:
    """Draft tokens go through a sampler of their own, which has only temperature, top-k and top-p for certain."""
    if lacking := asked - set(_PENALTIES if abilities.penalizes_drafts else ()):
        raise TrtkitError(
            f"TensorRT-LLM may ignore {min(lacking)} while it decodes speculatively. Leave out either that, or --draft "
            "and --prompt-lookup."
        )


def _check_understood(params: SamplingParams) -> None:
    for field in fields(params):
        if field.name not in _UNDERSTOOD and getattr(params, field.name) != field.default:
            raise TrtkitError(f"TensorRT-LLM would ignore {field.name}. Leave it out, or use --backend native.")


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
