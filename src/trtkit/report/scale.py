"""Says what a KL means, by the changes that people make to a model without a thought."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trtkit.measure.divergence import figure
from trtkit.report.findings import Yardstick

BFLOAT16 = "the source in bfloat16"
TEMPERATURES = (1.05, 1.2)
_LABELS = ("Small change", "Moderate change", "Large change")  # up to each temperature, and beyond the last
_RAISING = "raising the temperature from 1 to"
_ALIKE = 2  # times the KL


class Placing(NamedTuple):
    label: str
    is_slight: bool
    sentence: str


def temperature_name(temperature: float) -> str:
    return f"the source at temperature {temperature:g}"


def placing(kl: float, yardsticks: Sequence[Yardstick]) -> Placing:
    known = {yardstick.name: yardstick.kl for yardstick in yardsticks}
    passed = [temperature for temperature in TEMPERATURES if kl > known[temperature_name(temperature)]]
    than = f"more than {_RAISING} {passed[-1]:g}" if passed else ""
    if len(passed) < len(TEMPERATURES):
        upper = f"{TEMPERATURES[len(passed)]:g}"
        than = f"{than}, but less than raising it to {upper}" if passed else f"less than {_RAISING} {upper}"
    sentence, label = f"That moves predictions {than}", _LABELS[len(passed)]
    if rounding := known.get(BFLOAT16):
        ratio = kl / rounding
        times = "less than" if ratio < 1 else f"{figure(float(f'{ratio:.2g}'))} times"
        sentence += f", and is {times} the KL of running the source in bfloat16"
        label = "As close as bfloat16" if ratio <= _ALIKE and not passed else label
    return Placing(label, not passed, f"{sentence}.")
