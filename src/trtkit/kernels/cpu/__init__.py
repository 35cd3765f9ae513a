"""The decoder on a CPU: numba kernels, compiled once for the host, that run a whole step without Python."""

from trtkit.kernels.cpu.decoder import CpuDecoder
from trtkit.kernels.cpu.formats import block_bytes
from trtkit.kernels.cpu.pool import default_threads

__all__ = ["CpuDecoder", "block_bytes", "default_threads"]
