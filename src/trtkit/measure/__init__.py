"""What calibration, tuning and reports all measure with: text, a reference model, KL divergence and speed."""

from __future__ import annotations

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    """`trtkit.measure.bench` is the public name of `trtkit.bench.bench`. Nothing in trtkit uses it."""
    if name not in ("Benchmark", "bench"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("trtkit.bench"), name)
