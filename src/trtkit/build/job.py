"""What a backend is given to build, and what it gives back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from trtkit.build.backend import Backend
from trtkit.build.build_input import BuildInput
from trtkit.convert.decoder_weights import open_for_decoder
from trtkit.model.limits import Limits
from trtkit.storage.checkpoint import Checkpoint, DecoderWeights
from trtkit.storage.source import Source, weight_files

Fusions = Mapping[str, str | None]  # for each, why it is off; None where it is on


class CheckpointMaker(Protocol):
    """Converts or quantizes the model if need be, and yields the checkpoint's folder."""

    def __call__(self, *, dtype: str) -> AbstractContextManager[Path]: ...


@dataclass(frozen=True)
class BuildResult:
    folder: Path
    backend: str
    reason: str  # why this backend
    limits: Limits
    fusions: list[str]
    fusions_off: dict[str, str] = field(default_factory=dict)  # with the reason for each
    notes: list[str] = field(default_factory=list)
    command: str | None = None  # the trtllm-build command that makes the same engine files
    target: str | None = None  # the GPU and the TensorRT that a plan is tied to
    profiles: list[str] = field(default_factory=list)  # a plan's


@dataclass(frozen=True)
class BuildJob:
    backend: Backend
    reason: str
    source: Source  # what the user gave, which the output must not replace
    subject: BuildInput
    make_checkpoint: CheckpointMaker
    folder: Path
    limits: Limits
    logits: bool = False
    gpu: str | None = None
    flags: Sequence[str] = ()
    dry_run: bool = False

    @contextmanager
    def checkpoint(self) -> Iterator[Checkpoint]:
        with self.make_checkpoint(dtype="auto") as folder:
            yield Checkpoint(folder)

    @contextmanager
    def decoder_weights(self) -> Iterator[DecoderWeights]:
        """`checkpoint`, in whichever layout the model has."""
        with self.make_checkpoint(dtype="auto") as folder:
            yield open_for_decoder(folder)

    def result(self, fusions: Fusions, notes: Sequence[str] = ()) -> BuildResult:
        return BuildResult(
            self.folder,
            self.backend.name,
            self.reason,
            self.limits,
            fusions_on(fusions),
            fusions_off(fusions),
            [*notes],
        )


def fusions_on(fusions: Fusions) -> list[str]:
    return [name for name, why in fusions.items() if not why]


def fusions_off(fusions: Fusions) -> dict[str, str]:
    return {name: why for name, why in fusions.items() if why}


def is_config_only(source: Source) -> bool:
    """A hub model, of which a dry run fetches no more, or a folder whose weights have yet to be downloaded."""
    return source.kind == "huggingface" and bool(source.revision or not weight_files(source.folder))
