"""Runs `trtllm-build` in a process of its own, and makes its output a complete engine folder."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from trtkit import machine
from trtkit.build.job import BuildJob, Fusions, fusions_off, fusions_on
from trtkit.build.trtllm.command import arguments
from trtkit.build.trtllm.formats import held_format, held_recipe
from trtkit.build.trtllm.fusions import built_fusions
from trtkit.build.trtllm.support import REVISION
from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.progress import progress
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import engine_details
from trtkit.storage.files import read_json
from trtkit.storage.manifest import write_manifest
from trtkit.storage.output import atomic_folder
from trtkit.storage.source import CONFIG
from trtkit.storage.text_files import copy_text_files

LOG = "build.log"
# The same entry point as the command's, in our own interpreter, and without the current folder on the import path.
_TRTLLM_BUILD = "import sys; sys.path = [*filter(None, sys.path)]; from tensorrt_llm.commands.build import main; main()"
_LOG_LINES_SHOWN = 6


def write_engine(job: BuildJob, checkpoint: Checkpoint) -> Fusions:
    subject, output, limits, flags = job.subject, job.folder, job.limits, job.flags
    with atomic_folder(output, source=job.source.folder, size=_engine_bytes(checkpoint)) as folder:
        words = arguments(subject, checkpoint.folder.resolve(), folder, limits, job.logits, flags)
        machine.opt_out_of_trtllm_telemetry()
        status = _run(words, folder, subject.layout.ranks)
        wanted = [CONFIG, *(f"rank{rank}.engine" for rank in range(subject.layout.ranks))]
        if status or not all((folder / name).is_file() for name in wanted):
            raise _failure(status, folder / LOG, output.name)

        saved = read_json(folder / CONFIG)["build_config"]
        fusions = built_fusions(subject, saved["plugin_config"])
        copy_text_files(checkpoint.folder, folder)
        details = engine_details(job.backend.name, limits, fusions_on(fusions)) | {
            "fusions_off": fusions_off(fusions),
            "layout": asdict(subject.layout),
            "target": machine.trtllm_target(),
            "flags": list(flags),
            "revision": REVISION,
        }
        write_manifest(folder, replace(checkpoint.manifest, kind="engine", details=details))
    return fusions


def _engine_bytes(checkpoint: Checkpoint) -> int:
    """The weights as they are staged, and a little for the kernels."""
    manifest, ranks = checkpoint.manifest, checkpoint.layout.tp
    recipe = held_recipe(manifest.recipe, checkpoint.spec, engines=True)
    weights = sum(
        held_format(weight, recipe, manifest.dtype).nbytes(weight.shape)
        * (ranks if weight.role == "embedding" and not checkpoint.layout.split_embedding else 1)
        for weight in checkpoint.inventory.values()
    )
    return weights + weights // 20


def _run(words: list[str], folder: Path, ranks: int) -> int:
    with (folder / LOG).open("wb") as log, progress("Building with TensorRT-LLM, minutes a rank", ranks) as advance:
        command = [sys.executable, "-c", _TRTLLM_BUILD, *words]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=subprocess.STDOUT)
        try:
            counted = 0
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.5)
                built = len(list(folder.glob("rank*.engine")))
                advance(built - counted)
                counted = built
        finally:
            _end(process)
    return process.wait()


def _end(process: subprocess.Popen[bytes]) -> None:
    """After Ctrl-C no worker may go on holding the GPU, or writing into a folder that is being removed."""
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def _failure(status: int, log: Path, label: str) -> TrtkitError:
    lines = [line[:300] for line in log.read_text(encoding="utf-8", errors="replace").splitlines() if line.strip()]
    kept = home() / "logs" / f"{label}-{time.strftime('%Y%m%d-%H%M%S')}.log"
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        where = f"The whole log is {shutil.copyfile(log, kept)}."
    except OSError as error:
        where = f"The log could not be kept in {kept.parent}: {error.strerror}."
    what = f"failed with status {status}" if status else "ended without writing every rank"
    if status == -9:
        what = "was killed, which usually means that the machine ran out of memory"
    return TrtkitError(
        "\n".join(
            [
                f"trtllm-build {what}. Its log ends:",
                *(f"  {line}" for line in lines[-_LOG_LINES_SHOWN:]),
                f"{where} `trtkit doctor` checks the installation, and --backend native does without it.",
            ]
        )
    )
