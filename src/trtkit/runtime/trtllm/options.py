"""trtkit's settings as TensorRT-LLM's keywords. Where its defaults differ from ours, they are spelled out."""

from __future__ import annotations

import random
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from trtkit import machine
from trtkit.build.backend import Backend
from trtkit.build.backends import TRTLLM_PYTORCH, backend_of
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm import support
from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.model.limits import BLOCK_SIZE, Limits
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import Request
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.files import read_json
from trtkit.storage.source import CONFIG

MAX_TOP_K = 1024  # its kernels would silently lower a larger one
# With an end_id it would leave that token out of the reply, so end tokens go in as stop tokens instead.
_TOKENS_ONLY = {"end_id": -1, "pad_id": 0, "detokenize": False}
_ONCE_IGNORED_BY_PYTORCH = ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "seed")
# The fields of `SamplingParams` that are passed on, or that trtkit applies to the tokens itself. Others are refused.
_UNDERSTOOD = {
    *_ONCE_IGNORED_BY_PYTORCH,
    *("max_tokens", "temperature", "top_k", "top_p", "logprobs", "stop_token_ids", "ignore_eos"),
    *("stop", "n", "skip_special_tokens"),
}
_CHUNKS_MLA = (90, 100, 103, 120)  # on other GPUs it turns chunked prefill off, and only warns


@dataclass(frozen=True)
class Abilities:
    """What an engine was built to do."""

    backend: Backend
    logits: bool
    max_seq_len: int
    max_num_tokens: int | None = None  # the PyTorch backend has no build that could have fixed it
    paged_context: bool = True  # which both block reuse and chunked prefill need
    block_size: int = BLOCK_SIZE
    pads_logits: bool = False  # with zeros, which its log-probabilities would count as tokens
    samples_fully: bool = True  # with penalties, min_p and seeds

    @property
    def is_pytorch(self) -> bool:
        return self.backend is TRTLLM_PYTORCH

    @classmethod
    def of(cls, stored: EngineFolder, logits: bool) -> Abilities:
        """Refuses a folder that would give wrong results. The PyTorch backend returns `logits` if asked to here."""
        subject, backend = BuildInput.stored_in(stored.folder, stored.manifest), backend_of(stored)
        is_pytorch = backend is TRTLLM_PYTORCH
        _check_model(stored, subject, engines=not is_pytorch)
        config, spec = read_json(stored.folder / CONFIG), stored.spec
        try:
            if is_pytorch:
                lengths = [config.get("max_position_embeddings"), support.unapplied_window(spec), spec.max_positions]
                gpus = machine.driver().gpus if support.has_mla(spec) else ()
                chunks = all(gpu.sm in _CHUNKS_MLA for gpu in gpus)
                longest = min(filter(None, lengths))
                return cls(backend, logits, longest, paged_context=chunks, samples_fully=support.is_mended())
            built = config["build_config"]
            return cls(
                backend=backend,
                logits=built["gather_context_logits"],
                max_seq_len=built["max_seq_len"],
                max_num_tokens=built["max_num_tokens"],
                paged_context=built["plugin_config"]["use_paged_context_fmha"],
                block_size=built["plugin_config"]["tokens_per_block"],
                pads_logits=spec.vocab_size % subject.layout.tp != 0,
            )
        except (KeyError, TypeError) as error:
            raise TrtkitError(f"{stored.folder / CONFIG} is damaged ({error!r}). Build the engine again.") from error

    def usable(self, limits: Limits) -> Limits:
        """The limits that TensorRT-LLM is started with."""
        tokens = support.step_tokens(limits) if self.paged_context else limits.max_num_tokens
        return replace(
            limits,
            max_seq_len=min(limits.max_seq_len, self.max_seq_len),
            max_num_tokens=min(tokens, self.max_num_tokens or tokens),
        )


def _check_model(stored: EngineFolder, subject: BuildInput, *, engines: bool) -> None:
    """An older trtkit, or one beside another TensorRT-LLM, may have made the folder."""
    if obstacle := (support.engine_fault if engines else support.pytorch_fault)(subject):
        raise TrtkitError(f"Cannot run {stored.folder}: {obstacle}.")
    is_old = "revision" not in stored.manifest.details
    if is_old and support.was_miscomputed(subject, stored.limits.max_seq_len, engines=engines):
        raise TrtkitError(
            f"{stored.folder} was made by an earlier trtkit, and TensorRT-LLM would compute wrong logits from it. "
            f"{'Build' if engines else 'Export'} it again from its checkpoint."
        )


def llm_options(stored: EngineFolder, abilities: Abilities, limits: Limits) -> dict[str, Any]:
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
    subject = BuildInput.stored_in(stored.folder, stored.manifest)
    layout = subject.layout
    options |= {
        "max_seq_len": limits.max_seq_len,
        "tensor_parallel_size": layout.tp,
        "pipeline_parallel_size": layout.pp,
    }
    if support.has_experts(stored.spec):
        options |= {"moe_tensor_parallel_size": layout.tp // layout.ep, "moe_expert_parallel_size": layout.ep}
    if environment := support.pytorch_environment(subject):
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
    usable = limits.max_batch_size * -(-length // block) * block
    return {
        "max_tokens": min(usable, kv_cache_tokens or usable) + spare,
        "max_attention_window": windows,
        "enable_block_reuse": abilities.paged_context and not abilities.logits,  # a reused block gives no logits
    }


def _windows(stored: EngineFolder, abilities: Abilities, length: int) -> list[int] | None:
    """None where nothing slides: any window makes chunks larger, and keeps a running request's blocks from reuse."""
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
    if not abilities.logits and (params is None or params.logprobs is not None):
        remedy = "Open it with logits=True" if abilities.is_pytorch else "Build it again with --logits"
        raise TrtkitError(
            f"This TensorRT-LLM engine returns neither logits nor log-probabilities. {remedy}, which turns off the "
            "reuse of KV blocks, or use --backend native."
        )
    if params is None:
        return _TOKENS_ONLY | {"max_tokens": 1, "top_k": 1, "return_context_logits": True}

    _check_understood(params, abilities.backend)
    changed = {name for name in _ONCE_IGNORED_BY_PYTORCH if getattr(params, name) != getattr(SamplingParams, name)}
    if not params.temperature:
        changed -= {"min_p", "seed"}
    if changed and not abilities.samples_fully:
        raise TrtkitError(
            f"Before 1.4, TensorRT-LLM's PyTorch backend would ignore {min(changed)}. Leave it out, or use an engine."
        )
    options = _TOKENS_ONLY | {name: getattr(params, name) for name in changed} | _randomness(params, vocab_size)
    if changed & {"presence_penalty", "frequency_penalty"}:
        if "prompt_ignore_length" not in known:
            raise TrtkitError(
                "This TensorRT-LLM would count the prompt in presence_penalty and frequency_penalty. "
                "Use repetition_penalty, or --backend native."
            )
        options["prompt_ignore_length"] = request.prompt_length
    if params.logprobs is not None and abilities.pads_logits:
        options["return_generation_logits"] = True
    elif params.logprobs is not None:
        options["logprobs"] = max(params.logprobs, 1)  # some releases take 0 for none
    return options | {
        "max_tokens": request.max_length - request.prompt_length,
        "stop_token_ids": sorted(token for token in request.end_tokens if 0 <= token < vocab_size) or None,
        "include_stop_str_in_output": True,
    }


def _check_understood(params: SamplingParams, backend: Backend) -> None:
    if params.json_schema is not None and (obstacle := backend.unsupported_feature("json_schema")):
        raise obstacle.error()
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
