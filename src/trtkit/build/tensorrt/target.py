"""Which TensorRT builds a plan, and for which GPU. Nothing here imports either library."""

from __future__ import annotations

import re
from dataclasses import dataclass
from importlib.util import find_spec

from packaging.version import Version

from trtkit import machine
from trtkit.build.fit import find_gpu
from trtkit.errors import TrtkitError, Unsupported, install_extra
from trtkit.model.formats import FP8, FP8_CHANNEL
from trtkit.model.recipe import Recipe

RTX, STANDARD = "tensorrt_rtx", "tensorrt"  # the modules
_TITLES = {RTX: "TensorRT-RTX", STANDARD: "TensorRT"}
_EXTRAS = {RTX: "tensorrt-rtx", STANDARD: "tensorrt"}
_OLDEST = {RTX: "1.7", STANDARD: "10.15"}
_RTX_TARGETS = (80, 86, 89, 120, 121)


@dataclass(frozen=True)
class PlanTarget:
    """All that a plan is tied to."""

    library: str
    version: str | None  # None only in a dry run
    sm: int
    gpu: str | None = None  # the card that standard TensorRT tuned on

    def __str__(self) -> str:
        card = f"{self.gpu} (SM{self.sm})" if self.gpu else f"SM{self.sm}"
        return f"{card}, by {_TITLES[self.library]} {self.version or ''}".strip()

    @property
    def requirement(self) -> str:
        return f"{_EXTRAS[self.library]}=={self.version}"


def choose_target(gpu: str | None) -> PlanTarget:
    """Without `gpu`, this machine's. Standard TensorRT goes first where it can, since it tunes on the card itself."""
    here = next(iter(machine.driver().gpus), None)
    if gpu is not None:
        sm = int(named[1]) if (named := re.fullmatch(r"sm_?(\d{2,3})", gpu.lower())) else find_gpu(gpu).sm
    elif here:
        sm = here.sm
    else:
        raise TrtkitError(
            f"A TensorRT plan is for one kind of GPU, and {machine.driver().obstacle}. "
            "Name the one to build for: trtkit build --backend tensorrt --gpu rtx4090"
        )
    if obstacle := age_obstacle(sm):
        raise obstacle.error()
    local = here.name if here and here.sm == sm else None
    if sm in _RTX_TARGETS and not (local and library_obstacle(STANDARD) is None):
        return PlanTarget(RTX, library_version(RTX), sm)
    return PlanTarget(STANDARD, library_version(STANDARD), sm, local)


def age_obstacle(sm: int) -> Unsupported | None:
    if sm >= machine.OLDEST_SM:
        return None
    return Unsupported(f"the tensorrt backend needs a GPU of SM{machine.OLDEST_SM} or later, not SM{sm}")


def format_obstacle(sm: int, recipe: Recipe) -> Unsupported | None:
    if sm >= machine.OLDEST_FP8_SM or {FP8, FP8_CHANNEL}.isdisjoint(recipe.formats):
        return None
    return Unsupported(
        f"TensorRT takes FP8 weights from SM{machine.OLDEST_FP8_SM} on, not on SM{sm}",
        "quantize with --quant int8, or use --backend native",
    )


def build_obstacle(target: PlanTarget) -> Unsupported | None:
    """Why this machine cannot build the plan."""
    if target.library == STANDARD and target.gpu is None:
        return Unsupported(
            f"TensorRT-RTX has no SM{target.sm} target, and standard TensorRT builds only on the GPU itself",
            "build on a machine that has one",
        )
    return library_obstacle(target.library) or onnx_obstacle()


def run_obstacle(target: PlanTarget) -> Unsupported | None:
    """Why this machine cannot run the plan."""
    driver = machine.driver()
    if not driver.gpus:
        return Unsupported(str(driver.obstacle), "on a CPU, run its checkpoint, or its graph from `trtkit export onnx`")
    here, version = driver.gpus[0], library_version(target.library)
    if here.sm != target.sm or target.gpu not in (None, here.name):
        return Unsupported(f"this machine has a {here}", "build the engine again here, from its checkpoint")
    if version != target.version:
        found = f"this machine has {version}" if version else "that is not installed"
        return Unsupported(found, f"pip install {target.requirement}, or build the engine again from its checkpoint")
    return None


def torch_obstacle() -> Unsupported | None:
    import torch

    if torch.cuda.is_available():
        return None
    return Unsupported(
        f"the KV cache is held by torch, and torch {torch.__version__} cannot use the GPU", "install a CUDA build"
    )


def library_version(library: str) -> str | None:
    return next(filter(None, (machine.installed_version(library + cuda) for cuda in ("", "_cu13", "_cu12"))), None)


def library_obstacle(library: str) -> Unsupported | None:
    version, install = library_version(library), install_extra(_EXTRAS[library])
    if library == STANDARD and machine.trtllm():
        install += f" in an environment of its own, as TensorRT-LLM {machine.TRTLLM_RELEASE} pins TensorRT 10.14"
    if version is None:
        return Unsupported(f"{_TITLES[library]} is not installed", install)
    if Version(version) < Version(_OLDEST[library]):
        return Unsupported(f"the graph needs {_TITLES[library]} {_OLDEST[library]} or later, not {version}", install)
    return None


def onnx_obstacle(modules: tuple[str, ...] = ("onnx", "onnxruntime")) -> Unsupported | None:
    missing = next((name for name in modules if find_spec(name) is None), None)
    return Unsupported(f"the {missing} package is not installed", install_extra("onnx")) if missing else None
