"""Text and conversations to token ids, from a model's own files, without importing transformers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from trtkit.errors import TrtkitError
from trtkit.model.files import read_json
from trtkit.model.text_files import GENERATION_CONFIG

if TYPE_CHECKING:
    from trtkit.runtime.chat_template import ChatTemplate

Message = Mapping[str, Any]

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# A byte-level tokenizer spells a visible byte as its Latin-1 character, and the others, in order, from U+0100.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(256)}


def end_tokens(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    """The tokenizer's counts too: chat models often name the token that ends a turn only there."""
    found = _read_optional(folder / GENERATION_CONFIG).get("eos_token_id")
    tokens = [*(found if isinstance(found, list) else [found]), tokenizer and tokenizer.end_token]
    return {token for token in tokens if isinstance(token, int)}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        try:
            self._backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise TrtkitError(f"{path} is not a valid tokenizer ({error}). Get the model's own again.") from None
        # Some files carry the settings of their training run, which would cut or pad prompts silently.
        self._backend.no_truncation()
        self._backend.no_padding()

        self._folder = folder
        self._config = _read_optional(folder / "tokenizer_config.json")
        self._named_tokens = _named_tokens(_read_optional(folder / "special_tokens_map.json")) | _named_tokens(
            self._config
        )
        with self._config_errors():
            self._add_tokens_of_config()
            self.end_token: int | None = self._backend.token_to_id(self._named_tokens.get("eos_token", ""))
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)

        # Some decoders drop the space that begins a text. Decoding behind a plain word keeps it.
        self._anchor: list[int] = self._backend.encode("a", add_special_tokens=False).ids[-1:]
        self._anchor_length = len(self.decode(self._anchor))
        self._pieces: dict[int, str] = {}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        except (TypeError, UnicodeError):
            raise TrtkitError("The prompt is not valid Unicode. Give it as UTF-8.") from None
        return list(encoding.ids)

    def decode(self, tokens: Sequence[int], continues: bool = False) -> str:
        """Special tokens are spelled out. With `continues`, the tokens follow other text."""
        if continues:
            return self.decode([*self._anchor, *tokens])[self._anchor_length :]
        return str(self._backend.decode(tokens, skip_special_tokens=False))

    def piece(self, token: int) -> str:
        """The text of one token that follows other text."""
        if token not in self._pieces:
            self._pieces[token] = self.decode([token], continues=True)
        return self._pieces[token]

    def piece_bytes(self, token: int) -> bytes:
        """The same in UTF-8, which also holds for a token that is only part of a character."""
        if "\N{REPLACEMENT CHARACTER}" not in (piece := self.piece(token)):
            return piece.encode()
        spelled = self._backend.id_to_token(token) or ""
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", spelled):
            return bytes.fromhex(fallback[1])
        return bytes(map(_BYTE_OF.__getitem__, spelled)) if set(spelled) <= _BYTE_OF.keys() else piece.encode()

    @property
    def size(self) -> int:
        return int(self._backend.get_vocab_size())

    def spellings(self) -> dict[int, str]:
        return {token: spelled for spelled, token in self._backend.get_vocab().items()}

    def as_json(self) -> str:
        return str(self._backend.to_str())

    @property
    def has_chat_template(self) -> bool:
        return bool(self._template_sources)

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """The text up to where the assistant's reply begins. It spells out its own special tokens, BOS included."""
        return self._template.render(messages, {**self._named_tokens, **(variables or {})})

    @cached_property
    def _template(self) -> ChatTemplate:
        from trtkit.runtime.chat_template import ChatTemplate

        if not self.has_chat_template:
            raise TrtkitError("This model has no chat template. Give it plain text, or use its instruction-tuned twin.")
        return ChatTemplate(self._template_sources)

    @cached_property
    def _template_sources(self) -> dict[str, str]:
        if (path := self._folder / "chat_template.jinja").exists():
            try:
                return {"default": path.read_text(encoding="utf-8-sig")}
            except UnicodeDecodeError:
                raise TrtkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        found = self._config.get("chat_template") or _read_optional(path.with_suffix(".json")).get("chat_template")
        with self._config_errors():
            if isinstance(found, list):
                found = {entry["name"]: entry["template"] for entry in found}
            sources = {"default": found} if isinstance(found, str) else dict(found or {})
            if not all(isinstance(source, str) for source in sources.values()):
                raise TypeError("a chat template is not text")
        return sources

    @contextmanager
    def _config_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, KeyError) as error:
            raise TrtkitError(
                f"{self._folder / 'tokenizer_config.json'} has a malformed token or template ({error!r}). "
                "Get the model's own again."
            ) from None

    def _add_tokens_of_config(self) -> None:
        """Fine-tuned models often declare their new tokens only beside tokenizer.json."""
        known = {token.content for token in self._backend.get_added_tokens_decoder().values()}
        declared = self._config.get("added_tokens_decoder") or {}
        entries = [declared[token_id] for token_id in sorted(declared, key=int)]
        entries += [{"content": text, "special": True} for text in self._named_tokens.values()]
        for entry in entries:
            if entry["content"] not in known:
                known.add(entry["content"])
                flags = {flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
                self._backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token` and its kin, which templates use as variables."""
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str) and text}


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
