"""How a request wants its reply drawn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Applied in this order: penalties, temperature, top-k, top-p, min-p. A filter keeps tokens tied at its edge."""

    max_tokens: int | None = None
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 for all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # over the prompt and the reply
    presence_penalty: float = 0.0  # over the reply
    frequency_penalty: float = 0.0  # over the reply
    seed: int | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0
