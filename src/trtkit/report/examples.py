"""Divergence as text that a person can judge: the positions that moved most, and replies side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.llm import LLM
from trtkit.measure.corpus import Windows
from trtkit.report.findings import Choice, Moved, ReplyPair
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.text.tokenizer import Tokenizer

_MOVED = 6
_CONTEXT_TOKENS = 24
_REPLY_TOKENS = 48


def most_moved(positions: NDArray[Any], windows: Windows, tokenizer: Tokenizer | None) -> list[Moved]:
    """`positions` are of `divergence.POSITION`."""
    moved = []
    for found in positions[np.argsort(-positions["kl"], kind="stable")[:_MOVED]]:
        window, at = int(found["window"]), int(found["position"])
        tokens = windows[window]
        reference, candidate = (
            Choice(_spell([int(token)], tokenizer), float(probability))
            for token, probability in zip(found["choice"], found["choice_probability"], strict=True)
        )
        context = _spell(tokens[max(at + 1 - _CONTEXT_TOKENS, 0) : at + 1], tokenizer)
        following = _spell([tokens[at + 1]], tokenizer)
        moved.append(Moved(window, at, float(found["kl"]), context, following, reference, candidate))
    return moved


def without_text(moved: Moved) -> Moved:
    """The expected tokens go too: more often than not they are the text's own."""
    reference, candidate = (replace(choice, token=None) for choice in (moved.reference, moved.candidate))
    return replace(moved, context=None, next_token=None, reference=reference, candidate=candidate)


def greedy_replies(llm: LLM, prompts: Windows) -> Windows:
    results = llm.generate(prompts, SamplingParams(max_tokens=_REPLY_TOKENS, temperature=0))
    return [result.outputs[0].token_ids for result in results]


def side_by_side(
    prompt: list[int], reference: list[int], candidate: list[int], tokenizer: Tokenizer | None
) -> ReplyPair:
    pairs = enumerate(zip(reference, candidate, strict=False))
    same = next((at for at, (first, second) in pairs if first != second), None)
    expected, found = (
        [] if same is None else [_spell(reply[same : same + 1], tokenizer), _spell(reply[same + 1 :], tokenizer)]
        for reply in (reference, candidate)
    )
    return ReplyPair(_spell(prompt, tokenizer), _spell(candidate[:same], tokenizer), expected, found)


def _spell(tokens: Sequence[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(tokens, continues=True) if tokenizer else "".join(f" {token}" for token in tokens)
