"""Which draft tokens are worth their rows in a step. Costs are in plain steps of the same requests."""

from __future__ import annotations

from trtkit.kernels.batch import MAX_TENTATIVE_TOKENS
from trtkit.runtime.kv_cache.manager import KVCacheManager
from trtkit.runtime.request import Request
from trtkit.runtime.scheduler import SchedulerOutput

MAX_DRAFT_TOKENS = MAX_TENTATIVE_TOKENS - 1  # for a request in a step
_MARGIN = 1.15  # by which a draft token must promise to repay its cost, as both are only estimates


class DraftPlan:
    """The draft tokens of one step, with the tokens that it should yield and what it should cost."""

    def __init__(self, step: SchedulerOutput, kv_cache: KVCacheManager, row_cost: float) -> None:
        self.draft_tokens: dict[Request, list[int]] = {}
        self.row_cost = row_cost
        self.rows = 0
        self._tokens, self._cost = float(step.decoding), 1.0
        self._budget, self._kv_cache = step.budget, kv_cache

    def pays(self, tokens: float, cost: float) -> bool:
        """Whether so many more expected tokens, at that cost, raise the tokens that the step yields for its time."""
        return tokens * self._cost > _MARGIN * cost * self._tokens

    def spend(self, cost: float) -> None:
        self._cost += cost

    def has_room(self, request: Request) -> bool:
        count = len(self.draft_tokens.get(request, ())) + 1
        length = len(request.tokens) + count
        if count > MAX_DRAFT_TOKENS or length >= request.max_length or self.rows == self._budget:
            return False
        return self._kv_cache.allocate_slots(request, length) == length

    def add(self, request: Request, token: int, chance: float) -> bool:
        """Takes a request's next draft token, if it pays and fits. `chance` is that of its being accepted."""
        if not (self.pays(chance, self.row_cost) and self.has_room(request)):
            return False
        self.draft_tokens.setdefault(request, []).append(token)
        self.rows += 1
        self._tokens += chance
        self._cost += self.row_cost
        return True
