"""The backends. A new one is a class and an entry in `BACKENDS`, and its opener in `runtime/loading.py`."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from trtkit import machine
from trtkit.build.backend import Backend, Feature
from trtkit.build.trtllm.backends import HfExportBackend, TrtllmEngineBackend, TrtllmPytorchBackend
from trtkit.errors import TrtkitError, Unsupported

if TYPE_CHECKING:
    from trtkit.build.build_input import BuildInput
    from trtkit.build.job import BuildJob, BuildResult
    from trtkit.model.formats import WeightFormat
    from trtkit.model.recipe import Recipe
    from trtkit.model.weights import WeightInfo
    from trtkit.storage.engine_folder import EngineFolder
    from trtkit.storage.source import Source

_UNDER_OUR_SCHEDULER: frozenset[Feature] = frozenset({"speculation", "json_schema", "logits"})


class _OnOurDecoder(Backend):
    features = _UNDER_OUR_SCHEDULER

    def unsupported_weights(self, source: Source) -> Unsupported | None:
        from trtkit.convert.decoder_weights import unreadable_by_family

        return unreadable_by_family(source)


class NativeBackend(_OnOurDecoder):
    """Weights packed for trtkit's own kernels. One engine runs on a CPU and on a GPU."""

    name = option = "native"
    title = "Native backend"
    devices = ("cpu", "cuda")
    features = _UNDER_OUR_SCHEDULER | {"lora"}
    fixes_kv_format = False
    packs_weights = True

    @property
    def kv_formats(self) -> Collection[str]:
        return ("int8", "fp8")

    def build(self, job: BuildJob) -> BuildResult:
        from trtkit.build import native

        fused = native.fusions(job.subject.spec, job.subject.recipe.format is not None)
        if not job.dry_run:
            with job.decoder_weights() as checkpoint:
                native.write_engine(checkpoint, job.folder, job.limits, fused, job.source.folder)
        return job.result(dict.fromkeys(fused))

    def unsupported_model(self, subject: BuildInput) -> Unsupported | None:
        from trtkit.kernels.cpu.support import unsupported_on_cpu

        lacking = unsupported_on_cpu(subject.spec, subject.weight_formats)
        return Unsupported(f"trtkit's kernels do not support {lacking}") if lacking else None

    def unsupported_on(self, gpu: machine.Gpu, subject: BuildInput) -> Unsupported | None:
        from trtkit.kernels.cuda.support import CUDA_SETTINGS, CUDA_WEIGHT_FORMATS
        from trtkit.model.settings import unlisted_setting

        if lacking := unlisted_setting(subject.spec, CUDA_SETTINGS) or subject.unlisted_format(CUDA_WEIGHT_FORMATS):
            return Unsupported(f"the GPU's kernels do not support {lacking}", "use --device cpu")
        return _too_old(gpu)

    def tied_to(self, *, logits: bool) -> tuple[object, ...]:
        return ()


class _OnGraph(_OnOurDecoder):
    def unsupported_model(self, subject: BuildInput) -> Unsupported | None:
        from trtkit.kernels.onnx.support import graph_obstacle

        return graph_obstacle(subject.spec, subject.recipe)

    def held_format(self, weight: WeightInfo, recipe: Recipe, dtype: str) -> WeightFormat:
        return recipe.format_of(weight, "float16")


class TensorrtBackend(_OnGraph):
    """A TensorRT plan, built from the ONNX graph."""

    name = option = "tensorrt"
    title = "TensorRT"
    devices = ("cuda",)

    def build(self, job: BuildJob) -> BuildResult:
        from trtkit.build.tensorrt.building import build_plan

        return build_plan(job)

    def unsupported_on(self, gpu: machine.Gpu, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.tensorrt.target import format_obstacle

        return format_obstacle(gpu.sm, subject.recipe) or _too_old(gpu)

    def cannot_run_here(self, subject: BuildInput) -> Unsupported | None:
        if obstacle := machine.driver().obstacle:
            return Unsupported(
                f"the {self} backend runs on a GPU, and {obstacle}",
                "use --backend native, or build for another machine: trtkit build --backend tensorrt --gpu rtx4090",
            )
        return None

    def takes_named_gpu(self, *, dry_run: bool) -> bool:
        return True

    def tied_to(self, *, logits: bool) -> tuple[object, ...]:
        from trtkit.build.tensorrt.target import choose_target

        return (choose_target(None),)

    def requirements(self, stored: EngineFolder) -> list[str]:
        from trtkit.build.tensorrt.target import PlanTarget

        return [PlanTarget(**stored.manifest.details["target"]).requirement]


class OnnxBackend(_OnGraph):
    """The output of `export onnx`: the graph itself, which onnxruntime runs."""

    name = "onnx"
    title = "onnxruntime"
    option = None
    devices = ("cpu",)

    def build(self, job: BuildJob) -> BuildResult:
        from trtkit.build.tensorrt.building import build_graph

        return build_graph(job)

    def cannot_build_here(self, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.tensorrt.target import onnx_obstacle

        return onnx_obstacle()

    def requirements(self, stored: EngineFolder) -> list[str]:
        return ["onnxruntime"]


class TransformersBackend(Backend):
    """transformers' own model code under our scheduler. It is slow, but takes any decoder in any format."""

    name = option = "transformers"
    title = "transformers"
    devices = ("cpu", "cuda")
    features = _UNDER_OUR_SCHEDULER
    needs_family = False
    fixes_limits = False

    def build(self, job: BuildJob) -> BuildResult:
        from trtkit.build.transformers import write_engine

        return write_engine(job)

    def unsupported_model(self, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.transformers import class_obstacle

        return class_obstacle(subject)

    def unsupported_on(self, gpu: machine.Gpu, subject: BuildInput) -> Unsupported | None:
        return _too_old(gpu)

    def requirements(self, stored: EngineFolder) -> list[str]:
        """A later release may name the model's tensors differently, and an earlier one may lack it."""
        return [f"transformers=={stored.manifest.details['transformers']}"]


NATIVE = NativeBackend()
TRTLLM = TrtllmEngineBackend()
TRTLLM_PYTORCH = TrtllmPytorchBackend()
HF_EXPORT = HfExportBackend()
TENSORRT = TensorrtBackend()
ONNX = OnnxBackend()
TRANSFORMERS = TransformersBackend()

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (NATIVE, TRTLLM, TRTLLM_PYTORCH, TENSORRT, ONNX, TRANSFORMERS)
}
AUTO_ORDER: tuple[Backend, ...] = (TRTLLM, TRTLLM_PYTORCH, NATIVE, TRANSFORMERS)


def backend_of(stored: EngineFolder) -> Backend:
    if stored.backend not in BACKENDS:
        raise TrtkitError(
            f"{stored.folder} is a {stored.backend} engine, which this trtkit cannot run. "
            "Upgrade trtkit, or build the engine again."
        )
    return BACKENDS[stored.backend]


def backends_for(option: str) -> tuple[Backend, ...]:
    """Those that a value of --backend may lead to, the preferred one first."""
    if option == "auto":
        return AUTO_ORDER
    if named := tuple(backend for backend in BACKENDS.values() if option and backend.option == option):
        return named
    *others, last = dict.fromkeys(backend.option for backend in BACKENDS.values() if backend.option)
    raise TrtkitError(f"Unknown backend {option!r}. Choose auto, {', '.join(others)} or {last}.")


def _too_old(gpu: machine.Gpu) -> Unsupported | None:
    return Unsupported(f"it needs a GPU of SM{machine.OLDEST_SM} or later") if gpu.sm < machine.OLDEST_SM else None
