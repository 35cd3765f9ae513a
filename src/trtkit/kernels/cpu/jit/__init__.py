"""Compiles kernels for this CPU, keeps their machine code, and runs them on threads."""
