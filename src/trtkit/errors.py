"""The one error that users are meant to see, and the refusals that lead to it."""

from dataclasses import dataclass


class TrtkitError(Exception):
    """Bad input or an unfit machine. The message names the cause and, where there is one, the remedy."""


class ContextLengthError(TrtkitError):
    """A prompt leaves no room for a reply. Clients of the servers act on this, for one by shortening their history."""


class AccuracyError(TrtkitError):
    """No quantization meets the limit that was asked for."""


@dataclass(frozen=True)
class Unsupported:
    """Why something cannot be done. It is a value, since `auto`, `inspect` and `doctor` go on after one.

    Both parts are clauses, without a full stop.
    """

    cause: str
    remedy: str | None = None

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}" if self.remedy else self.cause

    def error(self, advice: str = "") -> TrtkitError:
        """`advice` is whole sentences, which follow."""
        return TrtkitError(f"{self.sentence} {advice}".rstrip())

    @property
    def sentence(self) -> str:
        text = str(self)
        return f"{text[0].upper()}{text[1:]}."


def install_extra(extra: str) -> str:
    """By path, since a package index may have someone else's project under this name."""
    return f"in trtkit's folder, run pip install '.[{extra}]'"
