"""The decoder on a CPU: numba kernels, compiled once for the host, that run a whole step without Python."""

from trtkit.kernels.cpu.decoder import CpuDecoder
from trtkit.kernels.cpu.jit.cores import default_threads
from trtkit.kernels.cpu.precision import Precision

__all__ = ["CpuDecoder", "Precision", "default_threads"]
