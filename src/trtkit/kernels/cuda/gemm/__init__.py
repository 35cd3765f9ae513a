"""Matrix multiplication on a GPU."""
