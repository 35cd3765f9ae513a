"""A reply as a list of output items, and the events that build that list."""

from __future__ import annotations

import secrets
import time
from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import ClassVar

from pydantic_core import to_json

from trtkit.runtime.outputs import ReplyFinishReason, ToolCall
from trtkit.serve.call import ClientCall
from trtkit.serve.openai.answers import Answer
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.json_text import Json, obfuscated

Event = tuple[str, Json]  # its type without "response.", and its own fields


class _Item:
    """Its text grows by deltas. The events that it makes lack the fields that say which item they are about."""

    id_prefix: ClassVar[str]

    def __init__(self) -> None:
        self.id, self.status = f"{self.id_prefix}_{secrets.token_hex(12)}", "in_progress"
        self.texts: list[str] = []

    def fields(self) -> Json:
        raise NotImplementedError

    def begin(self) -> list[Event]:
        return []

    def delta(self, text: str) -> Event:
        raise NotImplementedError

    def end(self) -> list[Event]:
        raise NotImplementedError

    def as_json(self) -> Json:
        return {"id": self.id, "status": self.status, **self.fields()}


class _TextItem(_Item):
    """It has one content part."""

    part_type: ClassVar[str]
    part_fields: ClassVar[Json] = {}
    event_fields: ClassVar[Json] = {"content_index": 0}

    def begin(self) -> list[Event]:
        return [("content_part.added", {"content_index": 0, "part": self._part()})]

    def delta(self, text: str) -> Event:
        return f"{self.part_type}.delta", {**self.event_fields, "delta": text}

    def end(self) -> list[Event]:
        part = self._part()
        return [
            (f"{self.part_type}.done", {**self.event_fields, "text": part["text"]}),
            ("content_part.done", {"content_index": 0, "part": part}),
        ]

    def _part(self) -> Json:
        return {"type": self.part_type, "text": "".join(self.texts), **self.part_fields}

    def _content(self) -> list[Json]:
        return [] if self.status == "in_progress" else [self._part()]


class _Reasoning(_TextItem):
    id_prefix, part_type = "rs", "reasoning_text"

    def fields(self) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content()}


class _Message(_TextItem):
    id_prefix, part_type = "msg", "output_text"
    part_fields: ClassVar[Json] = {"annotations": [], "logprobs": []}
    event_fields: ClassVar[Json] = {"content_index": 0, "logprobs": []}

    def fields(self) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content()}


class _FunctionCall(_Item):
    id_prefix = "fc"

    def __init__(self, call: ToolCall) -> None:
        super().__init__()
        self._call = call

    def fields(self) -> Json:
        call = self._call
        return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": "".join(self.texts)}

    def delta(self, text: str) -> Event:
        return "function_call_arguments.delta", {"delta": text}

    def end(self) -> list[Event]:
        return [("function_call_arguments.done", {"name": self._call.name, "arguments": "".join(self.texts)})]


class ResponseAnswer(Answer):
    """One item is open at a time. A whole answer is what its stream's last event would hold."""

    def __init__(self, call: ClientCall, settings: Json, obfuscates: bool) -> None:
        self.call, self._obfuscates = call, obfuscates
        self._head = {"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())}
        self._head |= settings
        self._items: list[_Item] = []
        self._open: _Item | None = None
        self._has_begun = False
        self._finish_reason: ReplyFinishReason | None = None
        self._numbers = count()

    def whole(self) -> Iterator[bytes]:
        deque(self._gains(), maxlen=0)
        *_, (_, last) = self._ending(None)
        yield to_json(last["response"])

    def events(self) -> Iterator[bytes]:
        return map(self._framed, self._gains())

    def last_events(self, error: ApiError | None) -> Iterator[bytes]:
        return map(self._framed, self._ending(error))

    def _gains(self) -> Iterator[Event]:
        if not self._has_begun:
            self._has_begun = True
            yield from ((kind, {"response": self._response("in_progress")}) for kind in ("created", "in_progress"))
        for piece in self.call.take():
            self._finish_reason = piece.finish_reason
            calls = piece.tool_calls()
            if calls and calls[0].index not in piece.new_calls:
                yield from self._append_call(calls.pop(0))
            for kind, text in ((_Reasoning, "".join(piece.reasoning)), (_Message, piece.text)):
                if text and not isinstance(self._open, kind):
                    yield from self._begin(kind())
                yield from self._append(text)
            for call in calls:
                yield from self._begin(_FunctionCall(call))
                yield from self._append_call(call)

    def _ending(self, error: ApiError | None) -> Iterator[Event]:
        # A call that is still open was cut short, if not by the length limit then by a stop string.
        is_cut = self._finish_reason == "length" or isinstance(self._open, _FunctionCall)
        status = "failed" if error else "incomplete" if is_cut else "completed"
        if status == "completed" and all(isinstance(item, _Reasoning) for item in self._items):
            yield from self._begin(_Message())  # clients look for an answer, even an empty one
        yield from self._end("completed" if status == "completed" else "incomplete")
        response = self._response(status) | {"usage": self._usage()}
        if error:
            code = "invalid_prompt" if error.status == 400 else "server_error"
            response["error"] = {"code": code, "message": str(error)}
        elif self._finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield status, {"response": response}

    def _begin(self, item: _Item) -> Iterator[Event]:
        yield from self._end("incomplete" if isinstance(self._open, _FunctionCall) else "completed")
        self._open = item
        self._items.append(item)
        yield "output_item.added", {"output_index": len(self._items) - 1, "item": item.as_json()}
        yield from map(self._placed, item.begin())

    def _append(self, text: str) -> Iterator[Event]:
        if text and self._open:
            self._open.texts.append(text)
            yield self._placed(self._open.delta(text))

    def _append_call(self, call: ToolCall) -> Iterator[Event]:
        yield from self._append(call.arguments)
        if call.finished:
            yield from self._end("completed")

    def _end(self, status: str) -> Iterator[Event]:
        if item := self._open:
            self._open, item.status = None, status
            yield from map(self._placed, item.end())
            yield "output_item.done", {"output_index": len(self._items) - 1, "item": item.as_json()}

    def _placed(self, event: Event) -> Event:
        return event[0], {"item_id": self._items[-1].id, "output_index": len(self._items) - 1, **event[1]}

    def _response(self, status: str) -> Json:
        output = [item.as_json() for item in self._items]
        return self._head | {"status": status, "output": output, "error": None, "incomplete_details": None}

    def _usage(self) -> Json:
        call = self.call
        return {
            "input_tokens": call.prompt_tokens,
            "input_tokens_details": {"cached_tokens": call.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": call.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": call.reasoning_tokens},
            "total_tokens": call.prompt_tokens + call.generated_tokens,
        }

    def _framed(self, event: Event) -> bytes:
        kind = f"response.{event[0]}"
        fields = {"type": kind, "sequence_number": next(self._numbers), **event[1]}
        data = obfuscated(fields) if self._obfuscates and "delta" in fields else to_json(fields)
        return b"event: %b\ndata: %b\n\n" % (kind.encode(), data)
