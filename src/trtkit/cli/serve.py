"""The commands that serve a model."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trtkit.cli.options import (
    AsJson,
    Backend,
    Device,
    Draft,
    Host,
    KvCache,
    KvCacheTokens,
    Layers,
    MaxBatchSize,
    MaxNumTokens,
    MaxQueue,
    MaxSeqLen,
    Model,
    Port,
    PromptLookup,
    Quant,
    Threads,
    count,
)
from trtkit.cli.printing import print_result

SharePrefixes = Annotated[
    bool, Option("--share-prefixes", help="Reuse KV blocks across callers, who can then guess each other's prompts.")
]


def serve(
    model: Model,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="For clients. By default, MODEL.")] = None,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help="Clients must give one. May be repeated. Or set TRTKIT_API_KEY.")
    ] = None,
    share_prefixes: SharePrefixes = False,
    quant: Quant = None,
    layers: Layers = None,
    kv_cache: KvCache = "auto",
    backend: Backend = "auto",
    device: Device = "auto",
    logits: Annotated[bool, Option("--logits", help="Lets TensorRT-LLM return log-probabilities.")] = False,
    max_batch_size: MaxBatchSize = None,
    max_seq_len: MaxSeqLen = None,
    max_num_tokens: MaxNumTokens = None,
    kv_cache_tokens: KvCacheTokens = None,
    threads: Threads = None,
    prompt_lookup: PromptLookup = None,
    draft: Draft = None,
    max_queue: MaxQueue = 1024,
    max_body_bytes: Annotated[int, count("The largest request.", "Limits")] = 4 * 2**20,
    drain_seconds: Annotated[int, count("How long a shutdown waits for requests.", "Limits")] = 30,
) -> None:
    """Serve a model over HTTP, with OpenAI's API."""
    from trtkit.serve import serve

    serve(
        model,
        host=host,
        port=port,
        name=name,
        # Read here, since Typer would take an empty variable for none, and open the server to all.
        api_key=api_key or os.environ.get("TRTKIT_API_KEY"),
        share_prefixes=share_prefixes,
        quant=quant,
        layers=layers,
        kv_cache=kv_cache,
        backend=backend,
        device=device,
        logits=logits,
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
        kv_cache_tokens=kv_cache_tokens,
        threads=threads,
        prompt_lookup=prompt_lookup,
        draft=draft,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        drain_seconds=drain_seconds,
    )


def export_triton(
    model: Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="A new folder, or a repository to add the model to.")
    ],
    name: Annotated[str, Option("--name", metavar="NAME", help="What clients call the model.")] = "ensemble",
    image: Annotated[str | None, Option("--image", metavar="IMAGE", help="Another image of Triton than 26.05.")] = None,
    quant: Quant = None,
    layers: Layers = None,
    kv_cache: KvCache = "auto",
    backend: Backend = "auto",
    device: Device = "auto",
    max_batch_size: MaxBatchSize = None,
    max_seq_len: MaxSeqLen = None,
    max_num_tokens: MaxNumTokens = None,
    kv_cache_tokens: KvCacheTokens = None,
    threads: Threads = None,
    prompt_lookup: PromptLookup = None,
    max_queue: MaxQueue = 1024,
    share_prefixes: SharePrefixes = False,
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
        kv_cache=kv_cache,
        backend=backend,
        device=device,
        max_batch_size=max_batch_size,
        max_seq_len=max_seq_len,
        max_num_tokens=max_num_tokens,
        kv_cache_tokens=kv_cache_tokens,
        threads=threads,
        prompt_lookup=prompt_lookup,
        max_queue=max_queue,
        share_prefixes=share_prefixes,
    )
    print_result({name: value for name, value in asdict(repository).items() if value or as_json}, as_json)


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
