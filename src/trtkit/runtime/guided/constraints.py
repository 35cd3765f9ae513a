"""Gives the requests of one call their constraints."""

from __future__ import annotations

import os

from trtkit.errors import TrtkitError
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.guided.gate import GatedConstraint
from trtkit.runtime.guided.grammar import Grammar, Matchers
from trtkit.runtime.guided.reply_grammar import reply_grammar, subject_of
from trtkit.runtime.guided.worker_pool import pool_of
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.request import Request
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.runtime.tools.plan import ReplyPlan


class Constraints:
    def __init__(self, engine: BaseEngine, tokenizer: Tokenizer | None) -> None:
        engine.check_follows_grammars()
        if tokenizer is None:
            raise TrtkitError("This model has no tokenizer, so it cannot write JSON or follow a regex or choices.")
        if not hasattr(os, "fork"):
            raise TrtkitError("JSON output and tools need a system that can fork a process. On Windows, use WSL.")
        self._tokenizer, self._matchers = tokenizer, Matchers(pool_of(engine, tokenizer))
        self._last: tuple[tuple[object, ...], Grammar] | None = None

    def apply(self, requests: list[Request], params: SamplingParams, plan: ReplyPlan | None) -> None:
        """Refuses a grammar that does not compile within the limits."""
        sources = (params.json_schema, params.regex, params.choices, plan)
        if self._last is None or any(new is not old for new, old in zip(sources, self._last[0], strict=True)):
            lark = reply_grammar(params, plan, self._matchers.ends)
            self._last = (sources, self._matchers.grammar(lark, subject_of(params, plan)))
        grammar = self._last[1]  # often all prompts have the same
        for request in requests:
            request.grammar = grammar.lark
            if plan:
                request.constraint = GatedConstraint(self._matchers, grammar, request.tokens, plan, self._tokenizer)
            else:
                request.constraint = self._matchers.follow(grammar, request.tokens)
