"""Checks the request, has it measured, and writes the folder."""

from __future__ import annotations

import os
import platform
import shlex
from collections.abc import Sequence
from dataclasses import asdict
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
    windows: int = 8,
    window_len: int | None = None,
    max_kl: float | None = None,
    reference: str | Path | None = None,
    quant: str | Sequence[str] = (),
    layers: str | None = None,
    kv_cache: str = "auto",
    device: str = "cpu",
    quick: bool = False,
) -> Report:
    """Compares checkpoints and engines with their source, and writes report.html, report.md and report.json.

    A Hugging Face model is measured in each format of `quant`: by default in INT8 and FP8, or as it is where
    `reference` names another. One that another tool has quantized needs its source as `reference`.
    `kv_cache` runs each with that cache. `quick` leaves out blame, replies and speed.
    A missed `max_kl` shows in `passed`. Nothing of the file `text` is in the result or the files without `quote_text`.
    """
    listed = [models] if isinstance(models, str | Path) else list(dict.fromkeys(models))
    quants = [quant] if isinstance(quant, str) else list(quant)
    if not listed or windows < 1 or (window_len is not None and window_len < 2):
        raise TrtkitError("A report needs at least one model, and at least one window of 2 tokens or more.")
    check_limit(max_kl)
    for name in quants or REPORT_QUANTS:  # a misspelt option is refused before any download
        Recipe(name, layers or DEFAULT_LAYERS, kv_cache=KvFormat(kv_cache))
    measuring = ReportOptions(
        None if text is None else Path(text), windows, window_len, kv_cache, choose_device(device), quick, quote_text
    )
    check_output(output)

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
    options |= {"windows": windows, "window-len": found.text.window_len, "max-kl": max_kl, "device": measuring.device}
    words += [f"--{name}={value}" for name, value in options.items() if value is not None]
    words += [flag for flag, is_given in (("--quote-text", quote_text), ("--quick", quick)) if is_given]
    result = Report(
        **vars(found),
        max_kl=max_kl,
        passed=max_kl is None or all(candidate.kl_mean <= max_kl for candidate in found.candidates),
        command=shlex.join(words),
        machine=f"{platform.system()} {platform.machine()}, {os.cpu_count()} CPUs, Python {platform.python_version()}",
        versions=installed_versions(_LIBRARIES),
    )
    _write(result, output)
    return result


def _write(result: Report, output: str | Path) -> None:
    with atomic_folder(output) as folder:
        write_json(folder / "report.json", asdict(result))
        for name, render in (("report.md", markdown), ("report.html", html)):
            (folder / name).write_text(render(result), encoding="utf-8", errors="replace")
        # By this a later report knows the folder for trtkit's own.
        write_fields(folder, {"kind": "report", "files": record_files(folder)})
