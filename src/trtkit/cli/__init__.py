"""The commands. Each parses, calls the library and prints, and imports it only then, so that --help is quick."""

import gc
import io
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Option
from typer.core import TyperCommand

from trtkit.cli.printing import BAD_INPUT, MISSED_LIMIT
from trtkit.cli.run import run as run_command
from trtkit.errors import AccuracyError, TrtkitError
from trtkit.progress import note
from trtkit.version import __version__

# At Python's own threshold, collections during the imports take a twentieth of the time to the first token.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


_Config = Annotated[
    Path | None, Option(metavar="FILE", help="A YAML file of these options, such as `quant: int4`. Typed ones win.")
]


class _Command(TyperCommand):
    """Reads --config, and refuses a second value for an option that takes one, where Click would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, times in Counter(given).items():
            is_switch = getattr(parameter, "is_flag", False) and not parameter.secondary_opts
            if times > 1 and not (parameter.multiple or is_switch):
                ctx.fail(f"{'/'.join(parameter.opts + parameter.secondary_opts)} is given {times} times. Give it once.")
        if (path := values.get("config")) and isinstance(path, str) and not ctx.resilient_parsing:
            from trtkit.cli.config_file import arguments_from

            args = [*arguments_from(Path(path), self.params, given), *args]
        return super().parse_args(ctx, args)


class _App(typer.Typer):
    def command(self, name: str | None = None, **options: Any) -> Any:
        register = super().command(name, cls=_Command, **options)
        return lambda function: register(_with_config(function))


def _with_config(function: Callable[..., None]) -> Callable[..., None]:
    """Typer makes a command's options from its signature."""

    @wraps(function)
    def command(config: Path | None, **options: Any) -> None:
        function(**options)

    own = signature(function)
    option = Parameter("config", Parameter.KEYWORD_ONLY, default=None, annotation=_Config)
    command.__signature__ = own.replace(parameters=[*own.parameters.values(), option])  # type: ignore[attr-defined]
    command.__annotations__ = function.__annotations__ | {"config": _Config}
    return command


def _make_app(*, only_run: bool = False) -> typer.Typer:
    """`only_run` spares `trtkit run` the time that it takes to import the other commands and set up their options."""
    app = _App(add_completion=not only_run, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback()(_options)
    app.command()(run_command)
    if only_run:
        return app

    from trtkit.cli import cache, inspect, pipeline, report, serve

    for command in (
        pipeline.convert,
        pipeline.quantize,
        pipeline.build,
        report.report,
        serve.serve,
        serve.triton,
        inspect.inspect,
        inspect.bench,
        inspect.doctor,
    ):
        app.command()(command)

    export = _App(no_args_is_help=True, help="Write a model in a form that another program loads.")
    export.command("hf")(pipeline.export_hf)
    export.command("onnx")(pipeline.export_onnx)
    export.command("triton")(serve.export_triton)
    app.add_typer(export, name="export")

    cache_commands = _App(no_args_is_help=True, help="List or remove what trtkit has kept under TRTKIT_HOME.")
    cache_commands.command("list")(cache.list_cache)
    cache_commands.command("clean")(cache.clean_cache)
    app.add_typer(cache_commands, name="cache")
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app`, with every command, is made only for those who ask for it."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _make_app()


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trtkit {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
) -> None:
    """From a Hugging Face model to a quantized engine, on any machine."""


class _Signalled(BaseException):
    """Unwinds like Ctrl-C, so that unfinished output is removed."""


def _raise_signalled(number: int, _: object) -> NoReturn:
    raise _Signalled(number)


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _raise_signalled)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace", line_buffering=True)
    try:
        _make_app(only_run=sys.argv[1:2] == ["run"])(prog_name="trtkit")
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
