"""One description of how any model lays out a reply. Its literals are marked text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trtkit.runtime.tools.markers import Markers, split_trigger

Call = tuple[str, Mapping[str, Any]]  # a function's name and its arguments
CallWriter = Callable[[Sequence[Call]], str]


@dataclass(frozen=True)
class Span:
    open: str
    close: str


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments that are not one JSON object: `key before_value value between key before_value value`."""

    no_arguments: str  # from the name to the end of a call that has none
    before_text: str  # from a key to a string
    before_value: str  # from a key to any other value
    between: str  # from a value to the next key
    quote: str  # on both sides of a string. Without one, a string is ended only by what follows it
    bare_keys: bool  # nested objects have no quotes around their keys
    python_strings: bool  # strings may be in single quotes
    wrapper: Span | None  # may stand around a string without quotes, as CDATA does

    @property
    def raw_quote(self) -> str:
        """A quote within which nothing is escaped, such as Gemma's."""
        return "" if self.quote in ("'", '"') else self.quote


@dataclass(frozen=True)
class CallSyntax:
    """`opening name after_name arguments close`, then `separator name ...` for each further call, then `closing`."""

    opening: str
    after_name: tuple[str, ...]  # any one of them
    close: tuple[str, ...]  # likewise
    separator: str | None  # None where a turn has one call at most
    closing: str
    tags: TaggedArguments | None = None  # None for JSON
    is_compact: bool = False  # JSON has no space after a comma or colon
    sorts_keys: bool = False

    @property
    def is_bare(self) -> bool:
        """With no marker of its own, a call can only stand at the start of the answer."""
        return self.opening[0] == "{" or self.opening.startswith("[{")


@dataclass(frozen=True)
class ReplyFormat:
    """A reply is reasoning, then content, then calls, and may lack any of them."""

    markers: Markers
    reasoning: Span | None = None
    # Where content is framed, as in Harmony, `reasoning.close` ends any part that another follows.
    content: Span | None = None
    preamble: str = ""  # opens framed content that is not the last part
    calls: tuple[CallSyntax, ...] = ()  # the template's own first
    write_calls: CallWriter | None = None  # in plain text
    source: str = "chat template"

    @property
    def unanchored_calls(self) -> list[CallSyntax]:
        """Those that may begin in the middle of content."""
        return [] if self.content else [syntax for syntax in self.calls if not syntax.is_bare]

    def __str__(self) -> str:
        calls, reasoning = "no known format", self.reasoning.open if self.reasoning else "none"
        if self.calls:
            lead, trigger, _ = split_trigger(self.calls[0].opening)
            calls = f"{lead}{trigger} with {'tagged' if self.calls[0].tags else 'JSON'} arguments"
        source = f" (from the {self.source})" if self.calls or self.reasoning else ""
        return " ".join(self.markers.spelled(f"Tool calls: {calls}; reasoning: {reasoning}{source}").split())
