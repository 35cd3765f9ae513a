"""The commands that measure or describe a model or the machine."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from trtkit.cli.options import AsJson, Backend, Device, Draft, KvCache, Layers, Model, Output, Quant, Threads, count
from trtkit.cli.printing import MISSED_LIMIT, print_result
from trtkit.progress import note


def report(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Checkpoints, engines or Hugging Face models.")],
    output: Output,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Plain text or JSON Lines. By default the model writes its own.")
    ] = None,
    windows: Annotated[int, count("Windows of text to measure on.")] = 8,
    window_len: Annotated[int | None, count("Tokens in each: 512, unless the model takes fewer.")] = None,
    max_kl: Annotated[float | None, Option(metavar="X", help="Exit with 1 if a mean KL is above this.")] = None,
    reference: Annotated[str | None, Option(metavar="MODEL", help="The source model, if it has moved.")] = None,
    quant: Annotated[
        list[str] | None, Option(metavar="Q", help="Of a Hugging Face model: int8 and fp8 by default. Repeatable.")
    ] = None,
    layers: Layers = None,
    kv_cache: KvCache = "auto",
    device: Annotated[str, Option(metavar="cpu|cuda|auto", help="Where native engines run and are timed.")] = "cpu",
    quick: Annotated[bool, Option("--quick", help="Only the headline figures: no blame, replies or speed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure what quantization cost, and find where: writes report.html, report.md and report.json."""
    from trtkit.report import report
    from trtkit.report.text import summary

    result = report(
        models,
        output,
        text=text,
        windows=windows,
        window_len=window_len,
        max_kl=max_kl,
        reference=reference,
        quant=quant or (),
        layers=layers,
        kv_cache=kv_cache,
        device=device,
        quick=quick,
    )
    print(json.dumps(asdict(result)) if as_json else summary(result))
    note(f"The whole report is in {output / 'report.html'}.")
    if not result.passed:
        raise typer.Exit(MISSED_LIMIT)


def inspect(
    model: Model,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Say whether the model fits this GPU.")] = None,
    batch_size: Annotated[int, count("Requests to size the KV cache for.")] = 1,
    seq_len: Annotated[int | None, count("Tokens in each of those requests.")] = None,
    tp: Annotated[int | None, count("Tensor-parallel ranks.")] = None,
    as_json: AsJson = False,
) -> None:
    """Describe a model, checkpoint or engine, and the memory that it needs."""
    from trtkit.inspection import inspect, render

    found = inspect(model, gpu=gpu, batch_size=batch_size, seq_len=seq_len, tp=tp)
    print(json.dumps(asdict(found), default=str) if as_json else render(found))


def bench(
    model: Model,
    quant: Quant = None,
    layers: Layers = None,
    kv_cache: KvCache = "auto",
    backend: Backend = "auto",
    device: Device = "auto",
    random_weights: Annotated[
        bool, Option("--random-weights", help="Time made-up weights, which needs only the model's config.")
    ] = False,
    concurrency: Annotated[int, count("Requests that arrive together.")] = 1,
    input_len: Annotated[int, count("Tokens in each prompt.")] = 128,
    output_len: Annotated[int, count("Tokens in each reply.")] = 128,
    runs: Annotated[int, count("Timed runs, of which the median is given.")] = 3,
    threads: Threads = None,
    prompt_lookup: Annotated[
        bool, Option(help="Guess tokens ahead from the text so far.", rich_help_panel="Speculation")
    ] = False,
    draft: Draft = None,
    as_json: AsJson = False,
) -> None:
    """Measure speed, latency and memory on this machine."""
    from trtkit.measure import bench

    measured = bench(
        model,
        quant=quant,
        layers=layers,
        kv_cache=kv_cache,
        backend=backend,
        device=device,
        random_weights=random_weights,
        concurrency=concurrency,
        input_len=input_len,
        output_len=output_len,
        runs=runs,
        threads=threads,
        prompt_lookup=prompt_lookup,
        draft=draft,
    )
    print_result({name: value for name, value in asdict(measured).items() if as_json or value is not None}, as_json)


def doctor(as_json: AsJson = False) -> None:
    """Show the GPUs, the libraries and their conflicts, which backends work, and how to mend the others."""
    from trtkit.doctor import diagnose, render

    found = diagnose()
    print(json.dumps(asdict(found)) if as_json else render(found))
