"""A model's speed on this machine, beside what its memory allows."""

from trtkit.bench.benchmark import Benchmark, bench

__all__ = ["Benchmark", "bench"]
