"""Keeps control tokens that someone typed in a message from becoming the tokens that they spell.

Before the template runs, each is broken by a mark after its first character. The control tokens left in the rendered
text are then the template's own. Those are swapped for secret aliases, the marks are taken out, and a twin of
the tokenizer that knows control tokens only by their aliases reads the result. So typed ones merge with the text
around them like any other characters, and everything else gets the ids that it would have had.
"""

from __future__ import annotations

import re
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from trtkit.runtime.text.encoding import not_unicode
from trtkit.runtime.text.sandbox import SandboxedTemplate

# Digits pass unchanged through JSON, Python's repr, a change of case and a tokenizer's normalizer.
_MARK, _ALIAS = (f"{secrets.randbits(64):020}" for _ in range(2))
# A token of one character cannot be broken, so a mark may also stand for a character, whose code it ends with.
_MARKS, _BREAK = re.compile(f"{_MARK}([0-9]{{7}})"), f"{_MARK}9999999"


def revealed(text: str) -> str:
    return _MARKS.sub(lambda found: chr(code) if (code := int(found[1])) <= sys.maxunicode else "", text)


class ControlTokens:
    """Strings that the template's code may compare with are changed only if need be."""

    def __init__(
        self, backend: Tokenizer, is_control: Callable[[AddedToken], bool], template: SandboxedTemplate
    ) -> None:
        added = backend.get_added_tokens_decoder()
        # With `split_special_tokens`, the special ones are text wherever they stand.
        self._added = {i: token for i, token in added.items() if not (token.special and backend.encode_special_tokens)}
        self._controls = {i: token for i, token in self._added.items() if token.content.strip() and is_control(token)}
        self._backend, self._template_words = backend, template.words
        self.texts = {token.content for token in self._controls.values()}
        self._longest = max(map(len, self.texts), default=0)
        self._openers = {text[0] for text in self.texts}
        self._opener = re.compile("|".join(map(re.escape, self._openers)) or "(?!)")
        self._insides = {text[1:-1] for text in self.texts if text[0] + text[-1] == "<>" and len(text) > 2}
        is_normalized = any(token.normalized for token in self._controls.values())
        self._normalize = backend.normalizer.normalize_str if is_normalized and backend.normalizer is not None else None
        self._plain_words = {word for word in template.words if word.isidentifier() and not self._is_suspect(word)}
        self._replacements = [
            (old, new)
            for old, new in dict.fromkeys(template.replacements)
            if len(new) <= len(old) and any(new in text for text in self.texts)
        ]

    def hidden(self, value: Any) -> Any:
        """A copy of a JSON value with a mark in each control token, in keys too."""
        if isinstance(value, str):
            return value if value in self._plain_words else self._safe_to_edit(self._hidden_text(value))
        if isinstance(value, dict | Mapping):
            return {self.hidden(key): self.hidden(item) for key, item in value.items()}
        return list(map(self.hidden, value)) if isinstance(value, list | tuple) else value

    def aliased(self, rendered: str) -> str:
        """Text that was rendered from hidden values, as the twin takes it."""
        pieces, done = [], 0
        for token_id, start, end in self._found(rendered):
            content = self._controls[token_id].content
            if (inner := rendered.find(content, start, end)) >= 0:  # the spaces around it are for the twin to strip
                start, end = inner, inner + len(content)
            pieces += [rendered[done:start], _alias(token_id)]
            done = end
        return revealed("".join([*pieces, rendered[done:]]))

    @cached_property
    def twin(self) -> Tokenizer:
        """It shares the vocabulary and merges with the tokenizer, instead of copying them."""
        twin = _like(self._backend, self._backend.model)
        if self._backend.pre_tokenizer is not None:
            twin.pre_tokenizer = self._backend.pre_tokenizer
        twin.add_tokens([self._in_twin(token_id) for token_id in self._added])
        return twin

    def from_twin(self, ids: Iterable[int]) -> list[int]:
        own_ids = self._own_ids
        return [own for token_id in ids for own in own_ids.get(token_id, (token_id,))]

    @cached_property
    def _own_ids(self) -> dict[int, list[int]]:
        """For each id of the twin that does not mean the same to the tokenizer."""
        model, own_ids = self._backend.model, {}
        unknown = set[int]()  # <unk> also stands for text that the vocabulary lacks
        with suppress(Exception):  # which the library raises if there is no such token
            unknown = {piece.id for piece in model.tokenize("\U0010fffd")}
        for token_id, token in self._controls.items():
            # The vocabulary itself may hold a control token, and arrive at it by merging plain text.
            if model.token_to_id(token.content) == token_id and token_id not in unknown:
                own_ids[token_id] = [piece.id for character in token.content for piece in model.tokenize(character)]
        twin_ids = _added_ids(self.twin)
        return own_ids | {twin_ids[self._in_twin(token_id).content]: [token_id] for token_id in self._added}

    def _in_twin(self, token_id: int) -> AddedToken:
        token = self._added[token_id]
        if token_id not in self._controls:
            return token
        return AddedToken(_alias(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)

    def _is_suspect(self, text: str) -> bool:
        """The quick test, and the only one that ordinary text meets."""
        if text[: self._longest].partition(">")[0] in self._insides:
            return True
        for opener in self._openers:
            if opener in text and (opener in text.rstrip()[-self._longest :] or self._starts.search(text)):
                return True
        try:
            return self._normalize is not None and self._normalize(text) != text
        except UnicodeError:
            raise not_unicode() from None

    def _safe_to_edit(self, text: str) -> str:
        """A template that deletes /think from a message would make a control token of <|im_/thinkend|>."""
        edited = text
        for old, new in self._replacements * len(self._replacements):  # their order in the template is not known
            edited = edited.replace(old, new)
        if edited == text or self._hidden_text(edited) == edited:
            return text
        return re.sub("|".join(re.escape(old) for old, _ in self._replacements), rf"{_BREAK}\g<0>{_BREAK}", text)

    def _hidden_text(self, text: str) -> str:
        if not self._is_suspect(text):
            return text
        places, whole = set(self._unfinished(text)), set[int]()  # of first characters, and of tokens that are only one
        places.update(found.start() for found in self._starts.finditer(text))
        if self._normalize:  # other characters may be normalized into a control token
            for _, start, end in self._found(text):
                places.add(place := end - len(text[start:end].lstrip()))
                whole.update([place] if len(text[start:end].strip()) == 1 else [])
        pieces, done = [], 0
        for place in sorted(places):
            if place in whole or text[place] in self.texts:
                pieces += [text[done:place], f"{_MARK}{ord(text[place]):07}"]
            else:
                pieces += [text[done : place + 1], _BREAK]
            done = place + 1
        return "".join([*pieces, text[done:]]) if places else text

    def _unfinished(self, text: str) -> Iterable[int]:
        """Where the template's text could complete a control token, as in '<' + key + '>'."""
        end = len(text.rstrip())
        for found in self._opener.finditer(text, max(0, end - self._longest), end):
            if not found[0].isalnum() and text[found.start() : end] in self._prefixes:
                yield found.start()
        inside = text[: self._longest].partition(">")[0]
        if inside in self._insides and text not in self._template_words:
            yield len(inside) - 1

    def _found(self, text: str) -> list[tuple[int, int, int]]:
        """The id, start and end of each control token, as the tokenizer itself would match them."""
        finder, ids = self._finder
        try:
            [encoding] = finder.encode_batch([text])
        except (TypeError, UnicodeError):
            raise not_unicode() from None
        return [(ids[i], *span) for i, span in zip(encoding.ids, encoding.offsets, strict=True) if i in ids]

    @cached_property
    def _finder(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer to which all the text between control tokens is one word, and the real id for each of its own."""
        finder = _like(self._backend, models.WordLevel({_ALIAS: 0}, _ALIAS))
        finder.add_tokens(list(self._controls.values()))
        finder_ids = _added_ids(finder)
        return finder, {finder_ids[token.content]: token_id for token_id, token in self._controls.items()}

    @cached_property
    def _starts(self) -> re.Pattern[str]:
        """Matches the first character of each token, so that tokens may overlap."""
        groups = groupby(sorted(self.texts), key=lambda text: text[0])
        branches = [f"{re.escape(first)}(?={_trie([text[1:] for text in texts])})" for first, texts in groups]
        return re.compile("|".join(branches) or "(?!)")

    @cached_property
    def _prefixes(self) -> set[str]:
        return {text[:length] for text in self.texts for length in range(1, len(text))}


def _trie(texts: list[str]) -> str:
    """A pattern for the shortest of these sorted texts. A flat list of thousands would be tried one by one."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    groups = groupby(texts, key=lambda text: text[0])
    return "(?:" + "|".join(re.escape(first) + _trie([text[1:] for text in group]) for first, group in groups) + ")"


def _like(backend: Tokenizer, model: models.Model) -> Tokenizer:
    tokenizer = Tokenizer(model)
    if backend.normalizer is not None:
        tokenizer.normalizer = backend.normalizer
    return tokenizer


def _added_ids(tokenizer: Tokenizer) -> dict[str, int]:
    return {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}


def _alias(token_id: int) -> str:
    return f"<{_ALIAS}{token_id}>"
