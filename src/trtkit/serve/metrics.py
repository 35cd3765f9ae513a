"""What both servers measure. Each brings its own way to publish a number."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Literal

from trtkit.serve.call import ClientCall
from trtkit.serve.service import Service

Kind = Literal["counter", "gauge", "histogram"]
# Makes a metric from its kind, name and description, and returns the function that adds to, sets or observes it.
MakeMetric = Callable[[Kind, str, str], Callable[[float], object]]

SECONDS_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
_METRICS: dict[str, tuple[Kind, str]] = {
    "requests_finished_total": ("counter", "Requests that were answered in full."),
    "requests_cancelled_total": ("counter", "Requests whose client left."),
    "requests_failed_total": ("counter", "Requests that the engine could not finish."),
    "requests_refused_total": ("counter", "Requests that were invalid, went past a limit, or found the queue full."),
    "prompt_tokens_total": ("counter", "Prompt tokens of the requests that have ended."),
    "cached_prompt_tokens_total": ("counter", "Of those, the tokens that were reused from the KV cache."),
    "generated_tokens_total": ("counter", "Generated tokens of the requests that have ended."),
    "time_to_first_token_seconds": ("histogram", "From a request's arrival to its first token."),
    "request_duration_seconds": ("histogram", "From a finished request's arrival to its end."),
    "replies_running": ("gauge", "Replies that have begun."),
    "replies_waiting": ("gauge", "Replies that wait for their first token."),
    "kv_blocks_used": ("gauge", "KV blocks that requests hold."),
    "kv_blocks_total": ("gauge", "The size of the KV cache, in blocks."),
}


class Metrics:
    def __init__(self, service: Service, make: MakeMetric) -> None:
        self._service = service
        has_blocks = service.load().kv_blocks_total is not None
        self._update = {
            name: make(kind, f"trtkit_{name}", description)
            for name, (kind, description) in _METRICS.items()
            if has_blocks or not name.startswith("kv_")
        }

    def count_refusal(self) -> None:
        self._update["requests_refused_total"](1)

    def count(self, call: ClientCall) -> None:
        """Once for each call that was submitted, when it is over or its client has left."""
        update = self._update
        update["prompt_tokens_total"](call.prompt_tokens)
        update["cached_prompt_tokens_total"](call.cached_tokens)
        update["generated_tokens_total"](call.generated_tokens)
        if call.first_token:
            update["time_to_first_token_seconds"](call.first_token - call.arrival)
        if call.outcome == "finished":
            update["request_duration_seconds"](time.monotonic() - call.arrival)
        update[f"requests_{call.outcome or 'cancelled'}_total"](1)

    def refresh_gauges(self) -> None:
        load = self._service.load()
        self._update["replies_running"](load.running)
        self._update["replies_waiting"](load.waiting)
        if load.kv_blocks_used is not None and load.kv_blocks_total is not None:
            self._update["kv_blocks_used"](load.kv_blocks_used)
            self._update["kv_blocks_total"](load.kv_blocks_total)
