"""The build of a TensorRT-LLM engine, or its dry run: what it will have, and what the user should know."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trtkit.build.fit import find_gpu, unsupported_on_card
from trtkit.build.job import BuildJob, BuildResult, is_config_only
from trtkit.build.trtllm import command
from trtkit.build.trtllm.checks import kv_cache_obstacle
from trtkit.build.trtllm.formats import FP8_OF_UNFUSED_MATRICES, dequantizing_note
from trtkit.build.trtllm.fusions import PAGED_CONTEXT, planned_fusions
from trtkit.build.trtllm.support import step_tokens
from trtkit.build.trtllm.writer import write_engine
from trtkit.errors import TrtkitError


def build_engine(job: BuildJob) -> BuildResult:
    command.check_flags(job.flags)
    if job.gpu is not None:
        _check_card(job, job.gpu)
    fusions, notes = planned_fusions(job.subject, job.flags), list(_notes(job))
    if not fusions[PAGED_CONTEXT] and (tokens := step_tokens(job.limits)) > job.limits.max_num_tokens:
        job = replace(job, limits=replace(job.limits, max_num_tokens=tokens))
        notes.append(f"max_num_tokens is raised to {tokens}, so that a step holds a chunk of a prompt.")
    if not job.dry_run:
        with job.checkpoint() as checkpoint:
            # One that was calibrated just now could not be judged with the rest.
            if checkpoint.folder != job.source.folder and (obstacle := kv_cache_obstacle(checkpoint.folder)):
                raise obstacle.error()
            fusions = write_engine(job, checkpoint)
    stored = job.source.folder if job.source.kind == "checkpoint" else Path("CHECKPOINT")
    words = command.arguments(job.subject, stored, job.folder, job.limits, job.logits, job.flags)
    return replace(job.result(fusions, notes), command=shlex.join(["trtllm-build", *words]))


def _check_card(job: BuildJob, name: str) -> None:
    """It must hold the weights, and the KV cache of one request of the full length."""
    card = find_gpu(name)
    if obstacle := unsupported_on_card(job.backend, job.subject, card, 1, job.limits.max_seq_len):
        raise TrtkitError(
            f"This engine could not run on the {card.name}: {obstacle}. "
            "`trtkit inspect --gpu` lists the formats and backends that could."
        )


def _notes(job: BuildJob) -> Iterator[str]:
    subject, source = job.subject, job.source
    if job.gpu is not None:
        yield f"The model and its format pass the checks for {subject.layout.ranks} x {find_gpu(job.gpu).name}."
    elif obstacle := job.backend.cannot_build_here(subject):
        yield f"This machine cannot build it: {obstacle}."
    if job.dry_run and source.kind == "huggingface":
        yield "CHECKPOINT stands for the output of `trtkit convert`."
    if job.dry_run and is_config_only(source):
        why = "a dry run downloads no weights" if source.revision else "the folder has no weights"
        yield f"Only the model's config was checked: {why}."
    if note := dequantizing_note(subject.recipe, engines=True):
        yield note
    elif subject.recipe.format and subject.recipe.layers == "all":
        yield "The output head is dequantized to 16 bits."
    if FP8_OF_UNFUSED_MATRICES in subject.recipe.formats:
        yield "An engine has one scale for fused FP8 matrices, so those with a smaller one are rounded again."
    if job.logits:
        yield "An engine that returns logits reuses no KV blocks."
