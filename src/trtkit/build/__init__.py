"""Checkpoint to engine."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtkit.build.builder import build
    from trtkit.build.job import BuildResult

__all__ = ["BuildResult", "build"]

# Imported on first use: opening an engine needs the table of backends, and none of their builders.
_MODULES = {"BuildResult": "job", "build": "builder"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
