"""The routes, and the checks that come before them."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.serve.metrics import SECONDS_BUCKETS, Kind, Metrics
from trtkit.serve.openai.answers import Answer, ChatAnswer, CompletionAnswer, Json
from trtkit.serve.openai.bodies import Body, ChatBody, CompletionBody
from trtkit.serve.openai.delivery import Delivery
from trtkit.serve.openai.errors import ApiError
from trtkit.serve.service import Overloaded, Service


@dataclass(frozen=True)
class ApiSettings:
    name: str  # of the model, for clients
    api_keys: tuple[str, ...]  # none lets everyone in
    max_body_bytes: int
    share_prefixes: bool


def make_app(service: Service, settings: ApiSettings) -> FastAPI:
    api = _Api(service, settings)
    app = FastAPI(openapi_url=None)
    app.add_route("/v1/chat/completions", api.chat, ["POST"])
    app.add_route("/v1/completions", api.complete, ["POST"])
    app.add_route("/v1/models", api.models)
    app.add_route("/v1/models/{name:path}", api.model)
    app.add_route("/metrics", api.metrics)
    app.add_route("/health", api.health)
    for kind in (TrtkitError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, api.refuse)
    return app


class _Api:
    def __init__(self, service: Service, settings: ApiSettings) -> None:
        assert service.tokenizer
        self._service, self._tokenizer, self._settings = service, service.tokenizer, settings
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._metrics = Metrics(service, self._make_metric)
        self._card: Json = {
            "id": settings.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "trtkit",
            "max_model_len": service.engine.max_length,
        }

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatAnswer)

    async def complete(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionAnswer)

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._check_key(request)
        self._check_name(request.path_params["name"])
        return JSONResponse(self._card)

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

    async def _generate(self, request: Request, kind: type[Body], answer: type[Answer]) -> Response:
        key = self._check_key(request)
        # A proxy's word tells its clients apart. It adds to the address and never replaces it, as anyone can send it.
        caller = key or (request.client and request.client.host, request.headers.getlist("x-forwarded-for"))
        text = await self._read(request)

        def prepare() -> Answer:
            body = kind.parse(text)
            self._check_name(body.model)
            params, salt = body.sampling_params(), self._cache_salt(caller, body)
            try:
                call = self._service.prepare(body.prompts(self._tokenizer), params, body.stream, salt, body.priority)
            except ContextLengthError as error:
                # OpenAI's code, and its opening words, by which LiteLLM knows this error.
                message = f"This model's maximum context length is {self._service.engine.max_length} tokens. {error}"
                raise ApiError(400, message, param=kind.prompt_field, code="context_length_exceeded") from None
            return answer(call, self._settings.name, self._tokenizer, body.stream_options)

        # A long prompt or a large schema must not hold up the streams of others.
        prepared = await asyncio.get_running_loop().run_in_executor(self._service.threads_for(len(text)), prepare)
        return Delivery(self._service, self._metrics, prepared)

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

    def _check_name(self, name: str | None) -> None:
        if name and name != self._settings.name:
            message = f"This server has the model {self._settings.name!r}, not {name!r:.100}."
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
        case TrtkitError():
            return ApiError(400, str(error))
        case HTTPException():
            return ApiError(error.status_code, f"{error.detail}.")
        case ClientDisconnect():
            return ApiError(400, "The body was cut short.")
    return ApiError(500, "The server failed. Its log has the cause.")
