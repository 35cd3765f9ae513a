"""Follows one request, and makes its text and its outputs."""

from __future__ import annotations

import json
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from trtkit.errors import TrtkitError
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.outputs import CompletionOutput
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import FinishReason, Request, RequestGroup
from trtkit.runtime.step import Logprobs
from trtkit.runtime.text.detokenizer import Detokenizer
from trtkit.runtime.text.prompts import Prompt, is_chat, is_continued, template_variables, token_ids
from trtkit.runtime.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from trtkit.runtime.guided.constraints import Constraints
    from trtkit.runtime.tools.plan import ReplyPlan

# Takes what a reply has gained, and its request.
OnPiece = Callable[[CompletionOutput, Request], None]


def cache_salt_of(prompt: Prompt, caller_salt: str | None = None) -> str | None:
    """A prompt's own salt narrows the sharing that its caller's allows, and never widens it."""
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    if not (salt is None or (isinstance(salt, str) and salt)):
        raise TrtkitError(f"cache_salt must be text that is not empty, not {reprlib.repr(salt)}.")
    return json.dumps([caller_salt, salt]) if caller_salt and salt else caller_salt or salt


class Preparer:
    """Makes the replies of one call, checked but not yet added to the engine. Any thread may use one of its own."""

    def __init__(
        self,
        engine: BaseEngine,
        tokenizer: Tokenizer | None,
        priority: int = 0,
        max_prompt_tokens: float = math.inf,
        cache_salt: str | None = None,
    ) -> None:
        """`max_prompt_tokens` is for all the replies together, since each has a copy of its prompt."""
        self._engine, self._tokenizer, self._group = engine, tokenizer, RequestGroup(priority)
        self._max_prompt_tokens, self._prompt_tokens = max_prompt_tokens, 0
        self._cache_salt = cache_salt
        self._constraints: Constraints | None = None

    def replies(self, prompt: Prompt, params: SamplingParams, on_piece: OnPiece | None = None) -> list[Reply]:
        """The `n` replies to a prompt."""
        engine, tokenizer, salt = self._engine, self._tokenizer, cache_salt_of(prompt, self._cache_salt)
        if params.stop and tokenizer is None:
            raise TrtkitError("This model has no tokenizer, so it cannot find stop strings. Use stop_token_ids.")
        lora_id = engine.lora_id(prompt.get("lora") if isinstance(prompt, Mapping) else None)
        tokens = token_ids(prompt, tokenizer, engine.max_length)
        requests = [engine.prepare(tokens, params)]
        self._count_prompt_tokens(len(tokens) * params.n)
        requests += [engine.prepare(tokens, params.for_reply(index)) for index in range(1, params.n)]
        plan = _plan_of(prompt, tokens, params, tokenizer)
        if params.guide or (plan and plan.format.calls):
            from trtkit.runtime.guided.constraints import Constraints

            self._constraints = self._constraints or Constraints(engine, tokenizer)
            self._constraints.apply(requests, params, plan)
        for request in requests:
            request.group, request.cache_salt, request.lora_id = self._group, salt, lora_id

        if plan and tokenizer:
            from trtkit.runtime.text.parsed_reply import ParsedReply

            return [ParsedReply(each, params, index, tokenizer, plan, on_piece) for index, each in enumerate(requests)]
        replies, continues = [], is_continued(prompt)
        for index, request in enumerate(requests):
            detokenizer = Detokenizer(tokenizer, params, continues) if tokenizer else None
            replies.append(Reply(request, params, index, detokenizer, on_piece))
        return replies

    def _count_prompt_tokens(self, count: int) -> None:
        self._prompt_tokens += count
        if self._prompt_tokens > self._max_prompt_tokens:
            raise TrtkitError(
                f"Counted once for each reply, the prompts have over {self._max_prompt_tokens:,} tokens, which is the "
                "limit for one request. Lower n, or send the prompts in several requests."
            )


def _plan_of(
    prompt: Prompt, tokens: Sequence[int], params: SamplingParams, tokenizer: Tokenizer | None
) -> ReplyPlan | None:
    if not (tokenizer and isinstance(prompt, Mapping) and is_chat(prompt)):
        return None
    is_plain = all(prompt.get(key) is None for key in ("tools", "tool_choice", "parallel_tool_calls"))
    if is_plain and not tokenizer.reply_format(template_variables(prompt), with_calls=False):
        return None
    from trtkit.runtime.tools.plan import plan_reply

    return plan_reply(prompt, tokens, params, tokenizer)


class Reply:
    """Text is made token by token only for a stream (`on_piece`) or stop strings, and otherwise once, at the end."""

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        index: int,
        detokenizer: Detokenizer | None,
        on_piece: OnPiece | None = None,
    ) -> None:
        self.request = request
        self._params = params
        self._index = index
        self._detokenizer = detokenizer
        self._on_piece = on_piece
        self._texts: list[str] = []
        if on_piece or params.stop:
            request.listener = self._hear

    def finished(self) -> bool:
        return self.request.finish_reason is not None

    def output(self) -> CompletionOutput:
        request, tokens = self.request, self.request.reply
        if self._texts or not self._detokenizer:
            text = "".join(self._texts)
        else:
            text = self._detokenizer.whole(tokens[:-1] if request.finish_reason == "stop" else tokens)
        logprobs = None if self._params.logprobs is None else request.logprobs
        return CompletionOutput(self._index, text, tokens, request.finish_reason, logprobs, text)

    def _hear(self, token: int | None, reason: FinishReason | None) -> bool:
        text = ""
        if detokenizer := self._detokenizer:
            if reason != "stop" and token is not None:
                text = detokenizer.push(token)
            if reason:
                text += detokenizer.flush()
            if detokenizer.stopped and token is not None:
                reason = "stop"
        if self._on_piece:
            logprobs = None if self._params.logprobs is None else self.request.logprobs[-1:]
            if logprobs:
                self.request.logprobs.clear()  # they are the listener's to keep or drop
            tokens = [] if token is None else [token]
            self._on_piece(self._piece(text, tokens, reason, logprobs), self.request)
        else:
            self._texts.append(text)
        return reason == "stop"

    def _piece(
        self, text: str, tokens: list[int], reason: FinishReason | None, logprobs: list[Logprobs] | None
    ) -> CompletionOutput:
        return CompletionOutput(self._index, text, tokens, reason, logprobs, text)
