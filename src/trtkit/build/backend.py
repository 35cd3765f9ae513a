"""What a backend is: what it supports, and how it builds. How each one opens is in `runtime/loading.py`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import TYPE_CHECKING, Literal

from trtkit.errors import Unsupported

if TYPE_CHECKING:
    from trtkit.build.build_input import BuildInput
    from trtkit.build.choice import Demands
    from trtkit.build.job import BuildJob, BuildResult
    from trtkit.machine import Gpu
    from trtkit.model.formats import WeightFormat
    from trtkit.model.recipe import Recipe
    from trtkit.model.weights import WeightInfo
    from trtkit.storage.engine_folder import EngineFolder
    from trtkit.storage.source import Source

MERGE_THE_ADAPTER = "merge the adapter with `trtkit quantize --lora ADAPTER`"
Feature = Literal["speculation", "json_schema", "logits", "splitting", "lora"]
# For each, its name in a refusal and how to do without it.
_FEATURES: dict[Feature, tuple[str, str]] = {
    "speculation": ("speculative decoding", "leave out --draft and --prompt-lookup"),
    "json_schema": ("JSON output", "leave out the schema"),
    "logits": ("logits or log-probabilities", "ask for neither"),
    "splitting": ("splitting over GPUs at run time", "leave out --tp, --pp and --ep"),
    "lora": ("LoRA at run time", MERGE_THE_ADAPTER),
}


class Backend(ABC):
    """Capabilities are allow-lists, so whatever is new is refused until a backend claims it.

    Every start asks these objects, so each method imports what it needs by itself.
    """

    name: str  # as an engine's manifest stores it
    title: str
    option: str | None  # the value of --backend that leads to it, if one does
    devices: tuple[str, ...]
    features: frozenset[Feature] = frozenset()

    fixes_limits = True  # when it is built, so that opening can only lower them
    fixes_kv_format = True  # likewise; an 8-bit KV cache then needs a calibrated checkpoint
    needs_family = True  # to know a model's arithmetic
    packs_weights = False  # for trtkit's own kernels, as `EngineFolder.weights` reads them
    runs_on_trtllm = False  # which keeps a checkpoint's ranks apart, a GPU for each; the others merge them
    takes_build_flags = False
    is_built_by_name = True  # `build` may choose it. Otherwise only a run does, or an export asks for it
    triton_backend: Literal["python", "tensorrtllm"] = "python"  # that runs it in Triton Inference Server

    def __str__(self) -> str:
        return self.name

    @property
    def kv_formats(self) -> Collection[str]:
        """The `KvFormat.dtype`s that it has beside "auto"."""
        return ()

    @abstractmethod
    def build(self, job: BuildJob) -> BuildResult:
        """Makes every check that it can before it asks the job for its checkpoint, which may take minutes."""

    @abstractmethod
    def unsupported_model(self, subject: BuildInput) -> Unsupported | None:
        """Holds the model's settings and weight formats against the backend's allow-lists."""

    def unsupported(self, subject: BuildInput) -> Unsupported | None:
        """Why no machine could run this model, as far as its config and recipe tell."""
        if subject.tree and self.needs_family and not subject.has_family:
            return Unsupported(subject.tree.spec.no_family or "this trtkit has no family for it")
        return self.unsupported_model(subject) or self.unsupported_kv_format(subject.recipe.kv_cache.dtype)

    def unsupported_kv_format(self, dtype: str) -> Unsupported | None:
        if dtype == "auto" or dtype in self.kv_formats:
            return None
        lacking = f"{dtype} KV cache" if self.kv_formats else "8-bit KV cache"
        return Unsupported(f"the {self} backend has no {lacking}", "leave out --kv-cache, or use --backend native")

    def unsupported_feature(self, feature: Feature) -> Unsupported | None:
        if feature in self.features:
            return None
        title, remedy = _FEATURES[feature]
        other = "trtllm" if feature == "splitting" else "native"
        return Unsupported(f"trtkit has no {title} on {self.title}", f"{remedy}, or use --backend {other}")

    def unsupported_lora(self, subject: BuildInput, demands: Demands) -> Unsupported | None:
        """Why it cannot apply adapters to this model, though it has the feature."""
        return None

    def unsupported_device(self, device: str) -> Unsupported | None:
        if device == "auto" or device in self.devices:
            return None
        place = "a GPU" if device == "cpu" else "the CPU"
        return Unsupported(
            f"the {self} backend runs only on {place}", f"leave out --device {device}, or use --backend native"
        )

    def unsupported_weights(self, source: Source) -> Unsupported | None:
        """What only a checkpoint's own weights can tell."""
        return None

    def unsupported_on(self, gpu: Gpu, subject: BuildInput) -> Unsupported | None:
        """Why this kind of GPU cannot run a supported model, whatever its memory."""
        return self.unsupported_device("cuda")

    def not_installed(self) -> Unsupported | None:
        """Must be quick, since `auto` asks at every start."""
        return None

    def cannot_build_here(self, subject: BuildInput) -> Unsupported | None:
        return None

    def cannot_run_here(self, subject: BuildInput) -> Unsupported | None:
        return None

    def drawback(self, subject: BuildInput) -> Unsupported | None:
        """Why `auto` passes it over, although it would work."""
        return None

    def takes_named_gpu(self, *, dry_run: bool) -> bool:
        return False

    def held_format(self, weight: WeightInfo, recipe: Recipe, dtype: str) -> WeightFormat:
        """The format that a weight has in memory, if the checkpoint's floats are `dtype`."""
        return recipe.format_of(weight, dtype)

    def tied_to(self, *, logits: bool) -> tuple[object, ...]:
        """What an engine built here depends on, beside its model, recipe and limits. The cache's key includes it."""
        return (self.name,)

    def requirements(self, stored: EngineFolder) -> list[str]:
        """The packages that this engine needs to run, beside trtkit's own."""
        return []
