"""`trtkit build`: settles the backend and the limits, and hands the model to that backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from trtkit.build.backends import backends_for
from trtkit.build.build_input import BuildInput
from trtkit.build.choice import BackendChoice, BackendChooser, Demands
from trtkit.build.job import BuildJob, BuildResult, CheckpointMaker, is_config_only
from trtkit.build.recipes import stored_recipe
from trtkit.convert import as_checkpoint
from trtkit.convert.importers import read_quantization
from trtkit.convert.model import open_model
from trtkit.errors import TrtkitError
from trtkit.model.recipe import Recipe
from trtkit.progress import note
from trtkit.storage.engine_folder import choose_limits
from trtkit.storage.files import read_json
from trtkit.storage.output import check_output
from trtkit.storage.source import CONFIG, Source, locate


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
    preferred = backends_for(backend)[0]
    if gpu is not None and (backend == "auto" or not preferred.takes_named_gpu(dry_run=dry_run)):
        raise TrtkitError(
            "Only a TensorRT plan can be built for a named GPU. Add --backend tensorrt, or drop --gpu. "
            "To judge a GPU for TensorRT-LLM, add --backend trtllm --dry-run."
        )
    source = locate(model, weights=False)
    if dry_run:
        _check_readable(source)
    demands = Demands(backend, features=("logits",) if logits else ())
    recipe = None if dry_run and is_config_only(source) else stored_recipe(source)
    chooser = BackendChooser(source, recipe or Recipe(), demands, "dry run" if dry_run else "build")
    choice = chooser.choose()
    if flags and not choice.backend.takes_build_flags:
        raise TrtkitError(
            f"The flags after -- are for trtllm-build, and the backend is {choice.backend} ({choice.reason})."
        )
    limits = {"max_batch_size": max_batch_size, "max_seq_len": max_seq_len, "max_num_tokens": max_num_tokens}
    make_checkpoint = partial(as_checkpoint, model, beside=output)
    return build_chosen(chooser, choice, make_checkpoint, output, limits, logits=logits, gpu=gpu, flags=flags)


def build_chosen(
    chooser: BackendChooser,
    choice: BackendChoice,
    make_checkpoint: CheckpointMaker,
    output: str | Path,
    limits: Mapping[str, int | None],
    *,
    logits: bool = False,
    gpu: str | None = None,
    flags: Sequence[str] = (),
) -> BuildResult:
    """Every engine and export is made through here, so that no backend is handed what it does not support."""
    chooser.check(choice.backend)
    subject = chooser.subject_for(choice.backend)
    job = BuildJob(
        backend=choice.backend,
        reason=choice.reason,
        source=chooser.source,
        subject=subject,
        make_checkpoint=make_checkpoint,
        folder=Path(output).expanduser().resolve(),
        limits=choose_limits(subject.spec if choice.backend.needs_family else subject.any_spec, **limits),
        logits=logits,
        gpu=gpu,
        flags=flags,
        dry_run=chooser.purpose == "dry run",
    )
    check_output(job.folder, source=job.source.folder)
    return choice.backend.build(job)


def _check_readable(source: Source) -> None:
    """Makes the checks with which `convert` starts, as far as its files are here."""
    BuildInput.of(source)
    if not is_config_only(source):
        open_model(source)
    elif quantization := read_quantization(read_json(source.folder / CONFIG), source.folder, source.name):
        note(f"{source.name} is quantized ({quantization}). Only its weights tell how, so it is judged as floats.")
