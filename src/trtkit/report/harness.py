"""An engine as lm-evaluation-harness's model. Only --tasks imports it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from trtkit.errors import TrtkitError
from trtkit.progress import counted
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import Request
from trtkit.runtime.text.reply import Preparer, Reply
from trtkit.runtime.text.tokenizer import Tokenizer

_Job = TypeVar("_Job")
_AT_ONCE = 256  # requests
_SCORING = SamplingParams(max_tokens=0, prompt_logprobs=1)
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class EngineModel(TemplateLM):  # type: ignore[misc]
    """Like the harness's own models, it keeps the end of a context that is longer than `max_length`."""

    def __init__(self, engine: BaseEngine, tokenizer: Tokenizer, max_length: int, name: str) -> None:
        super().__init__()
        self._engine, self._tokenizer, self._max_length, self._name = engine, tokenizer, max_length, name

    @property
    def eot_token_id(self) -> int:
        return min(self._tokenizer.end_token_ids or self._engine.end_tokens, default=0)

    @property
    def prefix_token_id(self) -> int:
        """What stands before a text that has no context."""
        bos = self._tokenizer.named_token_id("bos_token")
        return self.eot_token_id if bos is None else bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **options: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._tokenizer.decode([self.prefix_token_id]))
        return self._tokenizer.encode(string, add_special_tokens)

    def loglikelihood(self, requests: Sequence[Instance], **options: Any) -> Any:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **options: Any
    ) -> list[tuple[float, bool]]:
        def prepare(index: int) -> Request:
            _, context, continuation = requests[index]
            if len(continuation) >= self._max_length:
                raise TrtkitError(f"An answer has {len(continuation):,} tokens, and the limit is {self._max_length:,}.")
            request = self._engine.prepare((context + continuation)[-self._max_length :], _SCORING)
            # So that a question's choices take its context from the prefix cache.
            request.scored = request.prompt_length - 1 - len(continuation)
            return request

        results = []
        for (_, _, continuation), request in zip(requests, self._run(len(requests), prepare, lambda x: x), strict=True):
            scores = request.prompt_logprobs[len(request.prompt_logprobs) - len(continuation) :]
            results.append((sum(x.chosen for x in scores), all(x.chosen >= max(x.top.values()) for x in scores)))
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], **options: Any) -> list[float]:
        windows: list[Any] = [
            (index, *make_disjoint_window(window))
            for index, request in enumerate(requests)
            for window in get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self._max_length - 1, context_len=1
            )
        ]
        sums = [0.0] * len(requests)
        for (index, _, _), (logprob, _) in zip(windows, self._loglikelihood_tokens(windows), strict=True):
            sums[index] += logprob
        return sums

    def generate_until(self, requests: Sequence[Instance], **options: Any) -> list[str]:
        preparer = Preparer(self._engine, self._tokenizer)

        def prepare(index: int) -> Reply:
            context, settings = requests[index].args
            params = _sampling_params(normalize_gen_kwargs(settings), seed=index)
            room = max(self._max_length - (params.max_tokens or 0), self._max_length // 2)
            [reply] = preparer.replies((self.tok_encode(context) or [self.prefix_token_id])[-room:], params, None)
            return reply

        return [reply.output().text for reply in self._run(len(requests), prepare, lambda reply: reply.request)]

    def _run(self, count: int, prepare: Callable[[int], _Job], request_of: Callable[[_Job], Request]) -> Iterator[_Job]:
        """The finished jobs, in order."""
        started: dict[int, _Job] = {}
        for index in counted(range(count), f"Running tasks on {self._name}", count):
            for ahead in range(index + len(started), min(index + _AT_ONCE, count)):
                started[ahead] = prepare(ahead)
                self._engine.add(request_of(started[ahead]))
            request = request_of(job := started.pop(index))
            while request.finish_reason is None:
                self._engine.step()
            if request.error:
                raise TrtkitError(request.error)
            yield job


def _sampling_params(settings: dict[str, Any], seed: int) -> SamplingParams:
    """Where a task samples, every model gets the same random numbers."""
    if unknown := settings.keys() - {"until", "max_gen_toks", "do_sample", *_SAMPLING_KEYS}:
        raise TrtkitError(f"The task's generation_kwargs has {min(unknown)}, which is not supported.")
    sampling: dict[str, Any] = {"temperature": float(settings["do_sample"])} | {
        x: settings[x] for x in _SAMPLING_KEYS if x in settings
    }
    stops = [stop for stop in settings["until"] if stop]
    return SamplingParams(max_tokens=settings["max_gen_toks"], stop=stops, seed=seed, **sampling)
