"""The commands. Each parses, calls the library and prints, and imports it only then, so that --help is quick."""

import io
import json
import os
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from trtkit.errors import AccuracyError, TrtkitError
from trtkit.progress import note

MISSED_LIMIT, BAD_INPUT = 1, 2

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
export = typer.Typer(no_args_is_help=True, help="Write a model in a form that another program loads.")
app.add_typer(export, name="export")

Model = Annotated[
    str, Argument(metavar="MODEL", help="A hub id, or the folder of a Hugging Face model, a checkpoint or an engine.")
]
Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new or empty folder, or an earlier output.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto takes the GPU where there is a usable one.")]
Backend = Annotated[
    str, Option(metavar="auto|trtllm|native", help="auto takes TensorRT-LLM where it can build the model as it is.")
]
Quant = Annotated[
    str | None, Option(metavar="int8|fp8|fp8-w8a8|none", help="int8 by default; a checkpoint or engine keeps its own.")
]
Layers = Annotated[
    str | None, Option(metavar="ffn|all", help="ffn by default; all adds attention and the output head.")
]

Dtype = Annotated[
    str, Option(metavar="auto|bfloat16|float16|float32", help="Of the float weights. auto keeps a 16-bit model's own.")
]
Lora = Annotated[str | None, Option(metavar="ADAPTER", help="A PEFT LoRA adapter to merge in.")]


def _count(text: str, panel: str | None = None) -> Any:
    return Option(min=1, metavar="N", help=text, rich_help_panel=panel)


def _sampling(text: str, metavar: str | None = "X") -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Sampling")


Tp = Annotated[int | None, _count("Tensor-parallel ranks.", "Splitting over GPUs")]
Pp = Annotated[int | None, _count("Pipeline stages.", "Splitting over GPUs")]
Ep = Annotated[int | None, _count("Of the tensor-parallel ranks, how many divide the experts.", "Splitting over GPUs")]
MaxBatchSize = Annotated[int | None, _count("Requests running at once.", "Limits")]
MaxSeqLen = Annotated[int | None, _count("Tokens in a prompt and its reply together.", "Limits")]
MaxNumTokens = Annotated[int | None, _count("Tokens in one step.", "Limits")]
KvCacheTokens = Annotated[int | None, _count("Size of the KV cache. By default it follows free memory.", "Limits")]
Threads = Annotated[int | None, _count("CPU threads. By default, one for each core.", "Limits")]
MaxQueue = Annotated[
    int, Option(min=0, metavar="N", help="Replies that may wait beyond a full batch.", rich_help_panel="Limits")
]
Host = Annotated[str, Option(metavar="ADDRESS", help="Only this machine can connect, unless you give another.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="N")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"trtkit {version('trtkit')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """From a Hugging Face model to a quantized engine, on any machine."""


@app.command()
def run(
    model: Model,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Without one: a chat at a terminal, else the standard input.")
    ] = None,
    input_file: Annotated[
        Path | None, Option("--input", metavar="FILE", help="A prompt a line, or JSON Lines. - is the standard input.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, without the chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The chat's system message.")] = None,
    quant: Quant = None,
    layers: Layers = None,
    backend: Backend = "auto",
    device: Device = "auto",
    as_json: Annotated[bool, Option("--json", help="Print a line of JSON for each request.")] = False,
    max_tokens: Annotated[int, _count("The longest reply.", "Sampling")] = 512,
    temperature: Annotated[
        float | None, _sampling("0 (greedy) by default, or 1 with --top-k, --top-p, --min-p or --seed.")
    ] = None,
    top_k: Annotated[int | None, _sampling("Keep the N likeliest tokens.", "N")] = None,
    top_p: Annotated[float | None, _sampling("Keep the fewest tokens that hold this share of probability.")] = None,
    min_p: Annotated[float | None, _sampling("Keep tokens with at least this share of the likeliest's.")] = None,
    seed: Annotated[int | None, _sampling("Makes sampled replies repeatable.", "N")] = None,
    repetition_penalty: Annotated[float, _sampling("Above 1, discourages tokens of the prompt and reply.")] = 1.0,
    presence_penalty: Annotated[float, _sampling("Taken from the logit of each token of the reply.")] = 0.0,
    frequency_penalty: Annotated[float, _sampling("The same, for each time that it occurs.")] = 0.0,
    stop: Annotated[list[str] | None, _sampling("End the reply before this text. May be repeated.", "TEXT")] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Go on past end tokens.", rich_help_panel="Sampling")
    ] = False,
    logprobs: Annotated[int | None, _sampling("With --json: log-probabilities, with N alternatives.", "N")] = None,
    max_batch_size: MaxBatchSize = None,
    max_seq_len: MaxSeqLen = None,
    max_num_tokens: MaxNumTokens = None,
    kv_cache_tokens: KvCacheTokens = None,
    threads: Threads = None,
) -> None:
    """Generate text. Downloads, converts, quantizes and builds first if need be, once."""
    from trtkit.llm import LLM
    from trtkit.runtime.params import SamplingParams
    from trtkit.runtime.prompt_file import STDIN, Entry, read_entries, read_text
    from trtkit.terminal import Runner

    given = {"top_k": top_k, "top_p": top_p, "min_p": min_p, "seed": seed}
    randomness: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    params = SamplingParams(
        max_tokens=max_tokens,
        temperature=float(bool(randomness)) if temperature is None else temperature,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        stop=stop or (),
        ignore_eos=ignore_eos,
        logprobs=logprobs,
        **randomness,
    )
    if logprobs is not None and not as_json:
        raise TrtkitError("--logprobs needs --json.")
    if input_file and prompt is not None:
        raise TrtkitError("Give a prompt or --input, not both.")
    if prompt is None and not input_file and not sys.stdin.isatty():
        prompt = read_text(STDIN).rstrip("\n")
    entries = read_entries(input_file, params) if input_file else []
    if prompt is not None:
        entries = [Entry({"prompt": prompt}, params)]
    if as_json and not entries:
        raise TrtkitError("--json needs a prompt or --input.")

    with LLM(
        model,
        quant=quant,
        layers=layers,
        backend=backend,
        device=device,
        logits=any(entry.params.logprobs is not None for entry in entries),
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
        kv_cache_tokens=kv_cache_tokens,
        threads=threads,
    ) as llm:
        runner = Runner(llm, raw, system)
        if not entries:
            runner.converse(params)
        elif input_file or as_json:
            runner.batch(entries, as_json)
        else:
            runner.stream(entries[0])


@app.command()
def convert(
    model: Model,
    output: Output,
    dtype: Dtype = "auto",
    lora: Lora = None,
    tp: Tp = None,
    pp: Pp = None,
    ep: Ep = None,
    as_json: AsJson = False,
) -> None:
    """Write a Hugging Face model as a TensorRT-LLM checkpoint."""
    from trtkit.convert import convert

    _print_checkpoint(convert(model, output, dtype=dtype, tp=tp, pp=pp, ep=ep, lora=lora), as_json)


@app.command()
def quantize(
    model: Model,
    output: Output,
    quant: Annotated[
        str, Option(metavar="int8|fp8|fp8-w8a8", help="Weight-only INT8 or FP8, or FP8 weights and activations.")
    ] = "int8",
    layers: Annotated[str, Option(metavar="ffn|all", help="all adds attention and the output head.")] = "ffn",
    text: Annotated[
        Path | None, Option(metavar="FILE", help="To calibrate and tune on. By default the model writes its own.")
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Choose the codes by GPTQ, and keep the most sensitive parts in 16 bits.")
    ] = False,
    max_kl: Annotated[
        float | None, Option(metavar="X", help="Tune, keeping as few parts as meet this KL; else exit with 1.")
    ] = None,
    dtype: Dtype = "auto",
    lora: Lora = None,
    tp: Tp = None,
    pp: Pp = None,
    ep: Ep = None,
    as_json: AsJson = False,
) -> None:
    """Quantize a Hugging Face model or a float checkpoint through ModelOpt."""
    from trtkit.quantize import quantize

    storage: dict[str, Any] = {"dtype": dtype, "tp": tp, "pp": pp, "ep": ep, "lora": lora}
    folder = quantize(model, output, quant=quant, layers=layers, text=text, tune=tune, max_kl=max_kl, **storage)
    _print_checkpoint(folder, as_json)


@app.command()
def build(
    model: Model,
    output: Output,
    flags: Annotated[list[str] | None, Argument(metavar="[-- FLAGS]", help="More flags for trtllm-build.")] = None,
    backend: Backend = "auto",
    max_batch_size: MaxBatchSize = None,
    max_seq_len: MaxSeqLen = None,
    max_num_tokens: MaxNumTokens = None,
    logits: Annotated[
        bool, Option("--logits", help="A trtllm engine returns logits and log-probabilities, and reuses no KV blocks.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would be built, and write nothing.")] = False,
    as_json: AsJson = False,
) -> None:
    """Build an engine: a folder that is complete by itself and can be moved."""
    from trtkit.build import build

    built = build(
        model,
        output,
        backend=backend,
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
        logits=logits,
        flags=flags or (),
        dry_run=dry_run,
    )
    _print_result({name: value for name, value in asdict(built).items() if value or as_json}, as_json)


@app.command()
def report(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="Checkpoints, engines or Hugging Face models.")],
    output: Output,
    text: Annotated[
        Path | None, Option(metavar="FILE", help="Plain text or JSON Lines. By default the model writes its own.")
    ] = None,
    windows: Annotated[int, _count("Windows of text to measure on.")] = 8,
    window_len: Annotated[int | None, _count("Tokens in each: 512, unless the model takes fewer.")] = None,
    max_kl: Annotated[float | None, Option(metavar="X", help="Exit with 1 if a mean KL is above this.")] = None,
    reference: Annotated[str | None, Option(metavar="MODEL", help="The source model, if it has moved.")] = None,
    quant: Annotated[
        list[str] | None, Option(metavar="Q", help="Of a Hugging Face model: int8 and fp8 by default. Repeatable.")
    ] = None,
    layers: Layers = None,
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
        device=device,
        quick=quick,
    )
    print(json.dumps(asdict(result)) if as_json else summary(result))
    note(f"The whole report is in {output / 'report.html'}.")
    if not result.passed:
        raise typer.Exit(MISSED_LIMIT)


@export.command()
def hf(model: Model, output: Output, quant: Quant = None, layers: Layers = None, as_json: AsJson = False) -> None:
    """Write the weights in ModelOpt's Hugging Face layout, for TensorRT-LLM's PyTorch backend."""
    from trtkit.export import export_hf

    _print_checkpoint(export_hf(model, output, quant=quant, layers=layers), as_json)


@export.command("triton")
def export_triton(
    model: Model,
    output: Output,
    name: Annotated[str, Option("--name", metavar="NAME", help="What clients call the model.")] = "ensemble",
    image: Annotated[str | None, Option("--image", metavar="IMAGE", help="Another image of Triton than 26.05.")] = None,
    quant: Quant = None,
    layers: Layers = None,
    backend: Backend = "auto",
    device: Device = "auto",
    max_batch_size: MaxBatchSize = None,
    max_seq_len: MaxSeqLen = None,
    max_num_tokens: MaxNumTokens = None,
    kv_cache_tokens: KvCacheTokens = None,
    threads: Threads = None,
    max_queue: MaxQueue = 1024,
    as_json: AsJson = False,
) -> None:
    """Write a model repository for Triton Inference Server, and say how to start it."""
    from trtkit.serve import export_triton

    repository = export_triton(
        model,
        output,
        name=name,
        image=image,
        quant=quant,
        layers=layers,
        backend=backend,
        device=device,
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
        kv_cache_tokens=kv_cache_tokens,
        threads=threads,
        max_queue=max_queue,
    )
    _print_result({name: value for name, value in asdict(repository).items() if value or as_json}, as_json)


@app.command()
def triton(
    repository: Annotated[Path, Argument(metavar="DIR", help="The output of `trtkit export triton`.")],
    flags: Annotated[list[str] | None, Argument(metavar="[-- FLAGS]", help="More flags for tritonserver.")] = None,
    host: Host = "127.0.0.1",
    http_port: Port = 8000,
    grpc_port: Port = 8001,
    metrics_port: Port = 8002,
) -> None:
    """Try a model repository on the real Triton server, without Docker. Installs the server on first use."""
    from trtkit.serve import run_triton

    run_triton(
        repository, host=host, http_port=http_port, grpc_port=grpc_port, metrics_port=metrics_port, flags=flags or ()
    )


@app.command()
def serve(
    model: Model,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="For clients. By default, MODEL.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", help="Clients must give it. Or set TRTKIT_API_KEY.")] = None,
    quant: Quant = None,
    layers: Layers = None,
    backend: Backend = "auto",
    device: Device = "auto",
    logits: Annotated[bool, Option("--logits", help="Lets TensorRT-LLM return log-probabilities.")] = False,
    max_batch_size: MaxBatchSize = None,
    max_seq_len: MaxSeqLen = None,
    max_num_tokens: MaxNumTokens = None,
    kv_cache_tokens: KvCacheTokens = None,
    threads: Threads = None,
    max_queue: MaxQueue = 1024,
    max_body_bytes: Annotated[int, _count("The largest request.", "Limits")] = 4 * 2**20,
    drain_seconds: Annotated[int, _count("How long a shutdown waits for requests.", "Limits")] = 30,
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    from trtkit.serve import serve

    serve(
        model,
        host=host,
        port=port,
        name=name,
        # Read here, since Typer would take an empty variable for none, and open the server to all.
        api_key=os.environ.get("TRTKIT_API_KEY") if api_key is None else api_key,
        quant=quant,
        layers=layers,
        backend=backend,
        device=device,
        logits=logits,
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
        kv_cache_tokens=kv_cache_tokens,
        threads=threads,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        drain_seconds=drain_seconds,
    )


@app.command()
def inspect(
    model: Model,
    gpu: Annotated[str | None, Option(metavar="NAME", help="Say whether the model fits this GPU.")] = None,
    batch_size: Annotated[int, _count("Requests to size the KV cache for.")] = 1,
    seq_len: Annotated[int | None, _count("Tokens in each of those requests.")] = None,
    tp: Annotated[int | None, _count("Tensor-parallel ranks.")] = None,
    as_json: AsJson = False,
) -> None:
    """Describe a model, checkpoint or engine, and the memory that it needs."""
    from trtkit.inspection import inspect, render

    found = inspect(model, gpu=gpu, batch_size=batch_size, seq_len=seq_len, tp=tp)
    print(json.dumps(asdict(found), default=str) if as_json else render(found))


@app.command()
def bench(
    model: Model,
    quant: Quant = None,
    layers: Layers = None,
    backend: Backend = "auto",
    device: Device = "auto",
    random_weights: Annotated[
        bool, Option("--random-weights", help="Time made-up weights, which needs only the model's config.")
    ] = False,
    concurrency: Annotated[int, _count("Requests that arrive together.")] = 1,
    input_len: Annotated[int, _count("Tokens in each prompt.")] = 128,
    output_len: Annotated[int, _count("Tokens in each reply.")] = 128,
    runs: Annotated[int, _count("Timed runs, of which the median is given.")] = 3,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure prefill and decode speed on this machine."""
    from trtkit.measure import bench

    measured = bench(
        model,
        quant=quant,
        layers=layers,
        backend=backend,
        device=device,
        random_weights=random_weights,
        concurrency=concurrency,
        input_len=input_len,
        output_len=output_len,
        runs=runs,
        threads=threads,
    )
    _print_result(asdict(measured), as_json)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Show the GPUs, the libraries and their conflicts, which backends work, and how to mend the others."""
    from trtkit.doctor import diagnose, render

    found = diagnose()
    print(json.dumps(asdict(found)) if as_json else render(found))


def _print_checkpoint(folder: Path, as_json: bool) -> None:
    from trtkit.model.manifest import read_manifest

    manifest = read_manifest(folder)
    size = sum(file["size"] for file in manifest.files.values())
    recipe = asdict(manifest.recipe) if as_json else manifest.recipe
    fields = {"folder": folder, "family": manifest.spec.family, "dtype": manifest.dtype}
    _print_result(fields | {"recipe": recipe, "bytes": size}, as_json)


def _print_result(fields: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(fields, default=str))
        return
    width = max(map(len, fields)) + 2
    for name, value in fields.items():
        if isinstance(value, dict):
            value = [f"{key}: {item}" for key, item in value.items()]
        lines = value if isinstance(value, list | tuple) else [f"{value:,}" if type(value) is int else value]
        print(name.replace("_", " ").ljust(width) + f"\n{' ' * width}".join(map(str, lines)))


class _Signalled(BaseException):
    """Unwinds like Ctrl-C, so that unfinished output is removed."""


def _raise_signalled(number: int, _: object) -> NoReturn:
    raise _Signalled(number)


def main() -> None:
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _raise_signalled)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)
    try:
        app(prog_name="trtkit")
    except TrtkitError as error:
        _fail(f"error: {error}", MISSED_LIMIT if isinstance(error, AccuracyError) else BAD_INPUT)
    except MemoryError:
        _fail("error: Out of memory. Lower the limits, or use --layers all for smaller weights.", BAD_INPUT)
    except OSError as error:
        # If the output is what failed, Python would try it again on the way out, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _fail(f"error: {error}", BAD_INPUT)
    except _Signalled as signalled:
        _fail("\nTerminated.", 128 + signalled.args[0])
    except SystemExit as request:
        if request.code == 128 + signal.SIGINT:  # Typer's answer to Ctrl-C
            note("\nInterrupted.")
        raise


def _fail(message: str, status: int) -> NoReturn:
    note(message)
    sys.exit(status)
