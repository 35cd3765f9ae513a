"""How a request wants its reply sampled."""

from __future__ import annotations

import copy
import math
import re
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.errors import TrtkitError

MAX_LOGPROBS = 20
# Dividing float32 logits by less would overflow, and sampling is greedy in all but name.
_MIN_TEMPERATURE = 1e-5
# Here sampling is already uniform. A temperature beyond float32 would turn masked logits into NaN.
_MAX_TEMPERATURE = 1e9
# The likeliest of a million tokens alone holds this much, and far less would vanish in float32.
_MIN_TOP_P = 1e-6
# Larger than any vocabulary. From here on float32, in which the GPU gets it, skips whole numbers.
_MAX_TOP_K = 2**24
_MAX_BIAS = 100  # as in OpenAI's API
_GUIDES = ("json_schema", "regex", "choices")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Applied in order: bias, penalties, temperature, top-k, top-p, min-p. A filter keeps tokens tied at its edge."""

    max_tokens: int | None = None  # None goes on to the engine's length limit; 0 only reads the prompt
    min_tokens: int = 0  # until the reply has so many, no end token, stop token or stop string ends it
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 for all
    top_p: float = 1.0  # 0 is greedy
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over the prompt and the reply
    presence_penalty: float = 0.0  # over the reply
    frequency_penalty: float = 0.0  # over the reply
    logit_bias: Mapping[int, float] | None = None  # by token id, from -100 to 100
    seed: int | None = None  # None or -1 gives other replies each time
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    prompt_logprobs: int | None = None  # the same for each token of the prompt but the first
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    n: int = 1  # replies to each prompt
    skip_special_tokens: bool = True
    json_schema: Mapping[str, Any] | None = None  # the reply is JSON that matches it, unless a limit cuts it short
    regex: str | None = None  # likewise, the whole reply matches it
    choices: Sequence[str] | None = None  # likewise, the reply is one of them

    def __post_init__(self) -> None:
        if self.top_k == -1:  # vLLM's spelling
            self._set("top_k", 0)
        if self.seed == -1:  # vLLM's and llama.cpp's
            self._set("seed", None)
        self._check("temperature", float, 0, math.inf, "0 or more", cap=_MAX_TEMPERATURE)
        self._check("top_k", int, 0, math.inf, "a whole number, 0 for all tokens", cap=_MAX_TOP_K)
        self._check("top_p", float, 0, 1, "from 0 to 1")
        self._check("min_p", float, 0, 1, "from 0 to 1")
        self._check("repetition_penalty", float, 0.01, 100, "from 0.01 to 100")
        self._check("presence_penalty", float, -100, 100, "from -100 to 100")
        self._check("frequency_penalty", float, -100, 100, "from -100 to 100")
        self._check("n", int, 1, 1024, "a whole number from 1 to 1024")
        if self.max_tokens is not None:
            self._check("max_tokens", int, 0, math.inf, "a whole number, 0 or more")
        most = math.inf if self.max_tokens is None else self.max_tokens
        self._check("min_tokens", int, 0, most, "a whole number from 0 to max_tokens")
        if self.seed is not None:
            self._check("seed", int, -math.inf, math.inf, "a whole number")
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                self._check(name, int, 0, MAX_LOGPROBS, f"a whole number from 0 to {MAX_LOGPROBS}")
        if self.temperature < _MIN_TEMPERATURE:
            self._set("temperature", 0.0)
        if self.top_p < _MIN_TOP_P:
            self._set("temperature", 0.0)
            self._set("top_p", 1.0)

        if isinstance(self.stop, str):
            self._set("stop", [self.stop])
        self._check_each("stop", lambda stop: isinstance(stop, str) and stop != "", "strings that are not empty")
        self._check_each("stop_token_ids", lambda token: isinstance(token, Integral), "a list of whole numbers")
        for name in ("ignore_eos", "skip_special_tokens"):
            if getattr(self, name) not in (True, False):
                raise TrtkitError(f"{name} must be true or false, not {reprlib.repr(getattr(self, name))}.")
        self._check_logit_bias()
        self._check_guide()

    @property
    def guide(self) -> str | None:
        """Which of `json_schema`, `regex` and `choices` the reply is held to."""
        return next((name for name in _GUIDES if getattr(self, name) is not None), None)

    @cached_property
    def bias_arrays(self) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The tokens of `logit_bias`, and their biases."""
        bias = self.logit_bias or {}
        return np.array(list(bias), np.int64), np.array(list(bias.values()), np.float32)

    @cached_property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    def for_reply(self, index: int) -> SamplingParams:
        """Each of the `n` replies has its own seed, and only the first scores the prompt."""
        if not index or (self.seed is None and self.prompt_logprobs is None):
            return self
        # Only 64 bits count, and without a sign none of them is -1.
        return self._with(seed=None if self.seed is None else (self.seed + index) % 2**64, prompt_logprobs=None)

    def ending_at(self, tokens: Collection[int]) -> SamplingParams:
        """With these as its stop tokens, which is where a sampler finds those that `min_tokens` holds back."""
        return self._with(stop_token_ids=tuple(sorted(tokens)))

    def _with(self, **valid: object) -> SamplingParams:
        """`dataclasses.replace` would check every field again, for each of thousands of replies."""
        changed = copy.copy(self)
        vars(changed).update(valid)
        return changed

    def _check_logit_bias(self) -> None:
        if not isinstance(self.logit_bias, Mapping | None):
            raise TrtkitError(f"logit_bias must map token ids to numbers, not {reprlib.repr(self.logit_bias)}.")
        checked: dict[int, float] = {}
        for key, bias in (self.logit_bias or {}).items():
            if not re.fullmatch("[0-9]{1,9}", str(key)):  # the keys of JSON are text
                raise TrtkitError(f"The keys of logit_bias must be token ids, not {reprlib.repr(key)}.")
            if not (isinstance(bias, Real) and abs(bias) <= _MAX_BIAS):
                raise TrtkitError(f"A logit_bias must be from -{_MAX_BIAS} to {_MAX_BIAS}, not {reprlib.repr(bias)}.")
            checked[int(key)] = float(bias)
        self._set("logit_bias", checked or None)

    def _check_guide(self) -> None:
        if not isinstance(self.json_schema, Mapping | None):
            raise TrtkitError(f"json_schema must be an object, not {reprlib.repr(self.json_schema)}.")
        if not isinstance(self.regex, str | None):
            raise TrtkitError(f"regex must be text, not {reprlib.repr(self.regex)}.")
        if self.choices is not None:
            if not (isinstance(self.choices, list | tuple) and self.choices):
                raise TrtkitError(f"choices must be a list of one string or more, not {reprlib.repr(self.choices)}.")
            self._check_each("choices", lambda choice: isinstance(choice, str), "a list of strings")
        given = [name for name in _GUIDES if getattr(self, name) is not None]
        if len(given) > 1:
            raise TrtkitError(f"A reply cannot be held to both {given[0]} and {given[1]}. Give one of them.")
        if given and self.ignore_eos:
            raise TrtkitError(f"A reply that is held to {given[0]} ends with its value, so it cannot have ignore_eos.")

    def _check(
        self, name: str, kind: type[int | float], low: float, high: float, wanted: str, cap: float = math.inf
    ) -> None:
        value: Any = getattr(self, name)
        is_number = isinstance(value, Real)
        in_range = is_number and low <= value <= high and abs(value) != math.inf
        if not in_range or (kind is int and value % 1):
            raise TrtkitError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")
        self._set(name, kind(min(value, cap)))

    def _check_each(self, name: str, is_valid: Callable[[object], bool], wanted: str) -> None:
        values = () if getattr(self, name) is None else getattr(self, name)
        if not (isinstance(values, Collection) and all(map(is_valid, values))):
            raise TrtkitError(f"{name} must be {wanted}, not {reprlib.repr(values)}.")
        self._set(name, tuple(values))

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
