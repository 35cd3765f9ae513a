"""The commands that serve a model."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtkit.cli.options import AsJson, Host, MaxQueue, Model, Port, count, engine_options
from trtkit.cli.printing import print_result
from trtkit.serve import limits

SharePrefixes = Annotated[
    bool, Option("--share-prefixes", help="Reuse KV blocks across callers, who can then guess each other's prompts.")
]


@engine_options()
def serve(
    model: Model,
    host: Host = limits.DEFAULT_HOST,
    port: Port = limits.DEFAULT_HTTP_PORT,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="For clients. By default, MODEL.")] = None,
    api_key: Annotated[
        list[str] | None, Option(metavar="KEY", help="Clients must give one. May be repeated. Or set TRTKIT_API_KEY.")
    ] = None,
    share_prefixes: SharePrefixes = False,
    allowed_origins: Annotated[
        list[str] | None, Option(metavar="ORIGIN", help="Whose pages may call from a browser. May be repeated.")
    ] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template, in place of the model's own.")
    ] = None,
    generation_config: Annotated[
        bool, Option(help="Take the sampling defaults from generation_config.json.", rich_help_panel="Requests")
    ] = True,
    log_requests: Annotated[
        bool, Option(help="Write a line for each request, without its text.", rich_help_panel="Requests")
    ] = True,
    max_queue: MaxQueue = limits.DEFAULT_MAX_QUEUE,
    max_body_bytes: Annotated[int, count("The largest request.", "Limits")] = limits.DEFAULT_MAX_BODY_BYTES,
    drain_seconds: Annotated[
        int, count("How long a shutdown waits for requests.", "Limits")
    ] = limits.DEFAULT_DRAIN_SECONDS,
    **options: Any,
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
        allowed_origins=allowed_origins or (),
        chat_template=chat_template,
        generation_config=generation_config,
        log_requests=log_requests,
        max_queue=max_queue,
        max_body_bytes=max_body_bytes,
        drain_seconds=drain_seconds,
        **options,
    )


@engine_options(without=("logits", "draft"))
def export_triton(
    model: Model,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="A new folder, or a repository to add the model to.")
    ],
    name: Annotated[str, Option("--name", metavar="NAME", help="What clients call the model.")] = "ensemble",
    image: Annotated[str | None, Option("--image", metavar="IMAGE", help="Another image of Triton than 26.05.")] = None,
    max_queue: MaxQueue = limits.DEFAULT_MAX_QUEUE,
    share_prefixes: SharePrefixes = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Write a model repository for Triton Inference Server, and say how to start it."""
    from trtkit.serve import export_triton

    repository = export_triton(
        model,
        output,
        name=name,
        image=image,
        max_queue=max_queue,
        share_prefixes=share_prefixes,
        **options,
    )
    print_result({name: value for name, value in asdict(repository).items() if value or as_json}, as_json)


def triton(
    repository: Annotated[Path, Argument(metavar="DIR", help="The output of `trtkit export triton`.")],
    flags: Annotated[list[str] | None, Argument(metavar="[-- FLAGS]", help="More flags for tritonserver.")] = None,
    host: Host = limits.DEFAULT_HOST,
    http_port: Port = limits.DEFAULT_HTTP_PORT,
    grpc_port: Port = limits.DEFAULT_GRPC_PORT,
    metrics_port: Port = limits.DEFAULT_METRICS_PORT,
) -> None:
    """Try a model repository on Triton Inference Server, without Docker. Installs it on first use."""
    from trtkit.serve import run_triton

    run_triton(
        repository, host=host, http_port=http_port, grpc_port=grpc_port, metrics_port=metrics_port, flags=flags or ()
    )
