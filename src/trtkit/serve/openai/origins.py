"""Lets the pages of named origins call the server from a browser."""

from __future__ import annotations

import re
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from trtkit.errors import TrtkitError
from trtkit.serve.openai.request_log import ID_HEADER

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def checked_origins(given: str | Sequence[str]) -> tuple[str, ...]:
    """As browsers spell them. An entry may list several, with commas."""
    origins = []
    for entry in ",".join([given] if isinstance(given, str) else given).split(",") if given else ():
        origin = entry.strip().lower().removesuffix("/")
        if not _ORIGIN.fullmatch(origin):
            raise TrtkitError(
                f"--allowed-origins takes origins such as https://app.example:3000, not {entry!r:.100}. "
                "Name each one: with a wildcard, any page that you visit could use the model."
            )
        origins.append(origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], "")))
    return tuple(origins)


def with_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app, origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=[ID_HEADER, "retry-after"]
    )
