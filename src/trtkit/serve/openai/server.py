"""Opens a model and a port, and serves until it is told to stop."""

from __future__ import annotations

import asyncio
import gc
import ipaddress
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvicorn

from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.progress import note
from trtkit.serve.generation_config import sampling_defaults
from trtkit.serve.limits import (
    DEFAULT_DRAIN_SECONDS,
    DEFAULT_HOST,
    DEFAULT_HTTP_PORT,
    DEFAULT_MAX_BODY_BYTES,
    DEFAULT_MAX_QUEUE,
)
from trtkit.serve.openai.app import ApiSettings, make_app
from trtkit.serve.openai.connections import LimitedProtocol
from trtkit.serve.openai.origins import checked_origins
from trtkit.serve.service import Service
from trtkit.storage.files import unreadable

_LAST_WORDS_SECONDS = 5
_SWITCH_SECONDS = 0.0005
_MAX_TEMPLATE_BYTES = 2**20


def serve(
    model: str | Path,
    *,
    host: str = DEFAULT_HOST,
    port: int = DEFAULT_HTTP_PORT,
    name: str | None = None,
    api_key: str | Sequence[str] | None = None,
    share_prefixes: bool = False,
    allowed_origins: str | Sequence[str] = (),
    chat_template: str | Path | None = None,
    generation_config: bool = True,
    log_requests: bool = True,
    max_queue: int = DEFAULT_MAX_QUEUE,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
    drain_seconds: int = DEFAULT_DRAIN_SECONDS,
    **options: Any,
) -> None:
    """`options` are those of `LLM`. After SIGINT or SIGTERM, the requests under way get `drain_seconds` to finish."""
    keys = tuple(key.strip() for key in ([api_key] if isinstance(api_key, str) else api_key or ()))
    if api_key is not None and not (keys and all(keys)):
        raise TrtkitError("The API key is empty. Give a key, or leave out --api-key and TRTKIT_API_KEY.")
    origins = checked_origins(allowed_origins)
    settings = ApiSettings(name or str(model), keys, max_body_bytes, share_prefixes, origins, log_requests)
    if settings.name in (options.get("loras") or ()):
        raise TrtkitError(f"The model and an adapter are both named {settings.name!r}. Rename one, or give --name.")
    template = None if chat_template is None else _read_template(Path(chat_template))
    # The port comes first, so that nobody waits for a build to learn that it is taken.
    with _bound(host, port) as listener, LLM(model, **options) as llm:
        if llm.tokenizer is None:
            raise TrtkitError(f"{model} has no tokenizer, and the server answers in text. Add its tokenizer.json.")
        if template is not None:
            llm.tokenizer.set_chat_template(template)
        if llm.tokenizer.has_chat_template:
            note(llm.tokenizer.describe_replies())
        if generation_config and (defaults := sampling_defaults(llm.folder, llm.engine)):
            settings = replace(settings, sampling_defaults=defaults)
            listed = ", ".join(f"{name}={value}" for name, value in defaults.items())
            note(f"Where a request is silent, the model's generation_config.json applies: {listed}")
        if llm.engine.lora_ids:
            note(f"LoRA adapters, chosen by a request's model: {', '.join(llm.engine.lora_ids)}")
        with closing(Service(llm.shared, llm.tokenizer, max_queue)) as service:
            server = _Server(service, settings, drain_seconds)
            listener.listen(server.config.backlog)
            address, port = listener.getsockname()[:2]
            if api_key is None and not ipaddress.ip_address(address).is_loopback:
                note("Anyone who can reach this port can use the model. --api-key asks them for a key.")
            place = f"[{address}]" if ":" in address else address
            note(f"Serving {settings.name} ({llm.recipe}, {llm.backend} on {llm.device}) at http://{place}:{port}/v1")
            _allow_more_sockets()
            with _short_pauses():
                server.run([listener])


def _read_template(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            template = file.read(_MAX_TEMPLATE_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeDecodeError:
        raise TrtkitError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    # A JSON file that holds a template would compile, and give nonsense.
    if len(template) > _MAX_TEMPLATE_BYTES or path.suffix == ".json" or "messages" not in template:
        raise TrtkitError(f"{path} is not a chat template: a Jinja file of at most 1 MiB that renders `messages`.")
    return template


def _allow_more_sockets() -> None:
    """The usual limit of 1,024 open files is less than the queue holds."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS may refuse to lift it
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


@contextmanager
def _short_pauses() -> Iterator[None]:
    """A step lets go of the GIL many times, and each time waits one switch interval for a thread that is busy."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # or each full collection would stop all threads to walk the objects of every library
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(interval)


class _Server(uvicorn.Server):
    """Requests that outlast a shutdown's wait are told so. uvicorn alone would cut their connections."""

    def __init__(self, service: Service, settings: ApiSettings, drain_seconds: int) -> None:
        app, patience = make_app(service, settings), drain_seconds + _LAST_WORDS_SECONDS
        config = uvicorn.Config(
            app,
            http=LimitedProtocol,
            ws="none",
            proxy_headers=False,
            log_level="warning",
            lifespan="off",
            timeout_graceful_shutdown=patience,
        )
        super().__init__(config)
        self._service, self._drain_seconds = service, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._service.close)
        await super().shutdown(sockets)


def _bound(host: str, port: int) -> socket.socket:
    """Not yet listening, so that clients are refused rather than kept waiting while the model loads."""
    listener = None
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise TrtkitError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
    return listener
