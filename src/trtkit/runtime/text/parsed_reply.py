"""A reply that may hold reasoning or tool calls."""

from __future__ import annotations

from trtkit.runtime.outputs import CompletionOutput, ReplyFinishReason, joined_calls
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import FinishReason, Request
from trtkit.runtime.step import Logprobs
from trtkit.runtime.text.detokenizer import Detokenizer
from trtkit.runtime.text.reply import OnPiece, Reply
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.runtime.tools.parser import ReplyParser
from trtkit.runtime.tools.plan import ReplyPlan


class ParsedReply(Reply):
    _detokenizer: Detokenizer

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        index: int,
        tokenizer: Tokenizer,
        plan: ReplyPlan,
        on_piece: OnPiece | None,
    ) -> None:
        detokenizer = Detokenizer(tokenizer, params, plan.continues, plan.format.markers)
        super().__init__(request, params, index, detokenizer, on_piece)
        self._plan = plan
        self._parser = ReplyParser(plan)
        self._whole: CompletionOutput | None = None

    def output(self) -> CompletionOutput:
        if self._whole is None:
            request, tokens, reason = self.request, self.request.reply, self.request.finish_reason
            texts = self._texts or [
                *map(self._detokenizer.push, tokens[:-1] if reason == "stop" else tokens),
                self._detokenizer.flush(),
            ]
            pieces = [self._piece(text, [], None, None) for text in texts] + [self._piece("", [], reason, None)]
            self._whole = CompletionOutput(
                self._index,
                "".join(piece.text for piece in pieces),
                tokens,
                pieces[-1].finish_reason,
                None if self._params.logprobs is None else request.logprobs,
                "".join(piece.content for piece in pieces),
                "".join(piece.reasoning for piece in pieces),
                [call for call in joined_calls(c for piece in pieces for c in piece.tool_calls) if call.finished],
            )
        return self._whole

    def _piece(
        self, text: str, tokens: list[int], reason: FinishReason | None, logprobs: list[Logprobs] | None
    ) -> CompletionOutput:
        parser, visible = self._parser, self._detokenizer.visible
        reasoning, content, calls = parser.push(text, is_last=reason is not None)
        content = visible(content)
        has_called = reason == "stop" and 0 < parser.calls_finished == parser.calls_begun
        own_reason: ReplyFinishReason | None = "tool_calls" if has_called else reason
        # Text that is held to a schema has to match it, so there it leaves out the reasoning and the calls.
        text = content if self._plan.is_guided else visible(text)
        return CompletionOutput(self._index, text, tokens, own_reason, logprobs, content, visible(reasoning), calls)
