"""/v1/completions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, ClassVar

from trtkit.runtime.params import SamplingParams
from trtkit.runtime.step import Logprobs
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.serve.call import ClientCall, ReplyDelta
from trtkit.serve.limits import MAX_JSON_VALUES
from trtkit.serve.openai.answers import CHUNK_TOKENS, Answer, ChoicesAnswer, Columns, Part, next_run
from trtkit.serve.openai.bodies import ChoicesBody
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.json_text import Json, finite

_DEFAULT_MAX_TOKENS = 16


class CompletionBody(ChoicesBody):
    prompt_field: ClassVar[str] = "prompt"
    counted_marks: ClassVar[bytes] = b"[{:"

    prompt: Any
    logprobs: int | None = None
    echo: bool = False

    def prompts(self) -> list[Json]:
        return [
            {"prompt": prompt, "add_special_tokens": self.add_special_tokens}
            if isinstance(prompt, str)
            else {"prompt_token_ids": prompt}
            for prompt in self.listed_prompts()
        ]

    def listed_prompts(self) -> list[str | list[int]]:
        is_many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Any] = self.prompt if is_many else [self.prompt]
        if len(prompts) > MAX_JSON_VALUES:
            raise ApiError(400, f"The body has over {MAX_JSON_VALUES:,} prompts.", param="prompt")
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise ApiError(400, "prompt must be text, a list of token ids, or a list of those.", param="prompt")
        return prompts

    def answer(self, call: ClientCall, model: str, tokenizer: Tokenizer, params: SamplingParams) -> Answer:
        return CompletionAnswer(call, model, tokenizer, self)

    def _renamed(self) -> Json:
        renamed: Json = {"max_tokens": _DEFAULT_MAX_TOKENS} if self.max_tokens is None else {}
        if self.echo and self.logprobs is not None:
            # One scoring serves both fields. The lesser count is taken first, so that a negative one is refused.
            least, *others = sorted(count for count in (self.logprobs, self.prompt_logprobs) if count is not None)
            renamed["prompt_logprobs"] = others[0] if others and least >= 0 else least
        return renamed


class CompletionAnswer(ChoicesAnswer):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, call: ClientCall, model: str, tokenizer: Tokenizer, body: CompletionBody) -> None:
        super().__init__(call, model, tokenizer, body.stream_options, body.prompt_logprobs)
        self._top_k, self._replies_per_prompt = body.logprobs, body.n or 1
        echoed = body.listed_prompts() if body.echo else []
        self._echoes = [prompt if isinstance(prompt, str) else tokenizer.decode(prompt) for prompt in echoed]
        self._characters: Counter[int] = Counter()  # begun so far, by reply

    def _whole_choice(self, piece: ReplyDelta) -> tuple[Json, Columns]:
        number = piece.index // self._replies_per_prompt
        fields: Json = {"text": self._echo(number) + piece.text}
        if self._prompt_top_k is not None:
            fields["prompt_logprobs"] = self._prompt_logprobs(self.call.scored_prompts[number])
        echoed, own = self._echo_columns(number), self._reply_columns(piece)
        return fields, {name: (entry for entry in chain(echoed.get(name, ()), own[name])) for name in own}

    def _parts(self, piece: ReplyDelta) -> Iterator[Part]:
        if self._echoes and piece.index not in self._begun:
            number = piece.index // self._replies_per_prompt
            columns = self._echo_columns(number)
            for start in range(0, len(self.call.scored_prompts[number].token_ids) if columns else 1, CHUNK_TOKENS):
                yield Part({"text": "" if start else self._echo(number)}, next_run(columns))
        for text, logprobs, tokens, is_last in self._runs(piece, self._reply_columns(piece)):
            yield Part({"text": text}, logprobs, tokens, is_last)

    def _echo(self, number: int) -> str:
        return self._echoes[number] if self._echoes else ""

    def _echo_columns(self, number: int) -> Columns:
        if not self._echoes or self._top_k is None:
            return {}
        tokens, logprobs = self.call.scored_prompts[number]
        return {
            "tokens": map(self._spell, tokens),
            "token_logprobs": chain([None], (finite(found.chosen) for found in logprobs)),
            "top_logprobs": chain([None], map(self._top, tokens[1:], logprobs)),
            "text_offset": self._echo_offsets(tokens, self._echoes[number]),
        }

    def _reply_columns(self, piece: ReplyDelta) -> Columns:
        if piece.chosen is None:
            return {}
        return {
            "tokens": map(self._spell, piece.token_ids),
            "token_logprobs": map(finite, piece.chosen),
            "top_logprobs": (self._top(token, found) for token, found in piece.logprobs()),
            "text_offset": self._reply_offsets(piece.index, piece.token_ids),
        }

    def _top(self, token: int, found: Logprobs) -> dict[str, float]:
        """The likeliest and the token itself. Of those that are spelled alike, the likeliest stands."""
        top: dict[str, float] = {}
        for other, logprob in (*islice(found.top.items(), self._top_k), (token, found.chosen)):
            top.setdefault(self._spell(other), finite(logprob))
        return top

    def _echo_offsets(self, tokens: Sequence[int], text: str) -> Iterator[int]:
        """The text lacks what the tokenizer added to it: special tokens, and the space before a first word."""
        offset = 0
        for token in tokens:
            yield offset
            data = self._tokenizer.piece_bytes(token)
            if token not in self._tokenizer.special_ids or text.startswith(data.decode(), offset):
                offset += _characters_begun(data) - (data[:1] == b" " and not text.startswith(" ", offset))

    def _reply_offsets(self, index: int, tokens: Iterable[int]) -> Iterator[int]:
        start = len(self._echo(index // self._replies_per_prompt))
        for token in tokens:
            offset = start + self._characters[index]
            if token not in self._tokenizer.special_ids:
                self._characters[index] += _characters_begun(self._tokenizer.piece_bytes(token))
            yield offset


def _characters_begun(data: bytes) -> int:
    return sum(byte >> 6 != 0b10 for byte in data)
