"""The requests that wait for a slot, and whose turn it is."""

from __future__ import annotations

import heapq
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import chain, count, islice

from trtkit.runtime.request import NO_SLOT, Request, RequestGroup


class WaitingQueue:
    """A line for each group. Within a line it is first come, first served, and the lines take turns."""

    def __init__(self) -> None:
        self.lines: dict[RequestGroup, OrderedDict[Request, None]] = {}  # none is empty
        self._tickets = count()

    def __contains__(self, request: Request) -> bool:
        return request in self.lines.get(request.group, ())

    def add(self, request: Request) -> None:
        request.ticket = next(self._tickets)
        self.lines.setdefault(request.group, OrderedDict())[request] = None

    def put_back(self, request: Request) -> None:
        """At the head of its line, with the ticket that it had."""
        line = self.lines.setdefault(request.group, OrderedDict())
        line[request] = None
        line.move_to_end(request, last=False)

    def discard(self, request: Request) -> None:
        if line := self.lines.get(request.group):
            line.pop(request, None)
            if not line:
                del self.lines[request.group]

    def next_up(self, group: RequestGroup) -> Iterator[Request]:
        """The first request of each line that has not started, beginning with this group's line."""
        others = (line for own, line in self.lines.items() if own is not group)
        for line in chain([self.lines[group]], others):
            yield from islice((request for request in line if request.slot == NO_SLOT), 1)

    def turns(self, held: Mapping[RequestGroup, int], passed_over: set[RequestGroup]) -> Iterator[tuple[int, Request]]:
        """Each request, with the slots that its group holds by then: the fewest first. The queue must not change.

        A line has no more turns once the caller has put its group in `passed_over`.
        """
        heap = []
        for group, line in self.lines.items():
            rest = iter(line)
            request = next(rest)
            heap.append((held.get(group, 0), group.priority, request.ticket, request, rest))
        heapq.heapify(heap)
        while heap:
            slots, _, _, request, rest = heapq.heappop(heap)
            if request.group in passed_over:
                continue
            yield slots, request
            if request.group not in passed_over and (following := next(rest, None)):
                if not following.preemptions:
                    following.ticket = next(self._tickets)  # having had its turn, the group gets in line again
                heapq.heappush(heap, (slots + 1, 0, following.ticket, following, rest))
