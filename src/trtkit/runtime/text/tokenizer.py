"""Text to token ids and back, as `AutoTokenizer` resolved the model's files, but without importing transformers."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from trtkit.errors import TrtkitError
from trtkit.runtime.text.encoding import check_length, encode
from trtkit.storage.auto_tokenizer import RESOLVED, TOKENIZER, TOKENIZER_CONFIG, read_optional
from trtkit.storage.files import read_json
from trtkit.storage.text_files import GENERATION_CONFIG, as_token_ids, resolved_tokenizer

if TYPE_CHECKING:
    from trtkit.runtime.text.chat_template import ChatTemplate
    from trtkit.runtime.tools.reply_format import ReplyFormat

Message = Mapping[str, Any]

# A byte-level tokenizer spells a visible byte as its Latin-1 character, and the others, in order, from U+0100.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_BYTE_OF = {chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte): byte for byte in range(256)}


def end_tokens(folder: Path, tokenizer: Tokenizer | None) -> set[int]:
    """The tokenizer's count too: chat models often name the token that ends a turn only there."""
    path = folder / GENERATION_CONFIG  # which people may edit
    found = as_token_ids(read_optional(path).get("eos_token_id"))
    tokens = set(tokenizer.end_token_ids if tokenizer else ())
    for entry in found if isinstance(found, list) else [found]:
        token = tokenizer.token_id(entry) if tokenizer and isinstance(entry, str) else entry
        if type(token) is int:
            tokens.add(token)
        elif entry is not None:
            raise TrtkitError(f"eos_token_id in {path} must be a token id or a list of them, not {found!r:.100}.")
    return tokens


class Tokenizer:
    """Reads all that it needs at once, so it does not mind what happens to the folder afterwards."""

    def __init__(self, folder: Path) -> None:
        with resolved_tokenizer(folder) as resolved:
            path, settings = resolved / TOKENIZER, read_json(resolved / RESOLVED)
            try:
                self._backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
                path = resolved / RESOLVED
                self._backend.encode_special_tokens = settings["split_special_tokens"]
                self._template_sources: dict[str, str] = dict(settings["chat_templates"])
                self._named_tokens: dict[str, Any] = dict(settings["special_tokens"])
                self.end_token_ids = frozenset(map(int, settings["end_token_ids"]))
            except Exception as error:  # the library raises nothing narrower
                raise TrtkitError(f"{path} is damaged ({error}). Copy or make its folder again.") from None
        added = self._backend.get_added_tokens_decoder()
        special = {i: token.content for i, token in added.items() if token.special}
        self.special_ids = frozenset(special)
        # Every reply of a request asks for the same stop strings, and a tokenizer may have thousands of these tokens.
        self.special_tokens_in = lru_cache(maxsize=64)(partial(_tokens_in, special))

        # Some decoders drop the space that begins a text. Decoding behind a plain word keeps it.
        self._anchor: list[int] = self._backend.encode("a", add_special_tokens=False).ids[-1:]
        self._anchor_length = len(self.decode(self._anchor))
        self._pieces: dict[int, str] = {}
        self._templates: dict[str, ChatTemplate] = {}

        # These tell how a reply is laid out. The settings can take a megabyte, and few have a response_template.
        self._response_template, self._turn_ends = None, set(self.end_token_ids)
        with suppress(OSError, ValueError):
            if b'"response_template"' in (config := (folder / TOKENIZER_CONFIG).read_bytes()):
                self._response_template = json.loads(config).get("response_template")
        with suppress(TrtkitError):  # which loading the engine reports
            self._turn_ends = end_tokens(folder, self)

    def encode(self, text: str, add_special_tokens: bool = True, max_length: int | None = None) -> list[int]:
        """A text that is far over `max_length` tokens is refused without being read to its end."""
        check_length(text, self._backend, max_length)
        return encode(text, self._backend, add_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        add_special_tokens: bool = False,
        max_length: int | None = None,
    ) -> list[int]:
        """The tokens of `render_chat`, but control tokens that a user or a tool wrote stay text."""
        template = self.chat_template(variables)
        chat = template.prepare(messages, variables, max_length)
        text = template.render(chat)
        check_length(text, self._backend, max_length)
        if (guarded := template.guarded(chat)) is None:
            return encode(text, self._backend, add_special_tokens)
        controls = template.control_tokens
        text = controls.aliased(template.render(guarded))
        check_length(text, controls.twin, max_length)
        before, after = self.added_around if add_special_tokens else ([], [])
        return before + controls.from_twin(encode(text, controls.twin, False)) + after

    @cached_property
    def added_around(self) -> tuple[list[int], list[int]]:
        """The tokens that `add_special_tokens` puts before and after a text."""
        encoding = self._backend.encode("a")
        own = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added] or [len(encoding)]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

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

    def token_id(self, spelled: str) -> int | None:
        return self._backend.token_to_id(spelled)

    def named_token_id(self, name: str) -> int | None:
        """Of "bos_token" or the like."""
        spelled = self._named_tokens.get(name)
        return self.token_id(spelled) if isinstance(spelled, str) else None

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
        template = self.chat_template(variables or {})
        return template.render(template.prepare(messages, variables or {}, None))

    def set_chat_template(self, source: str) -> None:
        """In the place of all the model's own."""
        self._templates = {"default": self._compiled("default", source)}
        self._template_sources = {"default": source}

    def reply_format(self, variables: Mapping[str, Any], with_calls: bool) -> ReplyFormat | None:
        return self.chat_template(variables).reply_format(with_calls)

    def describe_replies(self) -> str:
        """One line on how the model writes tool calls and reasoning."""
        try:
            return str(self.reply_format({"tools": True}, with_calls=True))
        except TrtkitError:  # there is no usable template, which a conversation is told
            return "Tool calls: no known format; reasoning: none"

    def chat_template(self, variables: Mapping[str, Any]) -> ChatTemplate:
        from trtkit.runtime.text.chat_template import TOOL_USE

        sources = self._template_sources
        if not sources:
            raise TrtkitError("This model has no chat template. Give it plain text, or use its instruction-tuned twin.")
        usual = TOOL_USE if variables.get("tools") and TOOL_USE in sources else "default"
        name = variables.get("chat_template") or usual
        if not (isinstance(name, str) and name in sources):
            raise TrtkitError(
                f"This model has no chat template named {name!r:.100}. "
                f'Set "chat_template" in "chat_template_kwargs" to one of: {", ".join(sorted(sources))}.'
            )
        if name not in self._templates:
            self._templates[name] = self._compiled(name, sources[name])
        return self._templates[name]

    def _compiled(self, name: str, source: str) -> ChatTemplate:
        from trtkit.runtime.text.chat_template import ChatTemplate

        return ChatTemplate(name, source, self._named_tokens, self._backend, self._response_template, self._turn_ends)


def _tokens_in(tokens: Mapping[int, str], texts: tuple[str, ...]) -> list[tuple[int, str]]:
    """The id and spelling of each token that one of the texts holds, longest first."""
    joined = "\0".join(texts)
    return sorted((entry for entry in tokens.items() if entry[1] in joined), key=lambda entry: -len(entry[1]))
