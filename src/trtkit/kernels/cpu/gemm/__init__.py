"""Matrix multiplication on a CPU."""
