"""The command that measures what quantization cost."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trtkit.cli.options import AsJson, KvCache, Layers, Output, count, quant_option
from trtkit.cli.printing import MISSED_LIMIT
from trtkit.progress import note


def report(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Checkpoints, engines or Hugging Face models.")],
    output: Output,
    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text, or chat logs as JSON Lines. By default the model writes its own."),
    ] = None,
    quote_text: Annotated[
        bool, Option("--quote-text", help="Show the words of --text where the predictions moved most.")
    ] = False,
    windows: Annotated[int | None, count("Windows to measure on: 8 of text, or 32 conversations.")] = None,
    window_len: Annotated[
        int | None, count("Tokens in each: 512, or 4,096 of a conversation. At most the model's length.")
    ] = None,
    max_kl: Annotated[float | None, Option(metavar="X", help="Exit with 1 if a mean KL is above this.")] = None,
    tasks: Annotated[
        list[str] | None, Option(metavar="TASK,...", help="lm-evaluation-harness's tasks, by name or as YAML files.")
    ] = None,
    limit: Annotated[int | None, count("Questions of each task. All by default.")] = None,
    max_task_loss: Annotated[
        float | None, Option(metavar="X", help="Exit with 1 if a score loses more than this fraction of the source's.")
    ] = None,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="The source model: needed if it has moved, or if another tool quantized MODEL."),
    ] = None,
    quant: Annotated[
        list[str] | None, quant_option("To try on a Hugging Face model, or none. Repeatable. int8 and fp8 by default.")
    ] = None,
    layers: Layers = None,
    kv_cache: KvCache = "auto",
    device: Annotated[str, Option(metavar="cpu|cuda|auto", help="Where native engines run and are timed.")] = "cpu",
    quick: Annotated[bool, Option("--quick", help="Only the headline figures: no blame, replies or speed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure what quantization cost, and find where: writes report.html, report.md and report.json."""
    from trtkit.report import report
    from trtkit.report.plain_text import summary

    result = report(
        models,
        output,
        text=text,
        quote_text=quote_text,
        windows=windows,
        window_len=window_len,
        max_kl=max_kl,
        reference=reference,
        quant=quant or (),
        layers=layers,
        kv_cache=kv_cache,
        device=device,
        quick=quick,
        tasks=tasks or (),
        limit=limit,
        max_task_loss=max_task_loss,
    )
    print(json.dumps(asdict(result)) if as_json else summary(result))
    note(f"The whole report is in {output / 'report.html'}.")
    if not result.passed:
        raise typer.Exit(MISSED_LIMIT)
