"""Settles the device, limits and KV format that an engine runs with, and puts packed weights on that device."""

from __future__ import annotations

import os
import shutil
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from trtkit import machine
from trtkit.build.backends import backend_of
from trtkit.errors import TrtkitError, Unsupported, install_extra
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.limits import Limits
from trtkit.model.lora import Lora
from trtkit.model.settings import unlisted_setting
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.progress import note
from trtkit.runtime.config import check_device
from trtkit.runtime.engine import Engine
from trtkit.storage.engine_folder import EngineFolder, choose_limits


def device_for(stored: EngineFolder, asked: str, *, has_loras: bool = False) -> str:
    """A backend that has only one device finds out by itself whether that works."""
    backend = backend_of(stored)
    if obstacle := backend.unsupported_device(asked):
        raise obstacle.error()
    if has_loras and backend.packs_weights and asked == "auto":
        if machine.driver().gpus:
            note("Running on the CPU: trtkit's GPU kernels have no LoRA at run time.")
        return "cpu"
    if backend.packs_weights and asked == "auto" and machine.driver().gpus:
        from trtkit.kernels.cuda.support import CUDA_SETTINGS

        if lacking := unlisted_setting(stored.manifest.family_spec, CUDA_SETTINGS):
            note(f"Running on the CPU: the GPU's kernels do not support {lacking}.")
            return "cpu"
    return choose_device(asked) if len(backend.devices) > 1 else backend.devices[0]


def choose_device(asked: str) -> str:
    """Returns "cpu" or "cuda". A device asked for by name never turns into the other."""
    check_device(asked)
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
    backend = backend_of(stored)
    if obstacle := backend.unsupported_kv_format(asked):
        raise obstacle.error()
    if backend.fixes_kv_format:
        raise TrtkitError(
            f"This {stored.backend} engine was built for --kv-cache {own.dtype}, and {asked} is asked for. "
            f"Build it again, from the output of `trtkit quantize --kv-cache {asked}`."
        )
    return wanted


def limits_for(stored: EngineFolder, asked: Mapping[str, int]) -> Limits:
    if not backend_of(stored).fixes_limits:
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
    loras: Sequence[Lora] = (),
) -> Engine:
    """`weights` are as an engine stores them, and `device` comes from `choose_device`."""
    if device == "cuda":
        from trtkit.runtime.executors.cuda import open_cuda_executor

        assert not loras
        gpu = open_cuda_executor(spec, weights, limits, kv_format, kv_cache_tokens)
        return Engine(gpu, limits, vocab_size=spec.vocab_size, end_tokens=end_tokens)

    from trtkit.runtime.executors.cpu import MAX_STEP_TOKENS, CpuExecutor, prompt_share

    limits = replace(limits, max_num_tokens=min(limits.max_num_tokens, MAX_STEP_TOKENS))
    cpu = CpuExecutor(
        spec, weights, limits, kv_format=kv_format, kv_cache_tokens=kv_cache_tokens, threads=threads, loras=loras
    )
    share = partial(prompt_share, spec)
    return Engine(cpu, limits, vocab_size=spec.vocab_size, end_tokens=end_tokens, prompt_share=share)


def cuda_obstacle() -> Unsupported | None:
    """Asks the driver first, which spares a machine without one the seconds that torch takes to import."""
    return machine.driver().obstacle or _library_obstacle()


def _library_obstacle() -> Unsupported | None:
    if find_spec("triton") is None:
        return Unsupported("the GPU kernels need Triton", install_extra("cuda"))

    import torch

    if torch.version.cuda is None:
        return Unsupported(f"torch {torch.__version__} was built without CUDA", "install a CUDA build")
    if not torch.cuda.is_available():
        return Unsupported(
            f"the NVIDIA driver cannot run torch's CUDA {torch.version.cuda}", "update it, or install an older build"
        )
    major, minor = torch.cuda.get_device_capability()
    if 10 * major + minor < machine.OLDEST_SM:
        return Unsupported(
            f"the {torch.cuda.get_device_name()} has compute capability {major}.{minor}, and the kernels need 8.0"
        )
    return _compiler_obstacle()


def _compiler_obstacle() -> Unsupported | None:
    """Triton kernels are loaded and launched by a little C, which Triton compiles. This looks where it does."""
    if "CC" in os.environ and not shutil.which(os.environ["CC"]):
        return Unsupported(
            f"Triton needs a C compiler, and CC names {os.environ['CC']!r}, which is no program", "unset or correct it"
        )
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        return Unsupported("Triton needs a C compiler", "install one (apt-get install gcc), or name it in CC")
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        return Unsupported("Triton needs Python's headers", "install them (apt-get install python3-dev)")
    return None
