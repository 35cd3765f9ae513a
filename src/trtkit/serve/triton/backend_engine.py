"""An engine whose work is done by the repository's other model, on NVIDIA's `tensorrtllm` backend."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from trtkit.errors import TrtkitError
from trtkit.runtime.device import limits_for
from trtkit.runtime.request import Request
from trtkit.runtime.text.tokenizer import Tokenizer, end_tokens
from trtkit.runtime.trtllm.options import Abilities, longest_prompt, sampling_options
from trtkit.runtime.trtllm.remote import RemoteEngine, RemoteResponse
from trtkit.serve.triton.contract import BACKEND_INPUTS, BACKEND_MODEL, BACKEND_OUTPUTS
from trtkit.storage.engine_folder import EngineFolder

# The backend's tensor for each keyword of TensorRT-LLM's own SamplingParams.
_TENSORS = {"max_tokens": "request_output_len", "top_k": "runtime_top_k", "top_p": "runtime_top_p"}
_HANDLED_HERE = {"detokenize", "stop_token_ids", "include_stop_str_in_output"}
_NUMPY_TYPES = {"BOOL": np.bool_, "FP32": np.float32, "INT32": np.int32, "UINT64": np.uint64}


class BackendEngine(RemoteEngine):
    """A call to another model blocks, so each request has a thread that follows it."""

    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        stored, self.tokenizer = EngineFolder(folder), Tokenizer(folder)
        limits = limits_for(stored, {name: options[name] for name in asdict(stored.limits).keys() & options.keys()})
        max_length = min(limits.max_seq_len, options.get("kv_cache_tokens", limits.max_seq_len))
        self._abilities = abilities = Abilities.of(stored, logits=False)
        # The backend runs with the engine's own limits, whatever lower ones this model was given.
        built = abilities.usable(stored.limits)
        held = replace(built, max_seq_len=min(built.max_seq_len, options.get("kv_cache_tokens", built.max_seq_len)))
        ends = end_tokens(folder, self.tokenizer)
        super().__init__(limits, max_length, stored.spec.vocab_size, ends, longest_prompt(stored, abilities, held))
        # Requests beyond a full batch wait here, where cancelling them costs nothing.
        self._followers = ThreadPoolExecutor(limits.max_batch_size, "trtkit-backend")

    def release(self) -> None:
        self._followers.shutdown(cancel_futures=True)

    def _remove(self, request: Request) -> None:
        """Its follower sees that it has finished."""

    def _check_supported(self, request: Request) -> None:
        super()._check_supported(request)
        self._inputs(request)

    def _send(self, request: Request) -> None:
        self._followers.submit(self._follow, request, self._inputs(request))

    def _inputs(self, request: Request) -> dict[str, Any]:
        options = sampling_options(request, self._abilities, self._vocab_size, known=())
        inputs = {_TENSORS.get(name, name): value for name, value in options.items() if value is not None}
        inputs |= {"input_ids": request.tokens.copy(), "input_lengths": request.prompt_length, "streaming": True}
        if ends := options["stop_token_ids"]:
            # `end_id` holds only one. A word list is the tokens of all words, above the place where each word ends.
            inputs["stop_words_list"] = [ends, range(1, len(ends) + 1)]
        if ignored := inputs.keys() - BACKEND_INPUTS.keys() - _HANDLED_HERE:
            raise TrtkitError(f"The server's TensorRT-LLM backend would ignore {min(ignored)}. Leave it out.")
        return {name: value for name, value in inputs.items() if name in BACKEND_INPUTS}

    def _follow(self, request: Request, inputs: dict[str, Any]) -> None:
        if request.finish_reason:
            return
        name, was_stopped = secrets.token_hex(12), False
        try:
            for tokens in _call(name, inputs):
                self._responses.put(RemoteResponse(request, tokens))
                # Only after a response, so that it cannot overtake the request. The server's own cancellation does
                # not reach from one model to another in every release.
                if request.finish_reason and not was_stopped:
                    was_stopped = True
                    list(_call(name, {"input_ids": [0], "input_lengths": 1, "request_output_len": 1, "stop": True}))
            # Of no effect on a request that its tokens have finished.
            raise TrtkitError("it ended the reply early, as it does when its KV cache cannot hold the engine's length")
        except Exception as error:  # whatever it was, the request must hear of it
            self._responses.put(RemoteResponse(request, error=error.with_traceback(None)))


def _call(name: str, inputs: Mapping[str, Any]) -> Iterator[list[int]]:
    """The new tokens of each response."""
    tensors = []
    for key, value in inputs.items():
        kind = BACKEND_INPUTS[key]
        tensors.append(triton.Tensor(key, np.array(value, _NUMPY_TYPES[kind.type]).reshape(1, *kind.dims)))
    request = triton.InferenceRequest(
        model_name=BACKEND_MODEL,
        request_id=name,
        inputs=tensors,
        requested_output_names=list(BACKEND_OUTPUTS),
        preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU),
    )
    for response in request.exec(decoupled=True):
        if response.has_error():
            raise triton.TritonModelException(response.error().message())
        if outputs := {tensor.name(): tensor.as_numpy() for tensor in response.output_tensors()}:
            yield outputs["output_ids"].ravel()[: outputs["sequence_length"].item()].tolist()
