"""The patterns by which a quantization config names modules."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable

import regex

from trtkit.errors import TrtkitError

_SECONDS = 1.0  # for one name: a config's expression may backtrack for ever


class Patterns:
    """Globs match a whole name, and regular expressions its start."""

    def __init__(self, owner: str, globs: Iterable[str] = (), expressions: Iterable[str] = ()) -> None:
        globs = list(globs)
        self._owner = owner
        # A config may list every expert of a model, so plain names are only looked up.
        self._names = {glob for glob in globs if "*" not in glob}
        wild = [fnmatch.translate(glob) for glob in globs if "*" in glob]
        try:
            self._expressions = [regex.compile(expression) for expression in (*wild, *expressions)]
        except (regex.error, RecursionError) as error:
            raise TrtkitError(f"The quantization config of {owner} has a bad regular expression: {error}.") from None

    def match(self, module: str) -> bool:
        try:
            return module in self._names or any(x.match(module, timeout=_SECONDS) for x in self._expressions)
        except TimeoutError:
            raise TrtkitError(
                f"A regular expression in the quantization config of {self._owner} takes too long on {module}."
            ) from None


def by_steps(owner: str, names: Iterable[str]) -> Patterns:
    """As transformers' `modules_to_not_convert` is meant: whole steps of a module's path, anywhere in it."""
    steps = (regex.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
    return Patterns(owner, expressions=[rf"(.*\.)?(?:{either})(\.|$)"] if (either := "|".join(steps)) else [])
