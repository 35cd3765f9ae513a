"""The commands that describe or time a model or the machine."""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from trtkit.cli.options import AsJson, KvCache, Model, count, engine_options
from trtkit.cli.printing import print_result
from trtkit.runtime.config import LIMIT_OPTIONS


def inspect(
    model: Model,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Say which formats and backends run on this GPU.")] = None,
    batch_size: Annotated[int, count("Requests to size the KV cache for.")] = 1,
    seq_len: Annotated[int | None, count("Tokens in each of those requests.")] = None,
    tp: Annotated[int | None, count("Tensor-parallel ranks.")] = None,
    kv_cache: KvCache = "auto",
    as_json: AsJson = False,
) -> None:
    """Describe a model, checkpoint or engine, and the memory that it needs."""
    from trtkit.inspection import inspect, render

    found = inspect(model, gpu=gpu, batch_size=batch_size, seq_len=seq_len, tp=tp, kv_cache=kv_cache)
    print(json.dumps(asdict(found), default=str) if as_json else render(found))


@engine_options(without=(*LIMIT_OPTIONS, "kv_cache_tokens", "logits", "prompt_lookup", "loras"))
def bench(
    model: Model,
    random_weights: Annotated[
        bool, Option("--random-weights", help="Time made-up weights, which needs only the model's config.")
    ] = False,
    concurrency: Annotated[int, count("Requests that arrive together.")] = 1,
    input_len: Annotated[int, count("Tokens in each prompt.")] = 128,
    output_len: Annotated[int, count("Tokens in each reply.")] = 128,
    runs: Annotated[int, count("Timed runs, of which the median is given.")] = 3,
    prompt_lookup: Annotated[
        bool, Option(help="Draft tokens from n-gram matches in the text so far.", rich_help_panel="Speculation")
    ] = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Measure speed, latency and memory on this machine."""
    from trtkit.bench import bench

    measured = bench(
        model,
        random_weights=random_weights,
        concurrency=concurrency,
        input_len=input_len,
        output_len=output_len,
        runs=runs,
        prompt_lookup=prompt_lookup,
        **options,
    )
    print_result({name: value for name, value in asdict(measured).items() if as_json or value is not None}, as_json)


def doctor(as_json: AsJson = False) -> None:
    """Show the GPUs, the libraries and their conflicts, which backends work, and how to mend the others."""
    from trtkit.doctor import diagnose, render

    found = diagnose()
    print(json.dumps(asdict(found)) if as_json else render(found))
