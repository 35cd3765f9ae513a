"""Checks the request, has it measured, and writes the folder."""

from __future__ import annotations

import os
import platform
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from trtkit.errors import TrtkitError
from trtkit.measure.divergence import check_limit
from trtkit.model.kv_format import KvFormat
from trtkit.model.recipe import DEFAULT_LAYERS, REPORT_QUANTS, Recipe
from trtkit.report.accuracy import ReportOptions, measure_accuracy
from trtkit.report.candidates import candidate_models, open_reference
from trtkit.report.document import Report
from trtkit.report.page import html
from trtkit.report.plain_text import markdown
from trtkit.report.tasks import Tasks
from trtkit.report.verdicts import is_over_limit
from trtkit.runtime.device import choose_device
from trtkit.storage.files import write_json
from trtkit.storage.manifest import installed_versions, write_fields
from trtkit.storage.output import atomic_folder, check_output, scratch_beside
from trtkit.storage.source import locate
from trtkit.storage.stored_files import record_files

_LIBRARIES = ("trtkit", "torch", "transformers", "nvidia-modelopt")


def report(
    models: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    text: str | Path | None = None,
    quote_text: bool = False,
    windows: int | None = None,
    window_len: int | None = None,
    max_kl: float | None = None,
    reference: str | Path | None = None,
    quant: str | Sequence[str] = (),
    layers: str | None = None,
    kv_cache: str = "auto",
    device: str = "cpu",
    quick: bool = False,
    tasks: str | Path | Sequence[str | Path] = (),
    limit: int | None = None,
    max_task_loss: float | None = None,
) -> Report:
    """Compares checkpoints and engines with their source, and writes report.html, report.md and report.json.

    A Hugging Face model is measured in each format of `quant`: by default in INT8 and FP8, or as it is where
    `reference` names another. One that another tool has quantized needs its source as `reference`.
    `kv_cache` runs each with that cache. `quick` leaves out blame, replies and speed.
    `tasks` are lm-evaluation-harness's names or YAML files, of which the first `limit` questions each are scored.
    A missed `max_kl` or `max_task_loss` shows in `passed`.
    Nothing of the file `text` is in the result or the files without `quote_text`.
    """
    listed = [models] if isinstance(models, str | Path) else list(dict.fromkeys(models))
    quants = [quant] if isinstance(quant, str) else list(quant)
    if not listed or (windows is not None and windows < 1) or (window_len is not None and window_len < 2):
        raise TrtkitError("A report needs at least one model, and at least one window of 2 tokens or more.")
    check_limit(max_kl)
    task_names = _task_names(tasks, limit, max_task_loss)
    for name in quants or REPORT_QUANTS:  # a misspelt option is refused before any download
        Recipe(name, layers or DEFAULT_LAYERS, kv_cache=KvFormat(kv_cache))
    check_output(output)
    measuring = ReportOptions(
        None if text is None else Path(text),
        windows,
        window_len,
        kv_cache,
        choose_device(device),
        quick,
        quote_text,
        Tasks(task_names, limit) if task_names else None,
    )

    sources = [locate(model) for model in listed]
    named = None if reference is None else locate(reference)
    candidates = candidate_models(sources, quants, layers, named is not None)
    model = open_reference(sources, named)
    for folder in (*model.folders, *(source.folder for source in sources)):
        check_output(output, source=folder)
    with scratch_beside(output) as scratch:
        found = measure_accuracy(model, candidates, measuring, scratch)

    words = ["trtkit", "report", *(source.pinned for source in sources), "-o", str(output)]
    words += [f"--quant={name}" for name in quants]
    options: dict[str, object] = {"layers": layers, "reference": named and named.pinned, "text": text}
    options |= {"kv-cache": None if kv_cache == "auto" else kv_cache}
    options |= {"windows": found.text.windows, "window-len": found.text.window_len, "max-kl": max_kl}
    options |= {"tasks": ",".join(task_names) or None, "limit": limit, "max-task-loss": max_task_loss}
    options |= {"device": measuring.device}
    words += [f"--{name}={value}" for name, value in options.items() if value is not None]
    words += [flag for flag, is_given in (("--quote-text", quote_text), ("--quick", quick)) if is_given]
    result = Report(
        **vars(found),
        max_kl=max_kl,
        max_task_loss=max_task_loss,
        passed=not any(is_over_limit(candidate, max_kl, max_task_loss) for candidate in found.candidates),
        date=datetime.now(timezone.utc).date().isoformat(),
        command=shlex.join(words),
        machine=f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()}",
        versions=installed_versions((*_LIBRARIES, "lm-eval") if task_names else _LIBRARIES),
    )
    _write(result, output)
    return result


def _task_names(tasks: str | Path | Sequence[str | Path], limit: int | None, max_loss: float | None) -> list[str]:
    given = map(str, [tasks] if isinstance(tasks, str | Path) else tasks)
    names = [name.strip() for entry in given for name in ([entry] if Path(entry).is_file() else entry.split(","))]
    if not all(names):
        raise TrtkitError("--tasks has an empty name. Give names or files, with commas between them.")
    if not names and (limit, max_loss) != (None, None):
        raise TrtkitError("--limit and --max-task-loss are for tasks. Name some with --tasks.")
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise TrtkitError(f"--limit must be a number of questions, 1 or more, not {limit}.")
    if max_loss is not None and not 0 <= max_loss < 1:
        raise TrtkitError(f"--max-task-loss is a fraction of the source's score, such as 0.01, not {max_loss}.")
    return list(dict.fromkeys(names))


def _write(result: Report, output: str | Path) -> None:
    with atomic_folder(output) as folder:
        write_json(folder / "report.json", asdict(result))
        for name, render in (("report.md", markdown), ("report.html", html)):
            (folder / name).write_text(render(result), encoding="utf-8", errors="replace")
        # By this a later report knows the folder for trtkit's own.
        write_fields(folder, {"kind": "report", "files": record_files(folder)})
