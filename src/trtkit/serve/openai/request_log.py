"""Gives each request an id, and a line in the log that holds none of its text."""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtkit.progress import note
from trtkit.serve.call import ClientCall

ID_HEADER = "x-request-id"
_RECORD = "trtkit.record"  # its key in a request's scope
_POLLED = ("/health", "/metrics")  # every few seconds, so they are logged only when they fail
_MAX_CHARACTERS = 128  # of a client's id or path


@dataclass
class Record:
    given_id: str | None  # by the client, in the header or else in the body
    status: int | None = None
    model: str | None = None
    call: ClientCall | None = None
    _id: str | None = None

    @property
    def id(self) -> str:
        self._id = self._id or (_as_word(self.given_id) if self.given_id else f"req_{secrets.token_hex(12)}")
        return self._id


def record_of(scope: Scope) -> Record:
    record: Record = scope[_RECORD]
    return record


class RequestLog:
    def __init__(self, app: ASGIApp, writes_lines: bool) -> None:
        self._app, self._writes_lines = app, writes_lines

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope[_RECORD] = Record(Headers(scope=scope).get(ID_HEADER))
        arrival = time.monotonic()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message["headers"], (ID_HEADER.encode(), record.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._writes_lines and not (record.status == 200 and scope["path"] in _POLLED):
                with suppress(OSError):  # a full disk or a closed pipe is no reason to stop serving
                    note(_line(scope, record, arrival))


def _line(scope: Scope, record: Record, arrival: float) -> str:
    client = scope["client"][0] if scope.get("client") else "-"
    words = [time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), record.id, client, scope["method"]]
    words += [_as_word(scope["path"]), str(record.status or "-"), f"seconds={time.monotonic() - arrival:.3f}"]
    if record.model:
        words.append(f"model={_as_word(record.model)}")
    if (call := record.call) and record.status != 429:
        words += [f"outcome={call.outcome or 'cancelled'}", f"prompt_tokens={call.prompt_tokens}"]
        words += [f"cached_tokens={call.cached_tokens}", f"generated_tokens={call.generated_tokens}"]
        if call.first_token:
            words.append(f"first_token_seconds={call.first_token - arrival:.3f}")
    return " ".join(words)


def _as_word(text: str) -> str:
    """Printable ASCII without spaces, which can end neither a header nor a line."""
    return quote(text[:_MAX_CHARACTERS], safe="/:@+=", errors="replace")
