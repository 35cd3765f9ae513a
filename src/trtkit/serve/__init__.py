"""The two servers: an OpenAI-compatible one, and models for Triton Inference Server. Both sit on `Service`."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtkit.errors import TrtkitError, install_extra

if TYPE_CHECKING:
    from trtkit.serve.openai.server import serve
    from trtkit.serve.triton.export import export_triton
    from trtkit.serve.triton.local import run_triton

__all__ = ["export_triton", "run_triton", "serve"]

# Imported on first use: inside Triton Inference Server, neither FastAPI nor tritonclient is installed.
_MODULES = {"export_triton": "triton.export", "run_triton": "triton.local", "serve": "openai.server"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        raise TrtkitError(f"This needs the serve extra ({error}); {install_extra('serve')}.") from error
