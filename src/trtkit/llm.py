"""The front door: any model in, replies out."""

from __future__ import annotations

import inspect
import logging
import sys
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, overload

import numpy as np
from numpy.typing import NDArray

from trtkit.build.backends import NATIVE, TRANSFORMERS, TRTLLM, backend_of
from trtkit.cache import cached_engine, engine_for
from trtkit.errors import TrtkitError
from trtkit.progress import counted
from trtkit.runtime.config import EngineConfig
from trtkit.runtime.device import choose_device
from trtkit.runtime.loading import load_engine
from trtkit.runtime.outputs import CompletionOutput, RequestOutput
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import Request
from trtkit.runtime.shared import SharedEngine
from trtkit.runtime.step import Logprobs
from trtkit.runtime.text.prompts import CHAT_OPTIONS, Prompt, token_ids
from trtkit.runtime.text.reply import OnPiece, Preparer, Reply, cache_salt_of
from trtkit.runtime.text.tokenizer import Message, Tokenizer
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.placement import stored_layout
from trtkit.storage.source import Source, locate

if TYPE_CHECKING:
    from trtkit.runtime.speculative.draft_model import DraftModel

Prompts = Prompt | Iterable[Prompt]
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
Params = SamplingParams | Sequence[SamplingParams] | None
Loras = str | Sequence[str | None] | None  # an adapter's name, or one for each prompt; None is the base model
Results = Generator[RequestOutput, None, None]
_Options = ParamSpec("_Options")


@dataclass
class _Job:
    """One prompt of a call, with a reply for each of its `n`, or the reason that it has none."""

    index: int
    prompt_token_ids: list[int] = field(default_factory=list)
    replies: list[Reply] = field(default_factory=list)
    error: str | None = None
    has_streamed: bool = False  # a piece of its first reply

    def refusal(self) -> RequestOutput:
        return RequestOutput(self.index, [], [CompletionOutput(0, "", [], "error")], error=self.error)


def _with_options_of(
    make_config: Callable[_Options, EngineConfig],
) -> Callable[[Callable[[LLM, EngineConfig], None]], Callable[Concatenate[LLM, _Options], None]]:
    """Gives a constructor the parameters of `EngineConfig`, in a way that editors and `help` both see."""

    def decorate(initialize: Callable[[LLM, EngineConfig], None]) -> Callable[Concatenate[LLM, _Options], None]:
        def __init__(self: LLM, /, *args: _Options.args, **kwargs: _Options.kwargs) -> None:
            initialize(self, make_config(*args, **kwargs))

        __init__.__signature__ = inspect.signature(EngineConfig.__init__)  # type: ignore[attr-defined]
        return __init__

    return decorate


class LLM:
    """Opens a hub id, a Hugging Face folder, a checkpoint or an engine. Missing stages are made once and cached.

    A Hugging Face model defaults to `quant="int8", layers="ffn"`; a checkpoint or engine keeps its own format.
    On TensorRT-LLM, logits and log-probabilities need `logits=True`, which turns off the reuse of KV blocks.
    `prompt_lookup`, which is on by default on a CPU, and a smaller `draft` model decode speculatively.
    `tp`, `pp` and `ep` split a model over GPUs, on TensorRT-LLM's PyTorch backend.
    `loras` maps names to PEFT LoRA adapters, of which each request can choose one with `lora=name`.
    Several threads may call at once, and their requests share steps.
    """

    @_with_options_of(EngineConfig)
    def __init__(self, config: EngineConfig) -> None:
        if config.device == "cuda":
            choose_device(config.device)  # refuses a machine without a usable GPU before any long work
        draft = None if config.draft is None else locate(config.draft)
        self.folder = cached_engine(config)
        stored = EngineFolder(self.folder)
        if draft and backend_of(stored).runs_on_trtllm:
            config, draft = replace(config, draft=_exported_draft(draft, stored, config)), None
        loaded = load_engine(stored, config, partial(_open_draft, draft, config.threads) if draft else None)
        self.spec, self.recipe, self.backend = stored.spec, stored.manifest.recipe, stored.backend
        self.engine, self.tokenizer, self.device = loaded.engine, loaded.tokenizer, loaded.device
        self.shared = SharedEngine(self.engine)
        self._finalizer = weakref.finalize(self, self.shared.close)

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, stream: Literal[False] = False, lora: Loras = None
    ) -> list[RequestOutput]: ...
    @overload
    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, stream: Literal[True], lora: Loras = None
    ) -> Results: ...
    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, stream: bool = False, lora: Loras = None
    ) -> list[RequestOutput] | Results:
        """Continues raw text or token ids: a result for each prompt, or with `stream` a piece for each token.

        A bad prompt raises if it is the only one. Among others it gets a result with `error`, and they go on.
        A prompt given as `{"prompt": text, "cache_salt": salt}` shares KV blocks only with those of the same salt.
        `lora` names one of `loras`, or lists a name or None for each prompt. A prompt's own "lora" comes first.
        """
        if stream:
            pieces: deque[RequestOutput] = deque()
            return self._pieces(self._jobs(prompts, sampling_params, lora, pieces), pieces)
        jobs = self._jobs(prompts, sampling_params, lora)
        with closing(self._results(jobs)) as results:
            if len(jobs) < 2 or not (sys.stderr and sys.stderr.isatty()):
                return list(results)
            return list(counted(results, "Generating", len(jobs)))

    def generate_each(self, prompts: Prompts, sampling_params: Params = None, *, lora: Loras = None) -> Results:
        """The results of `generate`, in order, each as soon as it is whole."""
        return self._results(self._jobs(prompts, sampling_params, lora))

    @overload
    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        stream: Literal[False] = False,
        lora: Loras = None,
        **options: Any,
    ) -> list[RequestOutput]: ...
    @overload
    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        stream: Literal[True],
        lora: Loras = None,
        **options: Any,
    ) -> Results: ...
    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        stream: Any = False,
        lora: Loras = None,
        **options: Any,
    ) -> Any:
        """`generate` for one conversation or a list of them.

        The options are `tools`, `tool_choice`, `parallel_tool_calls`, `reasoning_effort`, `chat_template_kwargs`,
        `add_generation_prompt`, `continue_final_message`, `add_special_tokens` and `cache_salt`.
        """
        if unknown := options.keys() - CHAT_OPTIONS:
            raise TypeError(f"chat() got an unexpected keyword argument {min(unknown)!r}")
        is_one = isinstance(messages, str | Mapping) or any(isinstance(message, Mapping) for message in messages[:1])
        prompts = [{"messages": conversation, **options} for conversation in ([messages] if is_one else messages)]
        return self.generate(prompts, sampling_params, stream=stream, lora=lora)

    def logits(self, prompt: Prompt, *, lora: str | None = None) -> NDArray[np.float32]:
        """[positions, vocabulary]: row i scores the token that follows token i."""
        request = self.engine.prepare(token_ids(prompt, self.tokenizer, self.engine.max_length), None)
        request.cache_salt = cache_salt_of(prompt)
        request.lora_id = self.engine.lora_id(prompt.get("lora", lora) if isinstance(prompt, Mapping) else lora)
        with self.shared.running([request]):
            self.shared.run_until(lambda: request.finish_reason)
        if request.error:
            raise TrtkitError(request.error)
        assert request.logits is not None
        return request.logits

    def _results(self, jobs: list[_Job]) -> Results:
        with self.shared.running([reply.request for job in jobs for reply in job.replies]):
            for job in jobs:
                if job.error:
                    yield job.refusal()
                    continue
                for reply in job.replies:
                    self.shared.run_until(reply.finished)
                outputs = [reply.output() for reply in job.replies]
                error = next((reply.request.error for reply in job.replies if reply.request.error), None)
                if error:
                    logging.getLogger("trtkit").warning("Prompt %d of %d failed. %s", job.index + 1, len(jobs), error)
                first = job.replies[0].request
                scores = _prompt_logprobs(first)
                yield RequestOutput(job.index, job.prompt_token_ids, outputs, first.cached_tokens, error, scores)

    def _pieces(self, jobs: list[_Job], pieces: deque[RequestOutput]) -> Results:
        yield from (job.refusal() for job in jobs if job.error)
        requests = [reply.request for job in jobs for reply in job.replies]
        unfinished = len(requests)
        with self.shared.running(requests):
            while unfinished:
                if not pieces:
                    self.shared.run_until(lambda: pieces)
                piece = pieces.popleft()
                unfinished -= piece.outputs[0].finish_reason is not None
                yield piece

    def _jobs(
        self, prompts: Prompts, params: Params, lora: Loras, pieces: deque[RequestOutput] | None = None
    ) -> list[_Job]:
        listed = _listed(prompts)
        if isinstance(lora, Sequence) and not isinstance(lora, str):
            if len(lora) != len(listed):
                raise TrtkitError(f"Give one lora, or one for each of the {len(listed)} prompts.")
            listed = list(map(_with_lora, listed, lora))
        elif self.engine.lora_id(lora):
            listed = [_with_lora(prompt, lora) for prompt in listed]
        each = params if isinstance(params, Sequence) else [params or SamplingParams()] * len(listed)
        if len(each) != len(listed) or not all(isinstance(entry, SamplingParams) for entry in each):
            raise TrtkitError(f"Give one SamplingParams, or one for each of the {len(listed)} prompts.")
        jobs, preparer = [_Job(index) for index in range(len(listed))], Preparer(self.engine, self.tokenizer)
        for job, prompt, entry in zip(jobs, listed, each, strict=True):
            try:
                job.replies = preparer.replies(prompt, entry, None if pieces is None else _collector(job, pieces))
                job.prompt_token_ids = job.replies[0].request.tokens.copy()
            except TrtkitError as error:
                if len(jobs) == 1:
                    raise
                job.error = str(error)
                logging.getLogger("trtkit").warning("Prompt %d of %d was refused. %s", job.index + 1, len(jobs), error)
        return jobs


def _open_draft(
    source: Source, threads: int | None, main: EngineFolder, tokenizer: Tokenizer | None, device: str
) -> DraftModel:
    from trtkit.build.choice import runs_natively
    from trtkit.build.recipes import chosen_recipe
    from trtkit.runtime.speculative.draft_engine import open_draft

    # A draft model's errors cost only time, so it gets the fastest format.
    layers = "all" if source.kind == "huggingface" else None
    is_native = source.kind != "engine" and runs_natively(source, chosen_recipe(source, None, layers), device)
    backend = NATIVE if is_native else TRANSFORMERS
    folder = engine_for(source.pinned, layers=layers, backend="auto" if source.kind == "engine" else backend.option)
    return open_draft(folder, main, tokenizer, device, threads)


def _exported_draft(source: Source, main: EngineFolder, config: EngineConfig) -> Path:
    """TensorRT-LLM splits it like the main model. Only its PyTorch backend speculates, so asking for that gets one."""
    tp = config.split.get("tp") or stored_layout(main.manifest.details, main.folder).tp
    quant = "none" if source.kind == "huggingface" else None
    return engine_for(source.pinned, quant=quant, backend=TRTLLM.option, prompt_lookup=True, tp=tp)


def _collector(job: _Job, pieces: deque[RequestOutput]) -> OnPiece:
    def collect(piece: CompletionOutput, request: Request) -> None:
        scores = None
        if piece.index == 0 and not job.has_streamed:
            scores, job.has_streamed = _prompt_logprobs(request), True
        pieces.append(
            RequestOutput(job.index, job.prompt_token_ids, [piece], request.cached_tokens, request.error, scores)
        )

    return collect


def _prompt_logprobs(request: Request) -> list[Logprobs | None] | None:
    """Of a prompt's first reply, which alone scores it."""
    is_scored = request.prompt_top_k is not None and len(request.prompt_logprobs) == request.prompt_length - 1
    return [None, *request.prompt_logprobs] if is_scored else None


def _with_lora(prompt: Prompt, lora: str | None) -> Prompt:
    if isinstance(prompt, Mapping):
        return {"lora": lora, **prompt}
    if isinstance(prompt, str):
        return {"lora": lora, "prompt": prompt}
    return {"lora": lora, "prompt_token_ids": list(prompt) if isinstance(prompt, range) else prompt}


def _listed(prompts: Any) -> list[Prompt]:
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    listed = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed
