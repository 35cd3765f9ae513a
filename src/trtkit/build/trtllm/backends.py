"""TensorRT-LLM's two backends. Every start imports this file, so each method imports what it needs by itself."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from trtkit import machine
from trtkit.build.backend import Backend
from trtkit.errors import Unsupported

if TYPE_CHECKING:
    from trtkit.build.build_input import BuildInput
    from trtkit.build.choice import Demands
    from trtkit.build.job import BuildJob, BuildResult
    from trtkit.model.formats import WeightFormat
    from trtkit.model.recipe import Recipe
    from trtkit.model.weights import WeightInfo
    from trtkit.storage.source import Source


class _OnTrtllm(Backend):
    option = "trtllm"
    devices = ("cuda",)
    runs_on_trtllm = True

    def held_format(self, weight: WeightInfo, recipe: Recipe, dtype: str) -> WeightFormat:
        from trtkit.build.trtllm.formats import held_format

        return held_format(weight, recipe, dtype)

    def drawback(self, subject: BuildInput) -> Unsupported | None:
        """trtkit's own kernels keep such weights small, but only for a family and on one GPU."""
        from trtkit.build.trtllm.formats import dequantizing

        if subject.tree or subject.layout.ranks > 1:
            return None
        return dequantizing(subject.recipe, engines=isinstance(self, TrtllmEngineBackend))


class TrtllmEngineBackend(_OnTrtllm):
    """Engines made by `trtllm-build`."""

    name = "trtllm"
    title = "TensorRT-LLM"
    features = frozenset({"logits"})
    takes_build_flags = True
    triton_backend = "tensorrtllm"

    @property
    def kv_formats(self) -> Collection[str]:
        from trtkit.build.trtllm.formats import KV_FORMATS

        return KV_FORMATS

    def build(self, job: BuildJob) -> BuildResult:
        from trtkit.build.trtllm.building import build_engine

        return build_engine(job)

    def unsupported_model(self, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.trtllm.support import engine_obstacle

        return engine_obstacle(subject)

    def unsupported_weights(self, source: Source) -> Unsupported | None:
        from trtkit.build.trtllm.checks import kv_cache_obstacle

        return kv_cache_obstacle(source.folder) if source.kind == "checkpoint" else None

    def unsupported_on(self, gpu: machine.Gpu, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.trtllm.formats import gpu_lacks
        from trtkit.build.trtllm.support import family_uses

        return gpu_lacks(gpu, family_uses(subject, engines=True), subject.recipe.kv_cache.dtype, engines=True)

    def not_installed(self) -> Unsupported | None:
        return machine.trtllm_missing(engines=True)

    def cannot_build_here(self, subject: BuildInput) -> Unsupported | None:
        return machine.trtllm_obstacle(engines=True) or self.unsupported_on(machine.driver().gpus[0], subject)

    def cannot_run_here(self, subject: BuildInput) -> Unsupported | None:
        return machine.gpu_shortage(subject.layout.ranks)

    def takes_named_gpu(self, *, dry_run: bool) -> bool:
        return dry_run

    def tied_to(self, *, logits: bool) -> tuple[object, ...]:
        from trtkit.build.trtllm.support import REVISION

        return REVISION, logits, machine.trtllm_target()


class TrtllmPytorchBackend(_OnTrtllm):
    """The output of `export hf`. Releases of TensorRT-LLM after 1.2 load nothing else."""

    name = "trtllm-pytorch"
    title = "TensorRT-LLM, PyTorch"
    features = frozenset({"logits", "json_schema", "speculation", "splitting", "lora"})
    fixes_limits = False
    fixes_kv_format = False
    needs_family = False
    is_built_by_name = False

    @property
    def kv_formats(self) -> Collection[str]:
        return ("fp8",)

    def build(self, job: BuildJob) -> BuildResult:
        from trtkit.build.trtllm.pytorch.writer import export_weights

        return export_weights(job)

    def unsupported_model(self, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.trtllm.pytorch.support import pytorch_obstacle

        return pytorch_obstacle(subject)

    def unsupported_lora(self, subject: BuildInput, demands: Demands) -> Unsupported | None:
        from trtkit.build.trtllm.pytorch.lora import lora_obstacle

        return lora_obstacle(subject, demands)

    def unsupported_on(self, gpu: machine.Gpu, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.trtllm.pytorch.support import pytorch_gpu_obstacle, pytorch_uses

        return pytorch_gpu_obstacle(gpu, pytorch_uses(subject), subject.recipe.kv_cache.dtype)

    def not_installed(self) -> Unsupported | None:
        return machine.trtllm_missing(engines=False)

    def cannot_build_here(self, subject: BuildInput) -> Unsupported | None:
        """An export may be for another machine. So of this one's limits, only a silent wrong result is a refusal."""
        from trtkit.build.trtllm.pytorch.support import misorders_int8, pytorch_obstacle, pytorch_uses

        if machine.trtllm_obstacle(engines=False) or pytorch_obstacle(subject):
            return None
        is_wrong = (gpu := machine.driver().gpus[0]).sm >= 120 and misorders_int8(pytorch_uses(subject))
        return self.unsupported_on(gpu, subject) if is_wrong else None

    def cannot_run_here(self, subject: BuildInput) -> Unsupported | None:
        return (
            machine.trtllm_obstacle(engines=False)
            or self.unsupported_on(machine.driver().gpus[0], subject)
            or machine.gpu_shortage(subject.layout.ranks)
        )

    def drawback(self, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.trtllm.pytorch.support import unapplied_window

        window = None if subject.tree or subject.layout.ranks > 1 else unapplied_window(subject.spec)
        if window and window < subject.spec.max_positions:
            return Unsupported(f"TensorRT-LLM's PyTorch backend would limit this model to {window:,} tokens")
        return super().drawback(subject)

    def tied_to(self, *, logits: bool) -> tuple[object, ...]:
        from trtkit.build.trtllm.support import REVISION

        # The release decides whether an export's length is capped, and which matrices keep their codes.
        return REVISION, machine.installed_version("tensorrt_llm")


class HfExportBackend(TrtllmPytorchBackend):
    """Writes the same folders, and also for a model that only other runtimes have."""

    def unsupported_model(self, subject: BuildInput) -> Unsupported | None:
        from trtkit.build.trtllm.settings import PYTORCH

        return None if subject.tree or subject.family.model_type not in PYTORCH else super().unsupported_model(subject)
