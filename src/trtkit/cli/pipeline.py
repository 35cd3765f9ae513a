"""The commands that write a model in its next form."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtkit.cli.options import (
    FORMAT_NAMES,
    AsJson,
    Backend,
    Dtype,
    Ep,
    Layers,
    Lora,
    MaxBatchSize,
    MaxNumTokens,
    MaxSeqLen,
    Model,
    Output,
    Pp,
    Quant,
    Tp,
    quant_option,
)
from trtkit.cli.printing import print_checkpoint, print_result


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
    """Write a Hugging Face model as a checkpoint. One that is quantized keeps its codes."""
    from trtkit.convert import convert

    print_checkpoint(convert(model, output, dtype=dtype, tp=tp, pp=pp, ep=ep, lora=lora), as_json)


def quantize(
    model: Model,
    output: Output,
    quant: Annotated[
        str | None, quant_option(f"{FORMAT_NAMES}. int8 by default. w8a8 and w4a4 round activations too.")
    ] = None,
    layers: Layers = None,
    group_size: Annotated[
        int | None, Option(metavar="64|128", help="Columns that share a scale in int4. 128 where the model allows.")
    ] = None,
    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="Text or chat logs to calibrate and tune on. By default the model writes its own."),
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Choose the codes by calibration, and give sensitive parts more bits.")
    ] = False,
    bits: Annotated[
        float | None, Option(metavar="B", help="Tune to this mean number of bits a weight, scales included.")
    ] = None,
    max_kl: Annotated[
        float | None, Option(metavar="X", help="Tune to the smallest size that meets this KL; else exit with 1.")
    ] = None,
    kv_cache: Annotated[str, Option(metavar="auto|int8|fp8", help="Calibrate scales for an 8-bit KV cache.")] = "auto",
    dtype: Dtype = "auto",
    lora: Lora = None,
    tp: Tp = None,
    pp: Pp = None,
    ep: Ep = None,
    as_json: AsJson = False,
) -> None:
    """Quantize a Hugging Face model or a float checkpoint through ModelOpt."""
    from trtkit.model.recipe import DEFAULT_LAYERS, DEFAULT_QUANT
    from trtkit.quantize import quantize

    quant, layers = DEFAULT_QUANT if quant is None else quant, DEFAULT_LAYERS if layers is None else layers
    storage: dict[str, Any] = {"dtype": dtype, "tp": tp, "pp": pp, "ep": ep, "lora": lora}
    tuning: dict[str, Any] = {"text": text, "tune": tune, "bits": bits, "max_kl": max_kl}
    formats: dict[str, Any] = {"quant": quant, "layers": layers, "group_size": group_size, "kv_cache": kv_cache}
    folder = quantize(model, output, **formats, **tuning, **storage)
    print_checkpoint(folder, as_json)


def build(
    model: Model,
    output: Output,
    flags: Annotated[list[str] | None, Argument(metavar="[-- FLAGS]", help="More flags for trtllm-build.")] = None,
    backend: Backend = "auto",
    gpu: Annotated[
        str | None,
        Option(metavar="NAME", help="The GPU of a tensorrt engine or a trtllm dry run, such as h100. Else this one."),
    ] = None,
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
    from trtkit.storage.manifest import read_manifest, weights_in_words

    built = build(
        model,
        output,
        backend=backend,
        gpu=gpu,
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
        logits=logits,
        flags=flags or (),
        dry_run=dry_run,
    )
    fields = asdict(built) | {"recipe": None if dry_run else weights_in_words(read_manifest(built.folder))}
    print_result({name: value for name, value in fields.items() if value or as_json}, as_json)


def export_hf(
    model: Model,
    output: Output,
    quant: Quant = None,
    layers: Layers = None,
    format: Annotated[
        str,
        Option(
            metavar="modelopt|compressed-tensors",
            help="For TensorRT-LLM's PyTorch backend, or for vLLM, SGLang and transformers.",
        ),
    ] = "modelopt",
    tp: Tp = None,
    pp: Pp = None,
    ep: Ep = None,
    as_json: AsJson = False,
) -> None:
    """Write the weights as a Hugging Face folder that other runtimes load."""
    from trtkit.build.trtllm.pytorch.serving import serve_command
    from trtkit.export import export_hf

    folder = export_hf(model, output, quant=quant, layers=layers, format=format, tp=tp, pp=pp, ep=ep)
    print_checkpoint(folder, as_json, command=serve_command(folder) if format == "modelopt" else None)


def export_onnx(
    model: Model,
    output: Output,
    quant: Quant = None,
    layers: Layers = None,
    max_batch_size: MaxBatchSize = None,
    max_seq_len: MaxSeqLen = None,
    max_num_tokens: MaxNumTokens = None,
    as_json: AsJson = False,
) -> None:
    """Write the ONNX graph that TensorRT is given. trtkit runs the folder on the CPU, through onnxruntime."""
    from trtkit.export import export_onnx

    limits = {"max_batch_size": max_batch_size, "max_seq_len": max_seq_len, "max_num_tokens": max_num_tokens}
    print_checkpoint(export_onnx(model, output, quant=quant, layers=layers, **limits), as_json)
