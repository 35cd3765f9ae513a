"""The options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtkit.errors import TrtkitError
from trtkit.runtime.config import option_defaults

FORMAT_NAMES = "int8, fp8, fp8-w8a8, int4, nvfp4, nvfp4-w4a4"


def quant_option(text: str) -> Any:
    return Option(metavar="FORMAT", help=text, autocompletion=lambda: FORMAT_NAMES.split(", "))


Model = Annotated[
    str, Argument(metavar="MODEL", help="A hub id, or the folder of a Hugging Face model, a checkpoint or an engine.")
]
Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="A new or empty folder, or an earlier output.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda", help="auto takes the GPU where there is a usable one.")]
Backend = Annotated[
    str,
    Option(
        metavar="NAME",
        help="trtllm, tensorrt, native or transformers. auto takes TensorRT-LLM where it can build the model as it is, "
        "then native, then transformers.",
    ),
]
Quant = Annotated[
    str | None, quant_option(f"{FORMAT_NAMES} or none. int8 by default; what is quantized keeps its own.")
]
Layers = Annotated[
    str | None, Option(metavar="ffn|all", help="ffn by default; all adds attention and the output head.")
]
KvCache = Annotated[
    str, Option(metavar="auto|int8|fp8", help="How keys and values are stored. auto is 16 bits, or the model's own.")
]

Dtype = Annotated[
    str, Option(metavar="auto|bfloat16|float16|float32", help="Of the float weights. auto keeps a 16-bit model's own.")
]
Lora = Annotated[list[str] | None, Option(metavar="ADAPTER", help="A PEFT LoRA adapter to merge in. Repeatable.")]
Loras = Annotated[
    list[str] | None,
    Option("--lora", metavar="NAME=ADAPTER", help="A PEFT LoRA adapter that requests can choose. Repeatable."),
]


def count(text: str, panel: str | None = None) -> Any:
    return Option(min=1, metavar="N", help=text, rich_help_panel=panel)


def sampling(text: str, metavar: str | None = "X") -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Sampling")


Tp = Annotated[int | None, count("Tensor-parallel ranks.", "Splitting over GPUs")]
Pp = Annotated[int | None, count("Pipeline stages.", "Splitting over GPUs")]
Ep = Annotated[int | None, count("Of the tensor-parallel ranks, how many divide the experts.", "Splitting over GPUs")]
MaxBatchSize = Annotated[int | None, count("Requests running at once.", "Limits")]
MaxSeqLen = Annotated[int | None, count("Tokens in a prompt and its reply together.", "Limits")]
MaxNumTokens = Annotated[int | None, count("Tokens in one step.", "Limits")]
KvCacheTokens = Annotated[int | None, count("Size of the KV cache. By default it follows free memory.", "Limits")]
Threads = Annotated[int | None, count("CPU threads. By default, one for each core.", "Limits")]
PromptLookup = Annotated[
    bool | None,
    Option(
        "--prompt-lookup/--no-prompt-lookup",
        help="Draft tokens from n-gram matches in the text so far. On by default on a CPU.",
        rich_help_panel="Speculation",
    ),
]
Draft = Annotated[
    str | None,
    Option(metavar="MODEL", help="A smaller model that proposes draft tokens.", rich_help_panel="Speculation"),
]
Logits = Annotated[bool, Option("--logits", help="Lets TensorRT-LLM return log-probabilities.")]
MaxQueue = Annotated[
    int, Option(min=0, metavar="N", help="Replies that may wait beyond a full batch.", rich_help_panel="Limits")
]
Host = Annotated[str, Option(metavar="ADDRESS", help="Only this machine can connect, unless you give another.")]
Port = Annotated[int, Option(min=0, max=65535, metavar="N")]

# How each field of `EngineConfig` is spelled and explained. Its default comes from there.
_ENGINE_OPTIONS = {
    "quant": Quant,
    "layers": Layers,
    "kv_cache": KvCache,
    "backend": Backend,
    "device": Device,
    "logits": Logits,
    "max_batch_size": MaxBatchSize,
    "max_seq_len": MaxSeqLen,
    "max_num_tokens": MaxNumTokens,
    "kv_cache_tokens": KvCacheTokens,
    "threads": Threads,
    "prompt_lookup": PromptLookup,
    "draft": Draft,
    "tp": Tp,
    "pp": Pp,
    "ep": Ep,
    "loras": Loras,
}
_CommandFunction = Callable[..., None]


def named_loras(values: list[str], *, may_be_unnamed: bool = False) -> dict[str, str]:
    """An adapter without a name goes by its folder or hub id."""
    loras: dict[str, str] = {}
    for value in values:
        is_unnamed = "=" not in value or Path(value).is_dir()  # a training run's folder may be called lr=1e-4
        name, adapter = (value, value) if is_unnamed else value.split("=", 1)
        if not (name and adapter) or (is_unnamed and not may_be_unnamed):
            raise TrtkitError(
                f"--lora {value} is not NAME=ADAPTER. Give the name by which requests choose it, or merge it into the "
                "model with `trtkit quantize MODEL --lora ADAPTER`."
            )
        if name in loras:
            raise TrtkitError(f"Two adapters are named {name}. Give each --lora a name of its own.")
        loras[name] = adapter
    return loras


def engine_options(*, without: tuple[str, ...] = ()) -> Callable[[_CommandFunction], _CommandFunction]:
    """Offers the options of `EngineConfig` in the place of a command's `**options`, which receives them."""

    def decorate(command: _CommandFunction) -> _CommandFunction:
        *own, _ = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=_ENGINE_OPTIONS[name])
            for name, default in option_defaults().items()
            if name not in without
        ]

        @wraps(command)
        def with_options(**options: Any) -> None:
            if "loras" not in without:
                options["loras"] = named_loras(options["loras"] or [])
            command(**options)

        # Typer reads a function's signature and its annotations.
        with_options.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return with_options

    return decorate
