"""Measures engines."""

from trtkit.measure.benchmark import Benchmark, bench

__all__ = ["Benchmark", "bench"]
