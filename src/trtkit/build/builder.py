"""Chooses a backend and limits, and hands the checkpoint to that backend."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from trtkit.build import native
from trtkit.build.build_input import BuildInput
from trtkit.build.fit import find_gpu
from trtkit.build.tensorrt.target import Target, build_obstacle, check_format, choose_target
from trtkit.build.trtllm import checks, command, fusions
from trtkit.build.trtllm.support import engine_obstacle, step_tokens
from trtkit.errors import TrtkitError
from trtkit.inspection.backends import trtllm_obstacle
from trtkit.kernels.onnx.passes import profiles
from trtkit.kernels.onnx.support import check_graph_support
from trtkit.model.limits import Limits
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import check_backend, choose_limits
from trtkit.storage.output import check_output, scratch_beside
from trtkit.storage.source import Source, locate, weight_files

WIDENED_FP8 = (
    "TensorRT-LLM has no weight-only FP8, so the weights are widened to 16 bits. That keeps the measured accuracy and "
    "saves no GPU memory. For FP8 on the GPU, quantize with --quant fp8-w8a8."
)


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


def build(
    model: str | Path,
    output: str | Path,
    *,
    backend: str = "auto",
    gpu: str | None = None,
    max_batch_size: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
    logits: bool = False,
    flags: Sequence[str] = (),
    dry_run: bool = False,
) -> BuildResult:
    """Builds an engine from a checkpoint, or from a Hugging Face model as it is, without quantizing it.

    `logits` makes a `trtllm` engine return logits, as a `native` one always does. `flags` go to `trtllm-build`.
    `gpu` names the card that a `tensorrt` engine is for, where that is not this machine's. A dry run for `trtllm`
    refuses what could not run on it.
    """
    check_backend(backend)
    command.check_flags(flags)
    if gpu is not None and backend != "tensorrt" and not (backend == "trtllm" and dry_run):
        raise TrtkitError(
            "Only a TensorRT plan can be built for a named GPU. Add --backend tensorrt, or drop --gpu. "
            "To judge a GPU for TensorRT-LLM, add --backend trtllm --dry-run."
        )
    source = locate(model, weights=False)
    subject = BuildInput.of(source)
    limits = choose_limits(subject.spec, max_batch_size, max_seq_len, max_num_tokens)
    folder = Path(output).expanduser().resolve()
    check_output(folder, source=source.folder)
    if dry_run:
        _check_readable(source, subject)
    backend, reason = choose_backend(source, subject, backend, dry_run=dry_run)
    if flags and backend != "trtllm":
        raise TrtkitError(f"The flags after -- are for trtllm-build, and the backend is {backend} ({reason}).")

    if backend == "tensorrt":
        target = plan_target(subject, gpu, dry_run=dry_run)
        sizes = [str(size) for size in profiles(subject.spec, limits)]
        planned = BuildResult(folder, backend, reason, limits, [], target=str(target), profiles=sizes)
        if dry_run:
            notes = [f"This machine cannot build it: {obstacle}."] if (obstacle := build_obstacle(target)) else []
            return replace(planned, notes=[*notes, "TensorRT chooses the fusions, so only a build can list them."])
        from trtkit.build.tensorrt.writer import write_engine as write_plan_engine

        with _checkpoint(model, source, folder) as checkpoint:
            written = write_plan_engine(checkpoint, folder, limits, source.folder, target)
        off = {name: why for name, why in written.fusions.items() if why}
        return replace(
            planned, fusions=[x for x in written.fusions if x not in off], fusions_off=off, notes=written.notes
        )

    if backend == "native":
        fused = native.fusions(subject.spec, subject.recipe.quant != "none")
        if not dry_run:
            with _checkpoint(model, source, folder) as checkpoint:
                native.write_engine(checkpoint, folder, limits, fused, source.folder)
        return BuildResult(folder, backend, reason, limits, fused)

    if gpu is not None:
        _check_card(subject, gpu, limits)
    found, notes = fusions.planned_fusions(subject, flags), list(_trtllm_notes(subject, source, logits, dry_run, gpu))
    if not found[fusions.PAGED_CONTEXT] and step_tokens(limits) > limits.max_num_tokens:
        limits = replace(limits, max_num_tokens=step_tokens(limits))
        notes.append(f"max_num_tokens is raised to {limits.max_num_tokens}, so that a step holds a chunk of a prompt.")
    if not dry_run:
        from trtkit.build.trtllm.writer import write_engine

        with _checkpoint(model, source, folder) as checkpoint:
            found = write_engine(subject, checkpoint, folder, limits, source.folder, logits, flags)
    stored = source.folder if source.kind == "checkpoint" else Path("CHECKPOINT")
    return BuildResult(
        folder,
        backend,
        reason,
        limits,
        [name for name, why in found.items() if not why],
        {name: why for name, why in found.items() if why},
        notes,
        shlex.join(["trtllm-build", *command.arguments(subject, stored, folder, limits, logits, flags)]),
    )


def choose_backend(source: Source, subject: BuildInput, asked: str, *, dry_run: bool = False) -> tuple[str, str]:
    """The backend, and why. One that is asked for by name never turns into another, and a dry run needs no GPU."""
    if asked == "native":
        return asked, "asked for by name"
    if asked == "tensorrt":
        check_graph_support(subject.spec, subject.recipe)
        return asked, "asked for by name"
    if asked == "trtllm":
        if obstacle := engine_obstacle(subject):
            raise TrtkitError(f"{obstacle}. --backend native runs it on a CPU or one GPU.")
        if obstacle := checks.kv_cache_obstacle(source):
            raise TrtkitError(obstacle)
        if not dry_run and (obstacle := checks.machine_obstacle(subject.recipe)):
            raise TrtkitError(f"{obstacle}. `trtkit build --dry-run` shows the plan on any machine.")
        return asked, "asked for by name"
    obstacle = checks.machine_obstacle(subject.recipe) or engine_obstacle(subject)
    if obstacle is None and subject.recipe.quant == "fp8" and subject.layout.ranks == 1:
        obstacle = "TensorRT-LLM has no weight-only FP8, and would widen the weights to 16 bits"
    if obstacle is None and checks.kv_cache_obstacle(source):
        obstacle = "TensorRT-LLM's one scale for a layer's KV cache would ruin this model's replies"
    if obstacle:
        return "native", obstacle.partition(";")[0]  # the rest is a remedy, which nobody asked for
    return "trtllm", "TensorRT-LLM is installed, and can build this model and format"


def plan_target(subject: BuildInput, gpu: str | None, *, dry_run: bool = False) -> Target:
    target = choose_target(gpu)
    check_format(target, subject.recipe)
    if not dry_run and (obstacle := build_obstacle(target)):
        raise TrtkitError(f"Cannot build the plan: {obstacle}.")
    return target


def _check_readable(source: Source, subject: BuildInput) -> None:
    """Makes the checks with which `convert` starts, as far as its files are here."""
    from trtkit.convert.model import open_model
    from trtkit.convert.settings import check_settings
    from trtkit.convert.source_tensors import fp8_block

    if _is_config_only(source):
        fp8_block((description := subject.description).config)
        check_settings(description)
    else:
        open_model(source)


def _is_config_only(source: Source) -> bool:
    """A hub model, of which a dry run fetches no more, or a folder whose weights have yet to be downloaded."""
    return source.kind == "huggingface" and bool(source.revision or not weight_files(source.folder))


def _check_card(subject: BuildInput, name: str, limits: Limits) -> None:
    """It must hold the weights, and the KV cache of one request of the full length."""
    card = find_gpu(name)
    if obstacle := trtllm_obstacle(subject, card, 1, limits.max_seq_len, engines=True):
        raise TrtkitError(
            f"This engine could not run on the {card.name}: {obstacle}. "
            "`trtkit inspect --gpu` lists the formats and backends that could."
        )


def _trtllm_notes(subject: BuildInput, source: Source, logits: bool, dry_run: bool, gpu: str | None) -> Iterator[str]:
    if gpu is not None:
        yield f"The model and its format pass the checks for {subject.layout.ranks} x {find_gpu(gpu).name}."
    elif obstacle := checks.machine_obstacle(subject.recipe):
        yield f"This machine cannot build it: {obstacle}."
    if source.kind == "huggingface" and dry_run:
        yield "CHECKPOINT stands for the output of `trtkit convert`."
    if dry_run and _is_config_only(source):
        why = "a dry run downloads no weights" if source.revision else "the folder has no weights"
        yield f"Only the model's config was checked: {why}."
    if subject.recipe.quant == "fp8":
        yield WIDENED_FP8
    elif subject.recipe.quant != "none" and subject.recipe.layers == "all":
        yield "The output head is widened to 16 bits, with the values that its codes stand for."
    if logits:
        yield "An engine that returns logits reuses no KV blocks."


@contextmanager
def _checkpoint(model: str | Path, source: Source, output: Path) -> Iterator[Checkpoint]:
    if source.kind == "checkpoint":
        yield Checkpoint(source.folder)
        return
    from trtkit.convert import convert

    with scratch_beside(output) as scratch:
        yield Checkpoint(convert(model, scratch / "checkpoint"))
