"""Finds the syntax of tool calls in the text of a few known ones."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from trtkit.runtime.tools.markers import ID, NAME
from trtkit.runtime.tools.reply_format import CallSyntax, CallWriter, Span, TaggedArguments

FUNCTION, OTHER_FUNCTION, CALL_ID = "f7411", "f7412", "c74130000"
KEYS = ("k7421", "k7422", "k7423")  # in sorted order
_TEXT, _NUMBER, _OTHER_TEXT = "v7431", 987432, "v7433"
_MAX_FRAME = 256  # characters around a call. More is text that the template adds after the turn
_AWKWARD_TEXT = "v7434<&\nv"


def call_syntax(write: CallWriter) -> CallSyntax | None:
    """`write` gives the marked text of a turn that has only calls, without its header and its end token."""
    arguments = dict(zip(KEYS, (_TEXT, _NUMBER, _OTHER_TEXT), strict=True))
    opening, _, rest = write([(FUNCTION, arguments)]).partition(FUNCTION)
    known = (str(part) for entry in arguments.items() for part in entry)
    found = re.fullmatch("(.*?)" + "(.*?)".join(known) + "(.*)", _general(rest), re.DOTALL)
    if not (found and opening.strip()) or CALL_ID in opening:
        return None
    after_name, before_text, after_text, before_value, between, _, to_end = found.groups()

    brace = re.search(r'\{\s*"\Z', after_name)
    is_json = brace is not None and re.fullmatch(r'": ?"', before_text) is not None
    quote = '"' if is_json else after_text.removesuffix(between)
    end_of_text = re.compile(r'"\s*\}' if is_json else re.escape(quote))

    def after_arguments(text: str) -> str:
        return text[end.end() :] if (end := end_of_text.match(text)) else text

    close, separator, closing = after_arguments(to_end), None, ""
    two_calls = write([(FUNCTION, {KEYS[0]: _TEXT}), (OTHER_FUNCTION, {KEYS[0]: _OTHER_TEXT})])
    to_next, has_second, _ = two_calls.partition(_TEXT)[2].partition(OTHER_FUNCTION)
    if has_second:
        to_next = after_arguments(_general(to_next))
        shared = shared_length(close, to_next)
        close, separator, closing = close[:shared], to_next[shared:], close[shared:]

    tags = None
    if brace and is_json:
        after_name = after_name[: brace.start()]
    else:
        no_arguments = _general(write([(FUNCTION, {})]).partition(FUNCTION)[2]).removesuffix(closing)
        nested = write([(FUNCTION, {KEYS[0]: {KEYS[1]: _TEXT}, KEYS[2]: [{KEYS[1]: _TEXT}]})])
        is_python = quote == "'" or f"'{KEYS[1]}'" in nested
        awkward = write([(FUNCTION, {KEYS[0]: _AWKWARD_TEXT, KEYS[1]: _NUMBER})])
        around = f"{KEYS[0]}{re.escape(before_text)}(.+){_AWKWARD_TEXT}(.+){re.escape(after_text)}{KEYS[1]}"
        wrapper = Span(*wrapped.groups()) if (wrapped := re.search(around, awkward)) else None
        bare_keys = f"{{{KEYS[1]}:" in nested
        tags = TaggedArguments(no_arguments, before_text, before_value, between, quote, bare_keys, is_python, wrapper)
        is_quoted_alike = not quote or before_text == before_value + quote
        if not (is_quoted_alike and no_arguments and before_value and between.strip() and close.strip()):
            return None
    if not after_name or len(opening + close + closing) > _MAX_FRAME:
        return None
    backwards = write([(FUNCTION, {KEYS[1]: _TEXT, KEYS[0]: _TEXT})])
    # Mistral's templates write an id, which its models may leave out.
    closes = tuple(dict.fromkeys([re.sub(f', ?"id": ?"{ID}"', "", close), close]))
    return CallSyntax(
        opening.lstrip(),
        (after_name,),
        closes,
        separator or None,
        closing,
        tags,
        is_compact=" " not in before_value,
        sorts_keys=backwards.find(KEYS[0]) < backwards.find(KEYS[1]),
    )


def shared_length(first: Sequence[str], second: Sequence[str]) -> int:
    """Of the start that both have."""
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _general(text: str) -> str:
    return text.replace(FUNCTION, NAME).replace(CALL_ID, ID)
