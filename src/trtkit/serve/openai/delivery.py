"""Submits a call, sends its answer, and cancels it if the client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from functools import partial
from itertools import chain

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from trtkit.serve.metrics import Metrics
from trtkit.serve.openai.answers import Answer
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.service import Service

# The last one asks proxies such as nginx not to hold events back.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_SLICE_BYTES = 2**16  # a few milliseconds of work, after which other clients get their turn


class Delivery(Response):
    """Starlette notices a client that leaves only in a stream, and cleans up only a stream that has begun."""

    def __init__(self, service: Service, metrics: Metrics, answer: Answer) -> None:
        super().__init__()
        self._service, self._metrics, self._answer, self._call = service, metrics, answer, answer.call
        self._news = asyncio.Event()
        self._has_left = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.submit(self._call, partial(_wake, asyncio.get_running_loop(), self._news))
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self._call.streams:
                await self._stream(send)
            else:
                await self._whole(scope, receive, send)
        finally:
            watcher.cancel()
            self._service.cancel(self._call)
            self._metrics.count(self._call)

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._has_left = True
        self._service.cancel(self._call)

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._news.wait()
        if self._call.error:
            await self._error().response()(scope, receive, send)
        elif self._call.outcome == "finished":
            parts = self._answer.whole()
            first = _slice(parts)
            length = [(b"content-length", b"%d" % len(first))] if len(first) < _SLICE_BYTES else []
            headers = [(b"content-type", b"application/json"), *length]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send(send, chain([first], parts), is_last=True)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        is_over = False
        while not is_over:
            await self._news.wait()
            self._news.clear()
            is_over = self._call.outcome is not None  # read first: no piece comes after it
            last_events = self._answer.last_events(self._error() if self._call.error else None) if is_over else ()
            await self._send(send, chain(self._answer.events(), last_events), is_over)

    def _error(self) -> ApiError:
        return ApiError(400 if self._call.outcome == "refused" else 500, str(self._call.error))

    async def _send(self, send: Send, parts: Iterator[bytes], is_last: bool) -> None:
        """`send` waits for a client that is behind, so no more than a slice or two are ever held as text."""
        while not self._has_left:
            body = _slice(parts)
            is_all = len(body) < _SLICE_BYTES
            await send({"type": "http.response.body", "body": body, "more_body": not (is_all and is_last)})
            if is_all:
                return
            await asyncio.sleep(0)


def _wake(loop: asyncio.AbstractEventLoop, news: asyncio.Event) -> None:
    if not loop.is_closed():  # a call can outlast the time that a shutdown allows
        loop.call_soon_threadsafe(news.set)


def _slice(parts: Iterator[bytes]) -> bytes:
    """Shorter than `_SLICE_BYTES` only if no part is left."""
    body = bytearray()
    for part in parts:
        body += part
        if len(body) >= _SLICE_BYTES:
            break
    return bytes(body)
