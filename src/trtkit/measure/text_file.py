"""Reads --text: plain text, JSON Lines of documents, or JSON Lines of conversations."""

from __future__ import annotations

import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.measure.chat_logs import assistant_turns, conversation_tokens
from trtkit.measure.corpus import Windows, model_tokenizer
from trtkit.progress import note
from trtkit.runtime.text.tokenizer import Tokenizer, end_tokens
from trtkit.storage.json_values import JSON_START, JSON_SUFFIXES, json_values

_Result = TypeVar("_Result")
_PIECE_CHARACTERS = 2**16
_ROLES = ("system", "user", "assistant", "tool")
_MAX_UNUSABLE = 1000  # conversations, after which no more are read


class Size(NamedTuple):
    windows: int
    length: int


@dataclass(frozen=True)
class Corpus:
    windows: Windows
    turns: list[list[range]] | None = None  # of chat logs: in each window, the tokens that the assistant wrote


class _Conversation(NamedTuple):
    entry: Mapping[str, Any]
    place: str  # its file and line

    def read(self, reader: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            return reader(self.entry, *arguments)
        except TrtkitError as error:
            raise TrtkitError(f"{self.place}: {error}") from None


def model_file_windows(
    model: Model, path: Path, scratch: Path, count: int, length: int, *, special_tokens: bool
) -> Windows:
    """`file_windows` by the model's own tokenizer."""
    windows = file_windows(path, _tokenizer(model, path, scratch), count, length, special_tokens=special_tokens)
    _check_vocabulary(model, path, windows)
    return windows


def file_windows(path: Path, tokenizer: Tokenizer, count: int, length: int, *, special_tokens: bool) -> Windows:
    """Up to `count` windows that do not overlap, from the file's start. Conversations lie end to end in them.

    A text shorter than `length` is one window. With `special_tokens`, each starts as a prompt would.
    """
    with _opened(path) as (_, parts):
        return _windows(parts, path, tokenizer, Size(count, length), special_tokens)


def model_file_corpus(model: Model, path: Path, scratch: Path, of_text: Size, of_logs: Size) -> Corpus:
    """To measure on. Each conversation is a window of its own."""
    tokenizer = _tokenizer(model, path, scratch)
    with _opened(path) as (is_log, parts):
        size = of_logs if is_log else of_text
        if is_log:
            corpus = _conversations(parts, path, tokenizer, end_tokens(scratch, tokenizer), size)
        else:
            corpus = Corpus(_windows(parts, path, tokenizer, size, special_tokens=False))
    _check_vocabulary(model, path, corpus.windows)
    if len(corpus.windows) < size.windows:
        note(f"{path} fills only {len(corpus.windows)} of {size.windows} windows.")
    return corpus


def _tokenizer(model: Model, path: Path, scratch: Path) -> Tokenizer:
    if (tokenizer := model_tokenizer(model, scratch)) is None:
        raise TrtkitError(f"{model.manifest.source} has no tokenizer to read {path} with. Leave out --text.")
    return tokenizer


def _check_vocabulary(model: Model, path: Path, windows: Windows) -> None:
    if (highest := max(map(max, windows))) >= model.manifest.spec.vocab_size:
        raise TrtkitError(f"{path} gives token {highest}, which the model lacks. Check that the tokenizer is its own.")


def _windows(
    parts: Iterable[str | _Conversation], path: Path, tokenizer: Tokenizer, size: Size, special_tokens: bool
) -> Windows:
    lead = tokenizer.added_around[0] if special_tokens else []
    step, pieces, tokens = size.length - len(lead), list[str](), list[int]()
    characters, due = 0, _PIECE_CHARACTERS
    for part in parts:
        if isinstance(part, _Conversation):
            tokens += part.read(conversation_tokens, tokenizer)
        else:
            pieces.append(part)
            if (characters := characters + len(part)) >= due:
                # Only when the text has doubled, so that tokenizing all of it again takes linear time.
                tokens, due = tokenizer.encode("".join(pieces), add_special_tokens=False), 2 * characters
        # A window more, so that the cut at the end of a piece changes no token that is kept.
        if len(tokens) > (size.windows + 1) * step:
            break
    else:
        if pieces:
            tokens = tokenizer.encode("".join(pieces), add_special_tokens=False)
    if len(tokens) < 2 or (pieces and not any(map(str.strip, pieces))):
        raise TrtkitError(f"{path} holds no text.")
    if not pieces:
        tokens = tokens[len(lead) :] if tokens[: len(lead)] == lead else tokens  # a template writes its own BOS
    return [
        lead + tokens[index * step : (index + 1) * step] for index in range(min(len(tokens) // step or 1, size.windows))
    ]


def _conversations(
    conversations: Iterable[_Conversation], path: Path, tokenizer: Tokenizer, ends: Collection[int], size: Size
) -> Corpus:
    windows, turns, unusable = Windows(), [], 0
    for conversation in conversations:
        tokens = conversation.read(conversation_tokens, tokenizer)[: size.length]
        if own := conversation.read(assistant_turns, tokens, tokenizer, ends):
            windows.append(tokens[: own[-1].stop])
            turns.append(own)
        else:
            unusable += 1
        if len(windows) == size.windows or unusable == _MAX_UNUSABLE:
            break
    lacking = f"no assistant's turn in their first {size.length:,} tokens"
    if not windows:
        raise TrtkitError(f"The conversations of {path} have {lacking}. Give whole ones, or raise --window-len.")
    if unusable:
        note(f"Leaving out {unusable:,} conversations that have {lacking}.")
    return Corpus(windows, turns)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[bool, Iterator[Any]]]:
    """Whether it holds conversations, and then those, or else its text in pieces."""
    try:
        with path.expanduser().open("rb") as binary:
            start = binary.peek().decode("utf-8-sig", "replace")
            file = io.TextIOWrapper(binary, encoding="utf-8-sig")
            if "\0" in start:
                raise UnicodeError
            if path.suffix.lower() in JSON_SUFFIXES or (JSON_START.match(start) and '"messages"' in start):
                values = json_values(file, path)
                first = list(islice(values, 1))
                is_log = any(isinstance(x, dict) and "messages" in x and "text" not in x for _, x in first)
                yield is_log, (_part(x, f"{path}, line {line}", is_log) for line, x in chain(first, values))
            else:
                yield False, map(_checked, iter(partial(file.read, _PIECE_CHARACTERS), ""))
    except OSError as error:
        raise TrtkitError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise TrtkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _part(value: Any, place: str, is_log: bool) -> str | _Conversation:
    key, kind = ("messages", list) if is_log else ("text", str)
    if not (isinstance(value, dict) and isinstance(value.get(key), kind)):
        raise TrtkitError(
            f'{place}: every line must be like {{"text": "..."}}, or every one like {{"messages": [...]}}.'
        )
    if not is_log:
        return _checked(value[key] + "\n\n")
    # A template would write such a role as it is, and the turn would not be scored.
    for role in (str(message.get("role")) for message in value[key] if isinstance(message, dict)):
        if role not in _ROLES and (meant := role.strip().lower()) in _ROLES:
            raise TrtkitError(f'{place}: write the role {role!r:.100} as "{meant}".')
    return _Conversation(value, place)


def _checked(text: str) -> str:
    """UTF-16 without a mark decodes as UTF-8, with zeros."""
    if "\0" in text:
        raise UnicodeError
    return text
