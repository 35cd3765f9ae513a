"""From a Hugging Face model to a quantized, served engine."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trtkit.version import __version__

if TYPE_CHECKING:
    from trtkit.errors import ContextLengthError, TrtkitError
    from trtkit.llm import LLM
    from trtkit.runtime.outputs import CompletionOutput, RequestOutput, ToolCall
    from trtkit.runtime.params import SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "ContextLengthError",
    "RequestOutput",
    "SamplingParams",
    "ToolCall",
    "TrtkitError",
    "__version__",
]

# Imported on first use, so that the command line and each stage load only what they need.
_MODULES = {
    "LLM": "trtkit.llm",
    "CompletionOutput": "trtkit.runtime.outputs",
    "ContextLengthError": "trtkit.errors",
    "RequestOutput": "trtkit.runtime.outputs",
    "SamplingParams": "trtkit.runtime.params",
    "ToolCall": "trtkit.runtime.outputs",
    "TrtkitError": "trtkit.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'trtkit' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
