"""The LLM classes, with the defaults and habits of the real runtime."""

import asyncio
import inspect
import json
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from tensorrt_llm.strict import API, check_names
from tensorrt_llm.weights import engine_model, exported_model

OPENED = []


class _Settings:
    def __init_subclass__(cls):
        keywords = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in API[cls.__name__]]
        cls.__signature__ = inspect.Signature(keywords)

    def __init__(self, **given):
        check_names(given, self.__signature__.parameters, type(self).__name__)
        vars(self).update(API[type(self).__name__] | given)


class SamplingParams(_Settings):
    pass


class KvCacheConfig(_Settings):
    pass


class Result:
    def __init__(self, llm, prompt, params, streaming):
        self._llm, self.prompt, self.params, self.streaming = llm, prompt, params, streaming
        self.outputs = [SimpleNamespace(token_ids=[], logprobs=[])]
        self.finished, self.aborted, self.context_logits = False, False, None
        self._random = np.random.default_rng(params.seed or 0)

    def abort(self):
        self.aborted = True

    def __aiter__(self):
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
        logits = self._llm.model(self.prompt + output.token_ids)
        if params.return_context_logits:
            self.context_logits = torch.nn.functional.pad(torch.tensor(logits), (0, -logits.shape[1] % self._llm.tp))
        is_greedy = params.top_k == 1 or not (params.top_k or params.top_p)
        noise = 0 if is_greedy else self._random.gumbel(size=logits.shape[1]) * (params.temperature or 1)
        token = int((logits[-1] + noise).argmax())
        stops = not params.ignore_eos and token in (params.stop_token_ids or ())
        if token != params.end_id and (params.include_stop_str_in_output or not stops):
            output.token_ids.append(token)
        if params.logprobs:
            logprobs = torch.tensor(logits[-1]).log_softmax(0)
            listed = [*logprobs.topk(params.logprobs).indices.tolist(), token]
            output.logprobs.append({other: SimpleNamespace(logprob=logprobs[other].item()) for other in listed})
        self.finished = stops or token == params.end_id or len(output.token_ids) == params.max_tokens


class _LLM:
    def __init__(self, model, known, options):
        check_names(options, known, "LLM")
        assert options["skip_tokenizer_init"], "it would load the tokenizer through transformers"
        os.write(1, b"[TensorRT-LLM][INFO] from native code and from workers\n")
        self.folder, self.options, self.kv_cache = Path(model), options, options["kv_cache_config"]
        self.results, self.is_shut_down, self.failure = [], False, None
        OPENED.append(self)

    def generate_async(self, inputs, sampling_params, streaming=False):
        asyncio.get_running_loop()  # without one, the result could not be awaited
        assert not self.is_shut_down and all(type(token) is int for token in inputs)
        assert sampling_params.end_id is not None, "without a tokenizer, end_id is required"
        assert 1 <= sampling_params.max_tokens <= self.max_seq_len - len(inputs)
        assert self.options["enable_chunked_prefill"] or len(inputs) <= self.options["max_num_tokens"]
        assert (sampling_params.top_k or 0) <= 1024
        self._check(sampling_params)
        self.results.append(Result(self, list(inputs), sampling_params, streaming))
        return self.results[-1]

    def shutdown(self):
        self.is_shut_down = True


class EngineLLM(_LLM):
    def __init__(self, model, **options):
        super().__init__(model, API["BaseLlmArgs"] + API["TrtLlmArgs"], options)
        saved = json.loads((self.folder / "config.json").read_text())
        self.built, self.tp = saved["build_config"], saved["pretrained_config"]["mapping"]["tp_size"]
        self.max_seq_len, plugins = self.built["max_seq_len"], self.built["plugin_config"]
        assert options["max_batch_size"] <= self.built["max_batch_size"]
        assert plugins["use_paged_context_fmha"] or not options["enable_chunked_prefill"]
        block = plugins["tokens_per_block"]
        for window in self.kv_cache.max_attention_window or [self.max_seq_len]:
            if -(-min(window, self.max_seq_len) // block) + (window < self.max_seq_len) > -(
                -self.kv_cache.max_tokens // block
            ):
                raise RuntimeError("Attention window too large to fit in KV cache")
        self.model = engine_model(self.folder, self.kv_cache.max_attention_window)

    def _check(self, params):
        assert self.built["gather_context_logits"] or not params.return_context_logits
        assert self.options["gather_generation_logits"] or params.logprobs is None


class TorchLLM(_LLM):
    def __init__(self, model, **options):
        super().__init__(model, set(API["BaseLlmArgs"]) - {"fail_fast_on_attention_window_too_large"}, options)
        self.max_seq_len, self.tp = options["max_seq_len"], options["tensor_parallel_size"]
        self.model = exported_model(self.folder)

    def _check(self, params):
        assert not (params.min_p or params.repetition_penalty or params.presence_penalty), "its sampler ignores these"
        assert not (params.return_context_logits and self.kv_cache.enable_block_reuse)
