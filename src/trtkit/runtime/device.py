"""Chooses the CPU or the GPU, and opens an engine's weights there."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trtkit import machine
from trtkit.errors import TrtkitError, install_extra
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.progress import note
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.engine import Engine
from trtkit.storage.engine_folder import (
    ANY_ON_CPU,
    GRAPH_BACKENDS,
    PYTORCH_BACKEND,
    EngineFolder,
    check_backend,
    choose_limits,
)


def backend_for(backend: str, device: str) -> str:
    """Narrows the backend to what `device` allows, and refuses an impossible pair before any long work."""
    check_backend(backend)
    if device == "auto":
        return backend
    if choose_device(device) == "cpu" and backend in ("trtllm", "tensorrt"):
        raise TrtkitError(f"The {backend} backend runs only on a GPU. Leave out --device cpu, or use --backend native.")
    return ANY_ON_CPU if device == "cpu" and backend == "auto" else backend


def device_for(stored: EngineFolder, asked: str) -> str:
    if stored.backend == "onnx":
        if asked == "cuda":
            raise TrtkitError("trtkit runs an ONNX graph on the CPU only. For a GPU, build with --backend tensorrt.")
        return "cpu"
    return choose_device(asked) if stored.backend == "native" else "cuda"


def choose_device(asked: str) -> str:
    """Returns "cpu" or "cuda". A device asked for by name never turns into the other."""
    if asked not in ("auto", "cpu", "cuda"):
        raise TrtkitError(f"Unknown device {asked!r}. Choose auto, cpu or cuda.")
    if asked == "cpu":
        return "cpu"
    obstacle = cuda_obstacle()
    if obstacle is None:
        return "cuda"
    if asked == "cuda":
        raise TrtkitError(f"Cannot run on a GPU: {obstacle}. --device cpu runs anywhere.")
    if obstacle != machine.NO_GPU:
        note(f"Running on the CPU: {obstacle}.")
    return "cpu"


def kv_format_for(stored: EngineFolder, asked: str) -> KvFormat:
    """The engine's own format, with any calibrated scales, unless another is asked for."""
    own, wanted = stored.manifest.recipe.kv_cache, KvFormat(asked)
    if asked in ("auto", own.dtype):
        return own
    if stored.backend in GRAPH_BACKENDS:
        raise TrtkitError(f"The {stored.backend} backend has no 8-bit KV cache. Use --backend native.")
    if stored.backend != "native":
        raise TrtkitError(
            f"This {stored.backend} engine was built for --kv-cache {own.dtype}, and {asked} is asked for. "
            f"Build it again, from the output of `trtkit quantize --kv-cache {asked}`."
        )
    return wanted


def open_stored(
    stored: EngineFolder,
    asked: Mapping[str, int],
    device: str,
    *,
    end_tokens: Iterable[int] = (),
    logits: bool = False,
    kv_format: KvFormat = AUTO_KV,
    kv_cache_tokens: int | None = None,
    threads: int | None = None,
) -> BaseEngine:
    """An engine of any backend. `asked` lowers its limits, and `device` comes from `device_for`."""
    kv_format = kv_format if kv_format.scales else kv_format_for(stored, kv_format.dtype)
    limits = limits_for(stored, asked)
    options: dict[str, Any] = {"end_tokens": end_tokens, "kv_cache_tokens": kv_cache_tokens}
    if stored.backend == "native":
        weights = stored.mapped_weights if device == "cuda" else stored.weights  # a GPU keeps its own copy
        return open_engine(stored.spec, weights, limits, device, kv_format=kv_format, threads=threads, **options)

    if stored.backend in GRAPH_BACKENDS:
        from trtkit.runtime.executors.graph_loading import open_graph_executor

        executor = open_graph_executor(stored, limits, kv_cache_tokens=kv_cache_tokens, threads=threads)
        return Engine(executor, limits, vocab_size=stored.spec.vocab_size, end_tokens=end_tokens, pools=executor.pools)

    from trtkit.runtime.trtllm.engine import TrtllmEngine

    return TrtllmEngine(stored, limits, logits=logits, **options)


def limits_for(stored: EngineFolder, asked: Mapping[str, int]) -> Limits:
    if stored.backend == PYTORCH_BACKEND:  # it has no build that could have fixed them
        return choose_limits(stored.spec, **asked)
    for name, limit in asdict(stored.limits).items():
        if asked.get(name, limit) > limit:
            raise TrtkitError(
                f"The engine was built for a {name} of {limit}, and {asked[name]} is asked for. Build it again with "
                f"--{name.replace('_', '-')} {asked[name]}."
            )
    return replace(stored.limits, **asked)


def open_engine(
    spec: ModelSpec,
    weights: Mapping[str, Weight],
    limits: Limits,
    device: str,
    *,
    end_tokens: Iterable[int] = (),
    kv_format: KvFormat = AUTO_KV,
    kv_cache_tokens: int | None = None,
    threads: int | None = None,
) -> Engine:
    """`weights` are as an engine stores them, and `device` comes from `choose_device`."""
    if device == "cuda":
        from trtkit.runtime.executors.cuda import open_cuda_executor

        gpu = open_cuda_executor(spec, weights, limits, kv_format, kv_cache_tokens)
        return Engine(gpu, limits, vocab_size=spec.vocab_size, end_tokens=end_tokens, pools=gpu.pools)

    from trtkit.runtime.executors.cpu import MAX_STEP_TOKENS, CpuExecutor, prompt_share

    limits = replace(limits, max_num_tokens=min(limits.max_num_tokens, MAX_STEP_TOKENS))
    cpu = CpuExecutor(spec, weights, limits, kv_format=kv_format, kv_cache_tokens=kv_cache_tokens, threads=threads)
    share = partial(prompt_share, spec)
    return Engine(cpu, limits, vocab_size=spec.vocab_size, end_tokens=end_tokens, pools=cpu.pools, prompt_share=share)


def cuda_obstacle() -> str | None:
    """Asks the driver first, which spares a machine without one the seconds that torch takes to import."""
    return machine.driver().obstacle or _library_obstacle()


def _library_obstacle() -> str | None:
    if find_spec("triton") is None:
        return f"the GPU kernels need Triton; {install_extra('cuda')}"

    import torch

    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build"
    if not torch.cuda.is_available():
        return f"the NVIDIA driver cannot run torch's CUDA {torch.version.cuda}; update it, or install an older build"
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < machine.OLDEST_SM:
        return f"the {torch.cuda.get_device_name()} has compute capability {major}.{minor}, and the kernels need 8.0"
    return _compiler_obstacle()


def _compiler_obstacle() -> str | None:
    """Triton compiles a little C of its own, to load and launch kernels. This looks where it does."""
    if "CC" in os.environ and not shutil.which(os.environ["CC"]):
        return f"Triton needs a C compiler, and CC names {os.environ['CC']!r}, which is no program; unset or correct it"
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install one (apt-get install gcc), or name it in CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        return "Triton needs Python's headers; install them (apt-get install python3-dev)"
    return None
