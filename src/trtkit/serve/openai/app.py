"""The routes, and the checks that come before them."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from typing import Any, TypeVar

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.runtime.text.prompts import ChatOptionError
from trtkit.serve.metrics import SECONDS_BUCKETS, Kind, Metrics
from trtkit.serve.openai.answers import Answer
from trtkit.serve.openai.bodies import Body
from trtkit.serve.openai.chat import ChatBody
from trtkit.serve.openai.completions import CompletionBody
from trtkit.serve.openai.delivery import Delivery
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.openai.json_text import Json
from trtkit.serve.openai.origins import with_origins
from trtkit.serve.openai.request_log import RequestLog, record_of
from trtkit.serve.openai.responses.body import ResponseBody
from trtkit.serve.openai.responses.items import STATELESS
from trtkit.serve.openai.strict import SomeBody
from trtkit.serve.openai.tokenization import DetokenizeBody, Tokenization, TokenizeBody
from trtkit.serve.service import Overloaded, Service

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class ApiSettings:
    name: str  # of the model, for clients
    api_keys: tuple[str, ...]  # none lets everyone in
    max_body_bytes: int
    share_prefixes: bool
    allowed_origins: tuple[str, ...] = ()
    log_requests: bool = True
    sampling_defaults: Mapping[str, Any] = field(default_factory=dict)  # for requests that are silent


def make_app(service: Service, settings: ApiSettings) -> ASGIApp:
    api = _Api(service, settings)
    app = FastAPI(openapi_url=None)
    app.add_route("/v1/chat/completions", api.chat, ["POST"])
    app.add_route("/v1/completions", api.complete, ["POST"])
    app.add_route("/v1/responses", api.respond, ["POST"])
    app.add_route("/v1/responses/{stored:path}", api.stored_response, ["GET", "POST", "DELETE"])
    app.add_route("/tokenize", api.tokenize, ["POST"])
    app.add_route("/detokenize", api.detokenize, ["POST"])
    app.add_route("/v1/models", api.models)
    app.add_route("/v1/models/{name:path}", api.model)
    app.add_route("/metrics", api.metrics)
    app.add_route("/health", api.health)
    for kind in (TrtkitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, api.refuse)
    # Around the whole app, so that even the answer to a crash has an id and can be read by a page.
    return RequestLog(with_origins(app, settings.allowed_origins), settings.log_requests)


class _Api:
    def __init__(self, service: Service, settings: ApiSettings) -> None:
        assert service.tokenizer
        self._service, self._tokenizer, self._settings = service, service.tokenizer, settings
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._metrics = Metrics(service, self._make_metric)
        self._tokenization = Tokenization(service.engine, service.tokenizer)
        base: Json = {
            "id": settings.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "trtkit",
            "max_model_len": service.engine.max_length,
        }
        adapters = {name: base | {"id": name, "parent": settings.name} for name in service.engine.lora_ids}
        self._cards = {settings.name: base, **adapters}

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody)

    async def respond(self, request: Request) -> Response:
        return await self._generate(request, ResponseBody)

    async def stored_response(self, request: Request) -> Response:
        self._check_key(request)
        raise ApiError(404, f"Only POST /v1/responses is served. {STATELESS}")

    async def tokenize(self, request: Request) -> Response:
        return await self._convert(request, TokenizeBody, self._tokenization.tokenize)

    async def detokenize(self, request: Request) -> Response:
        return await self._convert(request, DetokenizeBody, self._tokenization.detokenize)

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return JSONResponse({"object": "list", "data": list(self._cards.values())})

    async def model(self, request: Request) -> Response:
        self._check_key(request)
        return JSONResponse(self._card(request.path_params["name"]))

    async def metrics(self, request: Request) -> Response:
        self._check_key(request)
        self._metrics.refresh_gauges()
        return Response(prometheus.generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    async def health(self, request: Request) -> Response:
        if self._service.failure:
            return ApiError(503, "The engine has failed. The server's log has the cause.").response()
        return JSONResponse({"status": "ok"})

    async def refuse(self, request: Request, error: Exception) -> Response:
        refusal = _as_api_error(error)
        if request.method == "POST" and refusal.status < 500:
            self._metrics.count_refusal()
        return refusal.response()

    async def _generate(self, request: Request, kind: type[Body]) -> Response:
        key = self._check_key(request)
        # A proxy's word tells its clients apart. It adds to the address and never replaces it, as anyone can send it.
        caller = key or (request.client and request.client.host, request.headers.getlist("x-forwarded-for"))
        answer = await self._with_body(request, kind, partial(self._prepare, caller))
        record_of(request.scope).call = answer.call
        return Delivery(self._service, self._metrics, answer)

    def _prepare(self, caller: object, body: Body) -> Answer:
        params, salt = body.sampling_params(self._settings.sampling_defaults), self._cache_salt(caller, body)
        model, prompts = body.model or self._settings.name, body.prompts()
        if model != self._settings.name:
            prompts = [prompt | {"lora": model} for prompt in prompts]
        try:
            call = self._service.prepare(prompts, params, body.stream, salt, body.priority)
        except ContextLengthError as error:
            # OpenAI's code, and its opening words, by which LiteLLM knows this error.
            message = f"This model's maximum context length is {self._service.engine.max_length} tokens. {error}"
            raise ApiError(400, message, param=body.prompt_field, code="context_length_exceeded") from None
        return body.answer(call, model, self._tokenizer, params)

    async def _convert(self, request: Request, kind: type[SomeBody], convert: Callable[[SomeBody], Json]) -> Response:
        self._check_key(request)
        text = await self._with_body(request, kind, lambda body: to_json(convert(body)))
        return Response(text, media_type="application/json")

    async def _with_body(self, request: Request, kind: type[SomeBody], work: Callable[[SomeBody], _Result]) -> _Result:
        """In a thread, since a long prompt or a large schema must not hold up the streams of others."""
        text, record = await self._read(request), record_of(request.scope)

        def parse_and_work() -> _Result:
            body = kind.parse(text)
            record.given_id = record.given_id or body.request_id
            record.model = self._card(body.model)["id"]
            return work(body)

        return await asyncio.get_running_loop().run_in_executor(self._service.threads_for(len(text)), parse_and_work)

    def _cache_salt(self, caller: object, body: Body) -> str:
        """Whoever shares KV blocks with a request can guess its prompt, from `cached_tokens` or from the delay."""
        identity = (caller, body.user, body.safety_identifier, body.prompt_cache_key)
        return sha256(json.dumps([body.cache_salt, self._settings.share_prefixes or identity]).encode()).hexdigest()

    async def _read(self, request: Request) -> bytearray:
        text = bytearray()
        self._check_size(int(request.headers.get("content-length", 0)))
        async for part in request.stream():
            text += part
            self._check_size(len(text))
        return text

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise ApiError(413, f"The body is over this server's limit of {limit:,} bytes (--max-body-bytes).")

    def _check_key(self, request: Request) -> str | None:
        """Returns the key that was given, where the server asks for one."""
        if not self._settings.api_keys:
            return None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [
            key for key in self._settings.api_keys if secrets.compare_digest(given.encode("latin-1"), key.encode())
        ]
        if scheme.lower() != "bearer" or not matches:
            raise ApiError(401, "Give this server's key as 'Authorization: Bearer KEY'.", code="invalid_api_key")
        return matches[0]

    def _card(self, name: str | None) -> Json:
        if card := self._cards.get(name or self._settings.name):
            return card
        message = f"This server has the model {' and '.join(map(repr, self._cards))}, not {name!r:.100}."
        raise ApiError(404, message, param="model", code="model_not_found")

    def _make_metric(self, kind: Kind, name: str, description: str) -> Callable[[float], None]:
        if kind == "counter":
            return prometheus.Counter(name, description, registry=self._registry).inc
        if kind == "gauge":
            return prometheus.Gauge(name, description, registry=self._registry).set
        return prometheus.Histogram(name, description, registry=self._registry, buckets=SECONDS_BUCKETS).observe


def _as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case Overloaded():
            return ApiError(429, str(error), code="queue_full")
        case ChatOptionError():
            return ApiError(400, str(error), param=error.option, code="unsupported_value")
        case TrtkitError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.")
        case ClientDisconnect():
            return ApiError(400, "The body was cut short.")
    return ApiError(500, "The server failed. Its log has the cause.")
