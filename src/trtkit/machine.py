"""What this machine has: its GPUs and its TensorRT-LLM, found without importing torch or TensorRT-LLM."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from trtkit.errors import Unsupported

TRTLLM_RELEASE = "1.2.1"  # the one that trtkit is written for
INSTALL_TRTLLM = (
    f"use trtkit's Dockerfile, or install tensorrt-llm=={TRTLLM_RELEASE} with --extra-index-url https://pypi.nvidia.com"
)
NO_GPU = Unsupported("no NVIDIA GPU was found")
OLDEST_SM = 80  # of any backend
OLDEST_FP8_SM = 89

# 1.3's candidates got these one by one, so only the release after them is known to have them all: the PyTorch backend's
# penalties, min_p and seeds, its INT8 biases, its INT8 layout for SM120, and its windows for Mistral and Mixtral.
_MENDED_IN = (1, 4)
_REGISTRATION = re.compile(rb"""register_auto_model\(\s*["'](\w+)["']""")
_CUDA_ERROR_NO_DEVICE = 100
_COMPUTE_CAPABILITY = (75, 76)  # the driver's numbers for the attributes that hold its major and minor part


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int  # the compute capability, with 8.9 as 89
    memory_bytes: int

    def __str__(self) -> str:
        return f"{self.name} (SM{self.sm})"


@dataclass(frozen=True)
class Driver:
    cuda: str | None = None  # the newest CUDA that it can run
    gpus: tuple[Gpu, ...] = ()  # those that CUDA_VISIBLE_DEVICES leaves
    obstacle: Unsupported | None = NO_GPU  # why there are none


@dataclass(frozen=True)
class TrtllmInstallation:
    version: str | None
    has_engines: bool  # releases after 1.2 have only the PyTorch backend


def driver() -> Driver:
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Driver()
    release, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(release))
    newest = f"{release.value // 1000}.{release.value % 1000 // 10}"
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _CUDA_ERROR_NO_DEVICE):
        failure = Unsupported(f"the NVIDIA driver failed to start (CUDA error {status})", "check nvidia-smi")
        return Driver(newest, obstacle=failure)
    gpus = tuple(_gpu(cuda, index) for index in range(count.value))
    return Driver(newest, gpus, None if gpus else NO_GPU)


def _gpu(cuda: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    for part, attribute in zip((major, minor), _COMPUTE_CAPABILITY, strict=True):
        cuda.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
    return Gpu(name.value.decode(), 10 * major.value + minor.value, memory.value)


def trtllm() -> TrtllmInstallation | None:
    """Early 1.3 candidates still have engines, so this looks for their module instead of at the version."""
    package = find_spec("tensorrt_llm")
    if package is None or package.origin is None:  # a bare folder of that name, such as a checkout's, is no install
        return None
    engines = PathFinder.find_spec("_tensorrt_engine", package.submodule_search_locations or [])
    return TrtllmInstallation(installed_version("tensorrt_llm"), engines is not None)


def trtllm_release() -> tuple[int, ...]:
    """The installed release, with a candidate counted as its release. Without one, that which trtkit is written for."""
    from packaging.version import Version

    installed = trtllm()
    return Version((installed and installed.version) or TRTLLM_RELEASE).release


def trtllm_is_mended() -> bool:
    return trtllm_release() >= _MENDED_IN


def trtllm_architectures() -> frozenset[str]:
    """Those that the installed PyTorch backend registers. Empty where there is none to ask.

    Its source is searched, which takes milliseconds. Importing its registry would take many seconds.
    """
    package = find_spec("tensorrt_llm")
    return _registered(Path(package.origin).parent / "_torch/models") if package and package.origin else frozenset()


@cache
def _registered(models: Path) -> frozenset[str]:
    sources = (file.read_bytes() for file in models.rglob("modeling_*.py"))
    return frozenset(name.decode() for source in sources for name in _REGISTRATION.findall(source))


def trtllm_lacks(architecture: str) -> bool:
    """Whether the installed PyTorch backend is known not to have it."""
    return bool(registered := trtllm_architectures()) and architecture not in registered


def opt_out_of_trtllm_telemetry() -> None:
    """From 1.3 on, it reports its use to NVIDIA by default. A value that the user has set stays."""
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")


def installed_version(distribution: str) -> str | None:
    from importlib.metadata import distributions

    return next((found.version for found in distributions(name=distribution)), None)


def trtllm_missing(*, engines: bool) -> Unsupported | None:
    """`engines` asks for its engine backend."""
    installed = trtllm()
    if installed is None:
        return Unsupported("TensorRT-LLM is not installed", INSTALL_TRTLLM)
    if engines and not installed.has_engines:
        return Unsupported(
            f"TensorRT-LLM {installed.version} has only its PyTorch backend, which takes no engines",
            f"`trtkit run --backend trtllm` and `trtkit export hf` use that backend, or for engines {INSTALL_TRTLLM}",
        )
    return None


def trtllm_obstacle(*, engines: bool) -> Unsupported | None:
    """Why TensorRT-LLM cannot work here."""
    if missing := trtllm_missing(engines=engines):
        return missing
    found = driver()
    if found.obstacle:
        return Unsupported(f"TensorRT-LLM needs a GPU, and {found.obstacle.cause}", found.obstacle.remedy)
    return too_old_for_trtllm(found.gpus[0])


def too_old_for_trtllm(gpu: Gpu) -> Unsupported | None:
    if gpu.sm >= OLDEST_SM:
        return None
    return Unsupported(f"TensorRT-LLM needs a GPU of SM{OLDEST_SM} or later, and this is a {gpu}")


def gpu_shortage(ranks: int) -> Unsupported | None:
    # Under trtllm-llmapi-launch, the other GPUs may be on other nodes.
    if (count := len(driver().gpus)) >= ranks or os.environ.get("TLLM_SPAWN_PROXY_PROCESS") == "1":
        return None
    return Unsupported(
        f"The model is split over {ranks} GPUs, and this machine shows {count}",
        "give a smaller --tp or --pp (for an engine, to `trtkit convert`), or use --backend native",
    )


def trtllm_target() -> dict[str, str | None]:
    """All that a TensorRT-LLM engine built here is tied to."""
    return {
        "TensorRT-LLM": installed_version("tensorrt_llm"),
        "TensorRT": installed_version("tensorrt"),
        "GPU": next(map(str, driver().gpus), None),
    }
