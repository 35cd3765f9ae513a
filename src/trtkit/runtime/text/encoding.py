"""Calls the tokenizers library, and keeps it from spending seconds and gigabytes on a text that cannot fit."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from tokenizers import AddedToken, Tokenizer

from trtkit.errors import ContextLengthError, TrtkitError

_PIECE_CHARACTERS = 2**14
_BYTES_A_TOKEN = 6  # more than prose and code take, so they are not read twice
# A cut through a word adds tokens, and these allow for more than it can add. So does an added token's length.
_TOKENS_A_CUT, _MARGIN = 16, 1.05


def encode(text: str, backend: Tokenizer, add_special_tokens: bool) -> list[int]:
    try:
        # Unlike `encode`, this releases the GIL.
        [encoding] = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    except (TypeError, UnicodeError):
        raise not_unicode() from None
    except Exception as error:  # the library raises nothing narrower
        raise TrtkitError(f"The model's tokenizer cannot read this prompt: {error}") from None
    return list(encoding.ids)


def check_length(text: str, backend: Tokenizer, max_length: int | None) -> None:
    """Counts a long text a piece at a time, so refusing it costs no more than reading a prompt that fits.

    A text that is only a little too long passes. The engine refuses that one, with its exact length.
    """
    if max_length is None or len(text) <= _PIECE_CHARACTERS:
        return
    if len(text) <= _BYTES_A_TOKEN * max_length and len(text.encode(errors="replace")) <= _BYTES_A_TOKEN * max_length:
        return
    added = backend.get_added_tokens_decoder().values()
    cut = max([_TOKENS_A_CUT, *(len(token.content.encode()) for token in added)])
    text, tokens = _without_stripped_spaces(text, added), 0
    count = cache(lambda piece: len(encode(piece, backend, False)))  # a run of one character is read once
    start, size = 0, _PIECE_CHARACTERS
    while start < len(text):
        found = count(text[start : start + size])
        tokens, start = tokens + found - cut, start + size
        # Where tokens are very long, small pieces would lose most of their count to the cuts.
        size = _PIECE_CHARACTERS * (8 if found < size // 16 else 1)
        if tokens > _MARGIN * max_length:
            raise too_long(f"over {int(tokens / _MARGIN)} tokens", max_length)


def too_long(extent: str, max_length: int | None) -> ContextLengthError:
    return ContextLengthError(
        f"The prompt has {extent}, and this engine's limit is {max_length} tokens for prompt and reply together. "
        "Shorten the prompt."
    )


def not_unicode() -> TrtkitError:
    return TrtkitError("The prompt is not valid Unicode. Give it as UTF-8.")


def _without_stripped_spaces(text: str, added: Iterable[AddedToken]) -> str:
    """Some added tokens swallow any amount of space beside them, which a piece without the token would count."""
    for token in added:
        if (token.lstrip or token.rstrip) and token.content.strip() and token.content in text:
            parts = text.split(token.content)
            parts[1:] = map(str.lstrip, parts[1:]) if token.rstrip else parts[1:]
            parts[:-1] = map(str.rstrip, parts[:-1]) if token.lstrip else parts[:-1]
            text = token.content.join(parts)
    return text
