"""Progress and notes, which go to stderr so that stdout holds only results."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")
_LOG_SECONDS = 30


def note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Shows a bar, or a spinner without `total`, and yields the function that advances it. A log gets lines."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, SpinnerColumn, TimeElapsedColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        with _logged(description, total) as advance:
            yield advance
        return
    columns = (SpinnerColumn(), *Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(*columns, console=console, redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _logged(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    done, ended = 0.0, threading.Event()

    def advance(amount: float) -> None:
        nonlocal done
        done += amount

    def log() -> None:
        seconds = 0
        while not ended.wait(_LOG_SECONDS):
            seconds += _LOG_SECONDS
            share = f"{done / total:.0%}" if total else "still at work"
            note(f"{description}: {share} after {seconds} s")

    note(f"{description} ...")
    threading.Thread(target=log, daemon=True).start()
    try:
        yield advance
    finally:
        ended.set()


def counted(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Passes the items on under a bar."""
    with progress(description, total) as advance:
        for item in items:
            yield item
            advance(1)
