"""What speculation learns as it goes: how often draft tokens are accepted, and what they cost."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from statistics import median

_PRIOR_TRIALS = 4.0  # a prior counts as so many
_DECAY = 0.96  # the weight that earlier trials keep at each new one
_SAMPLES = 7


class AcceptanceRates:
    """The fraction of recent draft tokens that were accepted, for each of some kinds of draft token."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._accepted = [0.0] * len(priors)
        self._proposed = [0.0] * len(priors)

    def rate(self, kind: int) -> float:
        return (self._accepted[kind] + self._priors[kind] * _PRIOR_TRIALS) / (self._proposed[kind] + _PRIOR_TRIALS)

    def note(self, kind: int, accepted: bool) -> None:
        self._accepted[kind] = self._accepted[kind] * _DECAY + accepted
        self._proposed[kind] = self._proposed[kind] * _DECAY + 1

    def fade(self, kind: int) -> None:
        """Moves back towards the prior, so that what was given up is tried again some day."""
        self._accepted[kind] *= _DECAY
        self._proposed[kind] *= _DECAY


class CostEstimate:
    """The median of recent timings, which one step that the machine held up does not move."""

    def __init__(self, prior: float, patience: int) -> None:
        self._patience = patience
        self.value = self._prior = prior
        self._samples = deque([prior] * (_SAMPLES // 2), _SAMPLES)
        self._unused = 0

    def note(self, sample: float) -> None:
        self._samples.append(sample)
        self.value, self._unused = median(self._samples), 0

    def fade(self) -> None:
        """Moves back towards the prior: a cost that keeps a thing from being tried would never be measured again."""
        self._unused += 1
        if self._unused == self._patience:
            self.note((self.value + self._prior) / 2)
