"""Chooses the CPU or the GPU, and opens an engine's weights there."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec

from trtkit.errors import TrtkitError
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.progress import note
from trtkit.runtime.engine import Engine

_NO_GPU = "no NVIDIA GPU was found"
_CUDA_ERROR_NO_DEVICE = 100


def choose_device(asked: str) -> str:
    """Returns "cpu" or "cuda". A device asked for by name never turns into the other."""
    if asked not in ("auto", "cpu", "cuda"):
        raise TrtkitError(f"Unknown device {asked!r}. Choose auto, cpu or cuda.")
    if asked == "cpu":
        return "cpu"
    obstacle = _driver_obstacle() or _library_obstacle()
    if obstacle is None:
        return "cuda"
    if asked == "cuda":
        raise TrtkitError(f"Cannot run on a GPU: {obstacle}. --device cpu runs anywhere.")
    if obstacle != _NO_GPU:
        note(f"Running on the CPU: {obstacle}.")
    return "cpu"


def open_engine(
    spec: ModelSpec,
    weights: Mapping[str, Weight],
    limits: Limits,
    device: str,
    *,
    end_tokens: Iterable[int] = (),
    kv_cache_tokens: int | None = None,
    threads: int | None = None,
) -> Engine:
    """`weights` are as an engine stores them, and `device` comes from `choose_device`."""
    if device == "cuda":
        from trtkit.runtime.cuda_executor import CudaExecutor

        gpu = CudaExecutor(spec, weights, limits, kv_cache_tokens=kv_cache_tokens)
        return Engine(gpu, limits, vocab_size=spec.vocab_size, end_tokens=end_tokens)

    from trtkit.runtime.cpu_executor import MAX_STEP_TOKENS, CpuExecutor

    limits = replace(limits, max_num_tokens=min(limits.max_num_tokens, MAX_STEP_TOKENS))
    cpu = CpuExecutor(spec, weights, limits, kv_cache_tokens=kv_cache_tokens, threads=threads)
    return Engine(cpu, limits, vocab_size=spec.vocab_size, end_tokens=end_tokens, max_idle_blocks=cpu.max_idle_blocks)


def _driver_obstacle() -> str | None:
    """Asks the driver itself, which spares a machine without one the seconds that torch takes to import."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return _NO_GPU
    status = driver.cuInit(0)
    if status == _CUDA_ERROR_NO_DEVICE:
        return _NO_GPU
    return f"the NVIDIA driver failed to start (CUDA error {status}); check nvidia-smi" if status else None


def _library_obstacle() -> str | None:
    if find_spec("triton") is None:
        return "the GPU kernels need Triton; install trtkit with its cuda extra"

    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build"
    if not torch.cuda.is_available():
        return f"the NVIDIA driver cannot run torch's CUDA {torch.version.cuda}; update it, or install an older build"
    major, minor = torch.cuda.get_device_capability()
    if major < 8:
        return f"the {torch.cuda.get_device_name()} has compute capability {major}.{minor}, and the kernels need 8.0"
    return None
