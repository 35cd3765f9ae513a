"""Times engines in turns, so that a machine whose speed drifts favours none of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from statistics import median

from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.speed import Speed, measure_speed
from trtkit.progress import counted
from trtkit.report.findings import Rates
from trtkit.runtime.params import SamplingParams

TIMED_PROMPT, TIMED_REPLY = 128, 32
ROUNDS = 3
MAX_SPREAD = 0.25  # between the fastest round and the slowest, over the median


def interleaved_rates(openers: Sequence[Callable[[], LLM]]) -> list[Rates | None]:
    """Each is opened anew for its turn, so that memory holds one."""
    params = SamplingParams(max_tokens=TIMED_REPLY, temperature=0, ignore_eos=True)
    rounds: list[list[Speed]] = [[] for _ in openers]
    turns = product(range(ROUNDS), zip(openers, rounds, strict=True))
    for _, (opener, own) in counted(turns, "Timing each model in turn", ROUNDS * len(openers)):
        with suppress(TrtkitError), opener() as llm:  # it is too short, or so damaged that its replies have failed too
            own.append(measure_speed(llm.engine, llm.spec.vocab_size, 1, TIMED_PROMPT, params, runs=1))
    timed = {index: own for index, own in enumerate(rounds) if len(own) == ROUNDS}
    prefill = steady([[x.prefill_tokens_per_s for x in own] for own in timed.values()])
    decode = steady([[x.decode_tokens_per_s for x in own] for own in timed.values()])
    rates = dict(zip(timed, map(Rates, prefill, decode), strict=True))
    return [rates.get(index) for index in range(len(openers))]


def steady(models: Sequence[Sequence[float]]) -> list[float | None]:
    """The median of each model's rounds. If those of any differ much, the machine was busy, and none counts."""
    is_steady = all(max(rates) - min(rates) <= MAX_SPREAD * median(rates) for rates in models)
    return [median(rates) if is_steady else None for rates in models]
