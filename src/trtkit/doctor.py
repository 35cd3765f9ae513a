"""`trtkit doctor`: what this machine has, which backends work on it, and what to do about each that does not."""

from __future__ import annotations

import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions

from packaging.requirements import InvalidRequirement, Requirement

from trtkit import machine
from trtkit.build.tensorrt import target
from trtkit.build.trtllm.checks import machine_obstacle
from trtkit.errors import Unsupported
from trtkit.model.formats import quantized_formats
from trtkit.model.recipe import Recipe
from trtkit.progress import progress
from trtkit.runtime.device import cuda_obstacle

_LIBRARIES = (
    "trtkit", "torch", "transformers", "nvidia-modelopt", "numpy", "numba", "triton", "tensorrt", "tensorrt_llm",
    "tensorrt_rtx", "onnx", "onnxruntime",
)  # fmt: skip
_DEMANDING = ("trtkit", "tensorrt_llm", "numba")  # those whose requirements are checked
_TRTLLM_CUDA = 13
_IMPORT_SECONDS = 180
_KNOWN_FAILURES = {
    "libmpi": "install Open MPI (apt-get install libopenmpi-dev)",
    "MPI library": "install Open MPI (apt-get install libopenmpi-dev)",
    "libpython": "install Python's shared library (apt-get install libpython3-dev)",
    "undefined symbol": "install the torch that TensorRT-LLM was built with, or use trtkit's Dockerfile",
}


@dataclass(frozen=True)
class Diagnosis:
    python: str
    driver_cuda: str | None  # the newest CUDA that the driver can run
    gpus: list[machine.Gpu]
    libraries: dict[str, str | None]
    conflicts: list[str]  # each with its remedy
    backends: dict[str, str | None]  # for each, why it does not work and the remedy; None if it works
    trtllm_formats: dict[str, str | None]  # the same for each format, where TensorRT-LLM works


def diagnose() -> Diagnosis:
    driver = machine.driver()
    pytorch = machine.trtllm_obstacle(engines=False) or _driver_age(driver)
    machine.opt_out_of_trtllm_telemetry()
    with progress("Checking the backends"):
        # A process of its own each, since a broken installation may crash the interpreter.
        pytorch = pytorch or _import_failure("tensorrt_llm", machine.INSTALL_TRTLLM)
        backends = {
            "native on the CPU": _import_failure("trtkit.kernels.cpu", "install numba again"),
            "native on a GPU": cuda_obstacle(),
            "trtllm engines": machine.trtllm_obstacle(engines=True) or pytorch,
            "trtllm on PyTorch": pytorch,
            **_tensorrt_backends(driver),
            "transformers": _import_failure(
                "trtkit.runtime.transformers.loading", "install torch and transformers again"
            ),
        }
    engines = backends["trtllm engines"] is None
    quants = [] if pytorch else list(quantized_formats())
    formats = {quant: machine_obstacle(Recipe(quant), engines=engines) for quant in quants}
    libraries = {name: machine.installed_version(name) for name in _LIBRARIES}
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    conflicts = list(_conflicts())
    return Diagnosis(python, driver.cuda, list(driver.gpus), libraries, conflicts, _texts(backends), _texts(formats))


def render(found: Diagnosis) -> str:
    def verdicts(obstacles: dict[str, str | None]) -> list[str]:
        return [
            f"{name}: no. {why[0].upper()}{why[1:]}." if why else f"{name}: works" for name, why in obstacles.items()
        ]

    sections = {
        "Python": [found.python],
        "Driver": [f"runs CUDA up to {found.driver_cuda}" if found.driver_cuda else "none"],
        "GPUs": [f"{gpu}, {gpu.memory_bytes / 2**30:.0f} GiB" for gpu in found.gpus] or ["none"],
        "Libraries": [f"{name} {version or 'is not installed'}" for name, version in found.libraries.items()],
        "Conflicts": found.conflicts or ["none"],
        "Backends": verdicts(found.backends),
        "On trtllm": verdicts(found.trtllm_formats),
    }
    rows = (("" if index else title, line) for title, lines in sections.items() for index, line in enumerate(lines))
    return "\n".join(f"{title:<11}{line}" for title, line in rows)


def _texts(obstacles: dict[str, Unsupported | None]) -> dict[str, str | None]:
    return {name: str(obstacle) if obstacle else None for name, obstacle in obstacles.items()}


def _tensorrt_backends(driver: machine.Driver) -> dict[str, Unsupported | None]:
    def builder_obstacle(library: str) -> Unsupported | None:
        missing = target.library_obstacle(library) or target.onnx_obstacle()
        return missing or _import_failure(library, f"install {library} again")

    rtx = builder_obstacle(target.RTX)
    local = driver.obstacle or target.age_obstacle(driver.gpus[0].sm)
    if local is None:
        library = target.choose_target(None).library
        local = (rtx if library == target.RTX else builder_obstacle(library)) or target.torch_obstacle()
    return {"tensorrt, built for a named GPU": rtx, "tensorrt, built and run here": local}


def _driver_age(driver: machine.Driver) -> Unsupported | None:
    if driver.cuda and int(driver.cuda.partition(".")[0]) < _TRTLLM_CUDA:
        return Unsupported(
            f"TensorRT-LLM needs CUDA {_TRTLLM_CUDA}, not {driver.cuda}", "install NVIDIA driver 580 or later"
        )
    return None


def _import_failure(module: str, usual_remedy: str) -> Unsupported | None:
    code = f"import sys; sys.path = [*filter(None, sys.path)]; import {module}"
    try:
        result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=_IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        return Unsupported(f"importing {module} did not end within {_IMPORT_SECONDS} s", usual_remedy)
    if result.returncode == 0:
        return None
    errors = result.stderr.decode(errors="replace").strip()
    remedy = next((remedy for sign, remedy in _KNOWN_FAILURES.items() if sign in errors), usual_remedy)
    last = errors.splitlines()[-1][:300] if errors else f"status {result.returncode}"
    return Unsupported(f"importing {module} fails ({last})", remedy)


def _conflicts() -> Iterator[str]:
    for name in _DEMANDING:
        for text in next((found.requires or [] for found in distributions(name=name)), []):
            try:
                wanted = Requirement(text)
            except InvalidRequirement:
                continue
            if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
                continue
            version = machine.installed_version(wanted.name)
            if version is None or not wanted.specifier.contains(version, prereleases=True):
                pin = f"{wanted.name}{wanted.specifier}"
                yield f"{name} needs {pin}, and {version or 'none'} is installed: pip install '{pin}'"
