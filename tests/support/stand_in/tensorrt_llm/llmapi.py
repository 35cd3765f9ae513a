"""The LLM classes, with the defaults and habits of the real runtime."""

import asyncio
import inspect
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tensorrt_llm._torch.models.modeling_all import MODEL_CLASS_MAPPING
from tensorrt_llm.engine import engine_model
from tensorrt_llm.exported import exported_model
from tensorrt_llm.lora import adapter_deltas
from tensorrt_llm.strict import API, check_names, is_before_1_4

OPENED = []
_WINDOWED_CHUNK = 256


class RequestError(RuntimeError):
    """Of one request. The executor goes on."""


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str


class _Settings:
    def __init_subclass__(cls):
        keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in API.get(cls.__name__, ())]
        cls.__signature__ = inspect.Signature(keywords)

    def __init__(self, **given):
        check_names(given, self.__signature__.parameters, type(self).__name__)
        vars(self).update(API[type(self).__name__] | given)


class SamplingParams(_Settings):
    pass


class KvCacheConfig(_Settings):
    pass


class GuidedDecodingParams(_Settings):
    pass


class _Decoding(_Settings):
    def __init_subclass__(cls):
        super().__init_subclass__()
        cls.model_fields = API[cls.__name__]


class NGramDecodingConfig(_Decoding):
    pass


class DraftTargetDecodingConfig(_Decoding):
    pass


if not is_before_1_4():

    class SADecodingConfig(_Decoding):
        pass


class Result:
    def __init__(self, llm, prompt, params, streaming, cache_salt, lora_request):
        self._llm, self.prompt, self.params, self.streaming = llm, prompt, params, streaming
        self.cache_salt, self.lora_request = cache_salt, lora_request
        self._model = llm.adapted(lora_request) if lora_request else llm.model
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[], generation_logits=None, finish_reason=None)]
        self.finished, self.aborted, self.context_logits = False, False, None
        self._matcher = params.guided_decoding and llm.matcher(params.guided_decoding.grammar)
        self._loop = asyncio._get_running_loop()
        self._random = np.random.default_rng(params.seed or 0)

    def result(self):
        while not self.finished:
            self._step()
        return self

    def abort(self):
        self.aborted = True

    def __aiter__(self):
        assert self._loop, "a result that was made outside an event loop cannot be awaited"
        return self

    async def __anext__(self):
        if self.finished:
            raise StopAsyncIteration
        while not self.finished:
            await asyncio.sleep(0)
            self._step()
            if self.streaming:
                break
        return self

    def _step(self):
        params, output = self.params, self.outputs[0]
        if self._llm.failure:
            raise RuntimeError(self._llm.failure)
        if params.top_p is not None and not np.float32(params.top_p) > 0:
            raise RequestError("Assertion failed: topP.value() > 0.f")
        if len(self.prompt) >= self._llm.lowered_max_seq_len:
            raise RequestError("`default_max_tokens` must be greater than 0")
        logits = torch.tensor(self._model(self.prompt + output.token_ids))  # an engine's are padded with zeros
        if params.return_context_logits:
            self.context_logits = logits
        if params.return_generation_logits:  # a response has those of its own tokens
            earlier = [] if self.streaming or output.generation_logits is None else [output.generation_logits]
            output.generation_logits = torch.cat([*earlier, logits[-1:]])
        real = logits[-1, : self._llm.vocab_size].numpy()
        if params.embedding_bias is not None:
            real = real + np.asarray(params.embedding_bias)
        if self._matcher:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            real = np.where(np.unpackbits(bits, count=len(real), bitorder="little"), real, -np.inf)
        is_greedy = params.top_k == 1 or not (params.top_k or params.top_p)
        noise = 0 if is_greedy else self._random.gumbel(size=len(real)) * (params.temperature or 1)
        token = int((real + noise).argmax())
        if self._matcher:
            self._matcher.consume_token(token)
        stops = not params.ignore_eos and token in (params.stop_token_ids or ())
        if token != params.end_id and (params.include_stop_str_in_output or not stops):
            output.token_ids.append(token)
        if params.logprobs:
            logprobs = logits[-1].log_softmax(0)
            listed = [*logprobs.topk(params.logprobs).indices.tolist(), token]
            output.logprobs.append({other: SimpleNamespace(logprob=logprobs[other].item()) for other in listed})
        if stops or token == params.end_id:
            output.finish_reason = "stop"
        elif len(output.token_ids) == min(params.max_tokens, self._llm.lowered_max_seq_len - len(self.prompt)):
            output.finish_reason = "length"
        self.finished = output.finish_reason is not None


class _LLM:
    def __init__(self, model, known, options):
        check_names(options, known, "LLM")
        assert options["skip_tokenizer_init"] or options.get("tokenizer"), (
            "it would load the tokenizer through transformers"
        )
        os.write(1, b"[TensorRT-LLM][INFO] from native code and from workers\n")
        os.environ.update(options.get("env_overrides", {}))
        self.folder, self.options, self.kv_cache = Path(model), options, options["kv_cache_config"]
        self.saved = json.loads((self.folder / "config.json").read_text())
        self.results, self.is_shut_down, self.failure = [], False, None
        self.lowered_max_seq_len = math.inf  # what the PyTorch backend does, with a warning, when short of KV memory
        self.reports_usage = os.environ.get("TRTLLM_NO_USAGE_STATS") != "1"
        OPENED.append(self)

    def generate_async(self, inputs, sampling_params, lora_request=None, streaming=False, cache_salt=None):
        assert not self.is_shut_down and all(type(token) is int for token in inputs)
        assert sampling_params.end_id is not None, "without a tokenizer, end_id is required"
        assert 1 <= sampling_params.max_tokens <= self.max_seq_len - len(inputs)
        if len(inputs) > self.max_num_tokens:
            assert self.options["enable_chunked_prefill"]
            assert self.max_num_tokens >= self.chunk, "it would get a chunk of 0 tokens, and never be scheduled"
        assert (sampling_params.top_k or 0) <= 1024
        self._check(sampling_params)
        self.results.append(Result(self, list(inputs), sampling_params, streaming, cache_salt, lora_request))
        return self.results[-1]

    def shutdown(self):
        self.is_shut_down = True


class EngineLLM(_LLM):
    def __init__(self, model, **options):
        super().__init__(model, API["BaseLlmArgs"] + API["TrtLlmArgs"], options)
        self.built, self.vocab_size = self.saved["build_config"], self.saved["pretrained_config"]["vocab_size"]
        self.max_seq_len, plugins = self.built["max_seq_len"], self.built["plugin_config"]
        self.max_num_tokens = min(options["max_num_tokens"], self.built["max_num_tokens"])
        assert options["max_batch_size"] <= self.built["max_batch_size"]
        assert plugins["use_paged_context_fmha"] or not options["enable_chunked_prefill"]
        block, windows = plugins["tokens_per_block"], self.kv_cache.max_attention_window or [self.max_seq_len]
        self.chunk = _WINDOWED_CHUNK if self.max_seq_len - 1 > max(windows) else block
        for window in windows:
            needed = -(-min(window, self.max_seq_len) // block) + (window < self.max_seq_len)
            if needed > -(-self.kv_cache.max_tokens // block):
                raise RuntimeError("Attention window too large to fit in KV cache")
        self.model = engine_model(self.folder, windows)

    def _check(self, params):
        assert self.built["gather_context_logits"] or not params.return_context_logits
        assert self.options["gather_generation_logits"] or not (params.logprobs or params.return_generation_logits)


class TorchLLM(_LLM):
    """Its windows reach only the KV cache manager. Attention takes them from the model class, if at all."""

    def __init__(self, model, **options):
        super().__init__(
            model, {*API["BaseLlmArgs"], *API["TorchLlmArgs"]} - {"fail_fast_on_attention_window_too_large"}, options
        )
        self.max_seq_len = min(options["max_seq_len"], self.saved["max_position_embeddings"])
        self.vocab_size, self.max_num_tokens = self.saved["vocab_size"], options["max_num_tokens"]
        windows = self.kv_cache.max_attention_window  # and its own length is one more, as it runs a step ahead
        self.chunk = _WINDOWED_CHUNK if windows and self.max_seq_len + 1 > min(windows) else 32
        sizes = options["tensor_parallel_size"], options.get("moe_expert_parallel_size", 1)
        assert self.saved["architectures"][0] in MODEL_CLASS_MAPPING
        is_hybrid = self.saved["model_type"] in ("qwen3_next", "nemotron_h")
        assert not (is_hybrid and self.kv_cache.enable_block_reuse), "a Mamba cache needs block reuse to be off"
        self.model = exported_model(self.folder, *sizes)

    def adapted(self, request):
        deltas = adapter_deltas(Path(request.lora_path), self.options["lora_config"], self.saved)
        return exported_model(self.folder, deltas=deltas)

    def matcher(self, grammar):
        from llguidance import LLMatcher, LLTokenizer

        assert self.options["guided_decoding_backend"] == "llguidance" and not self.options["skip_tokenizer_init"]
        tokenizer = self.options["tokenizer"]
        vocabulary = LLTokenizer(tokenizer.backend_tokenizer.to_str(), self.vocab_size, tokenizer.eos_token_id)
        return LLMatcher(vocabulary, LLMatcher.grammar_from_lark(grammar))

    def _check(self, params):
        is_ignored = params.min_p or params.repetition_penalty or params.presence_penalty
        assert not (is_ignored and is_before_1_4()), "its sampler ignores these"
        assert not (params.return_context_logits and self.kv_cache.enable_block_reuse)
