"""Submits a call, sends its answer, and cancels it if the client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from functools import partial

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trtkit.serve.metrics import Metrics
from trtkit.serve.openai.answers import Answer, Json
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.service import Service

# The last one asks proxies such as nginx not to hold events back.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Delivery(Response):
    """Starlette notices a client that leaves only in a stream, and cleans up only a stream that has begun."""

    def __init__(self, service: Service, metrics: Metrics, answer: Answer) -> None:
        super().__init__()
        self._service, self._metrics, self._answer, self._call = service, metrics, answer, answer.call
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.submit(self._call, partial(_wake, asyncio.get_running_loop(), self._news))
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._call.streams:
                await self._stream(send)
            else:
                await self._news.wait()
                if self._call.outcome != "cancelled":
                    await self._whole()(scope, receive, send)
        finally:
            watcher.cancel()
            self._service.cancel(self._call)
            self._metrics.count(self._call)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.cancel(self._call)

    def _whole(self) -> Response:
        if self._call.error:
            return ApiError(500, self._call.error).response()
        return Response(to_json(self._answer.whole()), media_type="application/json")

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        is_over = False
        while not is_over:
            await self._news.wait()
            self._news.clear()
            is_over = self._call.outcome is not None  # read first: no piece comes after it
            body = _events(self._answer.chunks())
            if is_over:
                error = self._call.error
                body += _events([ApiError(500, error).body()] if error else self._answer.last_chunks())
                body += b"data: [DONE]\n\n"
            await send({"type": "http.response.body", "body": body, "more_body": not is_over})


def _wake(loop: asyncio.AbstractEventLoop, news: asyncio.Event) -> None:
    if not loop.is_closed():  # a call can outlast the time that a shutdown allows
        loop.call_soon_threadsafe(news.set)


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks)
