"""Runs requests on TensorRT-LLM's own runtime, which does the scheduling, on one GPU or many."""

from __future__ import annotations

import asyncio
import inspect
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any

from trtkit import machine
from trtkit.build.backends import backend_of
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.pytorch.tree import class_of
from trtkit.errors import TrtkitError
from trtkit.model.kv_format import KvFormat
from trtkit.model.limits import Limits
from trtkit.model.lora import Lora
from trtkit.progress import note, progress
from trtkit.runtime.config import EngineConfig
from trtkit.runtime.request import Request
from trtkit.runtime.step import Logprobs
from trtkit.runtime.trtllm.abilities import Abilities, check_split
from trtkit.runtime.trtllm.lora import StagedLoras
from trtkit.runtime.trtllm.options import TOKENS_ONLY, kv_cache_options, llm_options, longest_prompt, sampling_options
from trtkit.runtime.trtllm.remote import RemoteEngine, RemoteResponse
from trtkit.runtime.trtllm.schemas import schema_options
from trtkit.runtime.trtllm.speculation import DRAFT_TOKENS, check_speculation, speculative_config
from trtkit.runtime.trtllm.start_check import StartCheck
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.manifest import check_contents


class TrtllmEngine(RemoteEngine):
    """TensorRT-LLM can wait for many requests at once only in an event loop, so one runs in a thread of its own."""

    def __init__(
        self,
        stored: EngineFolder,
        limits: Limits,
        config: EngineConfig,
        *,
        end_tokens: Iterable[int] = (),
        kv_format: KvFormat | None = None,
        loras: Sequence[Lora] = (),
    ) -> None:
        """`config.draft` must be the folder of an export."""
        abilities = Abilities.of(stored, config.logits)
        subject = _as_asked(stored, config, kv_format)
        _check_machine(stored, subject, engines=not abilities.is_pytorch)
        if config.speculates:
            check_speculation(stored, subject, config)
            abilities = replace(abilities, draft_tokens=DRAFT_TOKENS)
        check_contents(stored.folder, stored.manifest)
        if abilities.max_seq_len < limits.max_seq_len:
            note(
                f"Requests are limited to {abilities.max_seq_len:,} tokens, past which TensorRT-LLM's PyTorch backend "
                "is not known to apply this model's sliding window. Other backends go further."
            )
        limits = abilities.usable(limits)
        max_length = min(limits.max_seq_len, config.kv_cache_tokens or limits.max_seq_len)
        held = replace(limits, max_seq_len=max_length)
        super().__init__(
            limits, max_length, stored.spec.vocab_size, end_tokens, longest_prompt(stored, abilities, held)
        )

        options = llm_options(stored, subject, abilities, held)
        kv_cache = kv_cache_options(stored, abilities, held, config.kv_cache_tokens)
        if abilities.is_pytorch and subject.recipe.kv_cache.quantized:
            kv_cache["dtype"] = subject.recipe.kv_cache.dtype
        if abilities.is_pytorch and ((theirs := class_of(subject)) is None or theirs.follows_schemas):
            options |= schema_options(stored.folder, self._vocab_size, self._end_tokens)
        self._loras = StagedLoras(stored, loras) if loras else None
        if self._loras:
            options |= self._loras.llm_options()
        self._abilities = replace(abilities, follows_schemas="guided_decoding_backend" in options)
        check = StartCheck(stored, subject, min(max_length, self._longest_prompt))
        self._start_checked(options, kv_cache, config, check if abilities.is_pytorch and check.is_due else None)

        self._followers: dict[Request, Future[None]] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="trtkit-trtllm", daemon=True)
        self._thread.start()

    def _start_checked(
        self, options: dict[str, Any], kv_cache: dict[str, Any], config: EngineConfig, check: StartCheck | None
    ) -> None:
        machine.opt_out_of_trtllm_telemetry()
        with progress("Importing TensorRT-LLM"), _stdout_as_stderr(), _reported("could not start"):
            from tensorrt_llm import llmapi

            if self._abilities.is_pytorch:
                from tensorrt_llm import LLM
            else:
                from tensorrt_llm._tensorrt_engine import LLM

            drafts = speculative_config(llmapi, config.draft) if config.speculates else None
        self._llmapi, self._keywords = llmapi, set(inspect.signature(llmapi.SamplingParams).parameters)
        self._abilities = replace(self._abilities, penalizes_drafts=getattr(drafts, "enable_penalty", False))

        def start(**more: Any) -> None:
            with progress("Starting TensorRT-LLM"), _stdout_as_stderr(), _reported("could not start"):
                self._llm = LLM(**options, **more, kv_cache_config=llmapi.KvCacheConfig(**kv_cache))

        if check or not drafts:
            start()
        if check:
            try:
                check.run(self._greedy_logits)
            except BaseException:
                self._llm.shutdown()
                raise
        if check and drafts:  # it returns no logits beside draft tokens, so it was started without them
            self._llm.shutdown()
        if drafts:
            # Overlapping steps, a draft model's tokens would be accepted only greedily.
            start(speculative_config=drafts, disable_overlap_scheduler=True)

    def _greedy_logits(self, prompt: list[int], count: int) -> tuple[list[int], Any]:
        with _reported("failed on its first request"):
            params = self._llmapi.SamplingParams(
                **TOKENS_ONLY, max_tokens=count, top_k=1, return_generation_logits=True
            )
            output = self._llm.generate_async(prompt, params).result().outputs[0]
            return output.token_ids, output.generation_logits[: len(output.token_ids)]

    def release(self) -> None:
        if self._loop.is_closed():
            return
        if threading.current_thread() is self._thread:  # the garbage collector's doing: the loop cannot wait for itself
            threading.Thread(target=self.release).start()
            return
        try:
            asyncio.run_coroutine_threadsafe(_cancel_other_tasks(), self._loop).result()
            self._llm.shutdown()  # before the loop stops, as its threads still post to it
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            if self._loras:
                self._loras.close()

    def abandon(self, request: Request) -> None:
        if follower := self._followers.get(request):
            follower.cancel()

    def _check_supported(self, request: Request) -> None:
        super()._check_supported(request)
        self._options(request)

    def _send(self, request: Request) -> None:
        follower = self._follow(request, request.tokens.copy(), self._options(request), request.listener is not None)
        self._followers[request] = asyncio.run_coroutine_threadsafe(follower, self._loop)

    def _remove(self, request: Request) -> None:
        self.abandon(request)
        self._followers.pop(request, None)

    def _options(self, request: Request) -> dict[str, Any]:
        return sampling_options(request, self._abilities, self._vocab_size, self._keywords)

    async def _follow(self, request: Request, prompt: list[int], options: dict[str, Any], streams: bool) -> None:
        result = None
        try:
            if request.grammar:
                options = options | {"guided_decoding": self._llmapi.GuidedDecodingParams(grammar=request.grammar)}
            params = self._llmapi.SamplingParams(**options)
            lora = self._loras.request(self._llmapi, request.lora_id) if self._loras and request.lora_id else None
            result = self._llm.generate_async(
                prompt, params, lora_request=lora, streaming=streams, cache_salt=request.cache_salt
            )
            seen = 0
            try:
                async for _ in result:
                    response = self._response_of(request, result, seen)
                    seen += len(response.tokens)
                    self._responses.put(response)
            except asyncio.CancelledError:
                result.abort()
                raise
        except Exception as error:  # its errors have no common class
            was_refused = result is None and isinstance(error, ValueError)  # by its checks of the arguments
            is_fatal = not (was_refused or isinstance(error, self._llmapi.RequestError))
            self._responses.put(RemoteResponse(request, error=error, is_fatal=is_fatal))

    def _response_of(self, request: Request, result: Any, seen: int) -> RemoteResponse:
        """The last ranks pad the vocabulary, so logits are cut to its size."""
        output = result.outputs[0]
        response = RemoteResponse(request, output.token_ids[seen:], cached_tokens=getattr(result, "cached_tokens", 0))
        if result.finished:
            response.finish_reason = output.finish_reason or "none"
        if request.prompt_top_k is not None and response.tokens and not seen and result.context_logits is not None:
            # Row i scores token i + 1. A row at a time, so that the logits are not held twice.
            for row, token in zip(result.context_logits, request.tokens[1 : request.prompt_length], strict=False):
                top = _top(row[: self._vocab_size].float().log_softmax(-1), token, request.prompt_top_k)
                response.prompt_logprobs.append(_logprobs(top, token, request.prompt_top_k))
        if request.params is None:
            if result.finished:
                response.logits = (
                    result.context_logits[: request.prompt_length, : self._vocab_size].float().cpu().numpy()
                )
        elif (wanted := request.params.logprobs) is not None and response.tokens:
            if self._abilities.pads_logits:  # a response has the logits of its own tokens only
                rows = output.generation_logits[: len(response.tokens), : self._vocab_size].float().log_softmax(-1)
                found = [_top(row, token, wanted) for row, token in zip(rows, response.tokens, strict=False)]
            else:
                found = [{key: x.logprob for key, x in entry.items()} for entry in (output.logprobs or [])[seen:]]
            pairs = zip(found, response.tokens, strict=False)
            response.logprobs = [_logprobs(entry, token, wanted) for entry, token in pairs if token in entry]
        return response


def _top(row: Any, token: int, wanted: int) -> dict[int, float]:
    tokens = [*row.topk(min(wanted, len(row))).indices.tolist(), token]
    return dict(zip(tokens, row[tokens].tolist(), strict=True))


def _logprobs(found: dict[int, float], token: int, wanted: int) -> Logprobs:
    ranked = sorted(found, key=lambda other: -found[other])
    return Logprobs(found[token], {other: found[other] for other in ranked[:wanted]})


async def _cancel_other_tasks() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


def _as_asked(stored: EngineFolder, config: EngineConfig, kv_format: KvFormat | None) -> BuildInput:
    """The folder's model, in the split and with the KV format that it is to run with."""
    subject = BuildInput.stored_in(stored.folder, stored.manifest)
    layout = replace(subject.layout, **config.split)
    if layout != subject.layout:
        check_split(stored, subject, layout)
    recipe = replace(subject.recipe, kv_cache=kv_format or subject.recipe.kv_cache)
    return replace(subject, layout=layout, recipe=recipe)


def _check_machine(stored: EngineFolder, subject: BuildInput, engines: bool) -> None:
    if obstacle := machine.trtllm_obstacle(engines=engines):
        raise TrtkitError(f"{stored.folder} runs on TensorRT-LLM, and {obstacle}.")
    built = stored.manifest.details.get("target", {})
    for name, found in machine.trtllm_target().items():
        if built.get(name, found) != found:
            raise TrtkitError(
                f"{stored.folder} was built for {name} {built[name]}, and this machine has {found}. "
                "Build the engine again here, from its checkpoint."
            )
    if obstacle := backend_of(stored).unsupported_on(machine.driver().gpus[0], subject):
        raise TrtkitError(f"Cannot run {stored.folder}: {obstacle}.")
    if obstacle := machine.gpu_shortage(subject.layout.ranks):
        raise TrtkitError(f"{obstacle}.")


@contextmanager
def _reported(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:1000]
        raise TrtkitError(
            f"TensorRT-LLM {what}: {cause}\n`trtkit doctor` checks the installation. If GPU memory ran out, lower "
            "--max-seq-len or --max-batch-size. --backend transformers does without TensorRT-LLM."
        ) from error


@contextmanager
def _stdout_as_stderr() -> Iterator[None]:
    """TensorRT-LLM logs to stdout, where results go. Its logger and workers keep the stream that they start with."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
