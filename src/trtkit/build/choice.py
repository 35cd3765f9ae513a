"""The one place where a backend is chosen, and where one that cannot do the job is refused."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from trtkit import machine
from trtkit.build.backend import MERGE_THE_ADAPTER, Backend, Feature
from trtkit.build.backends import NATIVE, TRANSFORMERS, backend_of, backends_for
from trtkit.build.recipes import stored_recipe
from trtkit.errors import TrtkitError, Unsupported
from trtkit.model.kv_format import KvFormat
from trtkit.model.recipe import Recipe
from trtkit.storage.source import Source

if TYPE_CHECKING:
    from trtkit.build.build_input import BuildInput
    from trtkit.storage.engine_folder import EngineFolder

BY_NAME = "asked for by name"
# A dry run needs no particular machine, a build or an export one that can make it, and a run one that can also open it.
Purpose = Literal["dry run", "build", "export", "run"]


class BackendChoice(NamedTuple):
    backend: Backend
    reason: str = BY_NAME


class Demands(NamedTuple):
    """What the user asks of a backend, whatever the model."""

    backend: str = "auto"
    device: str = "auto"
    kv_cache: str = "auto"
    features: tuple[Feature, ...] = ()
    split: tuple[tuple[str, int], ...] = ()  # fields of `Layout`
    lora_modules: frozenset[str] = frozenset()  # that the adapters change, such as "q_proj"

    def unmet_by(self, backend: Backend) -> Unsupported | None:
        if "lora" in self.features and backend is NATIVE and self.device == "cuda":
            return Unsupported(
                "trtkit's GPU kernels have no LoRA at run time", f"use --device cpu, or {MERGE_THE_ADAPTER}"
            )
        lacking = next(filter(None, map(backend.unsupported_feature, self.features)), None)
        return backend.unsupported_device(self.device) or lacking or backend.unsupported_kv_format(self.kv_cache)

    def check_possible(self) -> None:
        """Needs no model, and so can come before a download."""
        obstacles = [self.unmet_by(backend) for backend in backends_for(self.backend)]
        if all(obstacles) and obstacles[0]:
            raise obstacles[0].error()

    def check_met_by(self, stored: EngineFolder) -> None:
        backend = backend_of(stored)
        what = f"{stored.folder} is {'an' if backend.name[0] in 'aeiou' else 'a'} {backend} engine"
        if self.backend not in ("auto", backend.option):
            raise TrtkitError(
                f"{what}, and --backend asks for {self.backend}. Leave that out, or start from its checkpoint."
            )
        if obstacle := self.unmet_by(backend):
            raise TrtkitError(f"{what}, and {obstacle}.")


def runs_natively(source: Source, recipe: Recipe, device: str = "cpu") -> bool:
    """Whether trtkit's kernels for that device can run the model, once it has `recipe`."""
    from trtkit.build.build_input import BuildInput
    from trtkit.convert.fallback import has_family

    subject = replace(BuildInput.of(source), recipe=recipe) if has_family(source) else None
    if subject is None or NATIVE.unsupported(subject) or NATIVE.unsupported_weights(source):
        return False
    return device == "cpu" or not NATIVE.unsupported_on(machine.driver().gpus[0], subject)


class BackendChooser:
    """For a model that is yet to be built, and that will have `recipe` by then."""

    def __init__(self, source: Source, recipe: Recipe, demands: Demands, purpose: Purpose) -> None:
        self.source, self.purpose = source, purpose
        self._recipe, self._demands = recipe, demands
        self._passed: set[Backend] = set()

    def choose(self, is_built: Callable[[Backend], bool] = lambda _: False) -> BackendChoice:
        """A backend that is asked for by name never turns into another.

        Those that run on any machine are taken unchecked where no other could follow, or where their engine `is_built`
        already. That spares a warm start its imports. `check` precedes a build.
        """
        *preferred, last = candidates = self._candidates()
        if self._demands.backend != "auto":
            choice = self._named(candidates)
            if choice.backend not in (NATIVE, TRANSFORMERS):
                self.check(choice.backend)
            return choice
        causes: list[str] = []
        for backend in preferred:
            if backend is NATIVE:
                obstacle = self._why_not_native(is_built)
                if obstacle is None:
                    return BackendChoice(backend, ", and ".join(dict.fromkeys(causes)))
            elif (obstacle := self._why_not(backend)) is None:
                self._passed.add(backend)
                return BackendChoice(backend, f"{backend.title} is installed, and can build this model and format")
            causes.append(obstacle.cause)
        why = ", and ".join(dict.fromkeys(causes))
        if "lora" in self._demands.features:
            cause = f"no backend here can apply adapters to this model at run time: {why}"
            raise Unsupported(cause, MERGE_THE_ADAPTER).error()
        return BackendChoice(last, why)

    def check(self, backend: Backend) -> None:
        if backend in self._passed:
            return
        subject = self.subject_for(backend)
        if obstacle := self._demands.unmet_by(backend):
            raise obstacle.error()
        if obstacle := self._model_obstacle(backend, subject) or backend.unsupported_weights(self.source):
            others = () if obstacle.remedy else [x for x in (NATIVE, TRANSFORMERS) if x is not backend]
            advice = next((f" --backend {other} runs it." for other in others if not other.unsupported(subject)), "")
            raise TrtkitError(f"The {backend} backend cannot take this model: {obstacle}.{advice}")
        if self.purpose != "dry run" and (obstacle := self._machine_obstacle(backend, subject)):
            raise obstacle.error("`trtkit build --dry-run` shows the plan anywhere." if self.purpose == "build" else "")
        self._passed.add(backend)

    def recipe_for(self, backend: Backend) -> Recipe:
        """A model that is yet to be quantized is calibrated for the KV cache on the way, if the backend needs that."""
        if not backend.fixes_kv_format or self._recipe == (stored_recipe(self.source) or Recipe()):
            return self._recipe
        return replace(self._recipe, kv_cache=KvFormat(self._demands.kv_cache))

    def subject_for(self, backend: Backend) -> BuildInput:
        split: dict[str, Any] = dict(self._demands.split) if "splitting" in backend.features else {}
        return replace(self._subject, recipe=self.recipe_for(backend), layout=replace(self._subject.layout, **split))

    @cached_property
    def _subject(self) -> BuildInput:
        from trtkit.build.build_input import BuildInput

        return BuildInput.of(self.source)

    def _candidates(self) -> list[Backend]:
        return [x for x in backends_for(self._demands.backend) if x.is_built_by_name or self.purpose == "run"]

    def _named(self, candidates: list[Backend]) -> BackendChoice:
        """Where one name stands for several, a run takes the first that can do it, or fails on one that is here."""
        first, *others = candidates
        if not others or not (obstacle := self._why_not(first, minds_drawbacks=False)):
            return BackendChoice(first)
        for backend in others:
            if not self._why_not(backend, minds_drawbacks=False):
                return BackendChoice(backend, obstacle.cause)
        # The one that came closest has the most useful refusal.
        installed = [backend for backend in candidates if not backend.not_installed()] or [first]
        fitting = (
            x for x in installed if not self._demands.unmet_by(x) and not (x.needs_family and self._subject.tree)
        )
        return BackendChoice(next(fitting, installed[0]))

    def _why_not(self, backend: Backend, *, minds_drawbacks: bool = True) -> Unsupported | None:
        if obstacle := backend.not_installed() or self._demands.unmet_by(backend):
            return obstacle
        subject = self.subject_for(backend)
        return (
            self._model_obstacle(backend, subject)
            or self._machine_obstacle(backend, subject)
            or (backend.drawback(subject) if minds_drawbacks else None)
            or backend.unsupported_weights(self.source)
        )

    def _why_not_native(self, is_built: Callable[[Backend], bool]) -> Unsupported | None:
        """Its kernels for a GPU have fewer formats and kinds of layer than those for a CPU."""
        is_on_cpu = self._demands.device == "cpu" or "lora" in self._demands.features
        # `build` minds this machine's GPU only for the newer families, most of which those kernels decline.
        gpus = machine.driver().gpus if not is_on_cpu and (self.purpose == "run" or self._subject.tree) else ()
        obstacle = None if is_built(NATIVE) else self._why_not(NATIVE)
        if gpus and gpus[0].sm >= machine.OLDEST_SM and find_spec("triton"):
            return obstacle or NATIVE.unsupported_on(gpus[0], self.subject_for(NATIVE))
        return obstacle

    def _model_obstacle(self, backend: Backend, subject: BuildInput) -> Unsupported | None:
        obstacle, demands = backend.unsupported(subject), self._demands
        return obstacle or (backend.unsupported_lora(subject, demands) if "lora" in demands.features else None)

    def _machine_obstacle(self, backend: Backend, subject: BuildInput) -> Unsupported | None:
        obstacle = backend.cannot_build_here(subject)
        if self._demands.kv_cache != "auto":  # which may be chosen only as the engine opens
            subject = replace(subject, recipe=replace(subject.recipe, kv_cache=KvFormat(self._demands.kv_cache)))
        return obstacle or (backend.cannot_run_here(subject) if self.purpose == "run" else None)
