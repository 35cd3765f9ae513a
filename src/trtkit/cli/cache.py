"""The commands that look after the cache."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from trtkit.cli.options import AsJson
from trtkit.home import home

if TYPE_CHECKING:
    from trtkit.housekeeping import Cached


def list_cache(as_json: AsJson = False) -> None:
    """Show the engines and compiled kernels that trtkit has kept."""
    from trtkit.housekeeping import list_cache

    _print(list_cache(), "Kept", as_json)


def clean_cache(
    models: Annotated[
        list[str] | None, Argument(metavar="[MODEL]...", help="Hub ids, model folders, or names from the list.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Remove the engines of these models, or without any, everything. Downloads stay in the Hugging Face cache."""
    from trtkit.housekeeping import clean_cache

    _print(clean_cache(models or ()), "Removed", as_json)


def _print(entries: "list[Cached]", verb: str, as_json: bool) -> None:
    total = sum(entry.bytes for entry in entries)
    if as_json:
        print(json.dumps({"folder": home(), "bytes": total, "entries": list(map(asdict, entries))}, default=str))
        return
    for entry in entries:
        origin = f" of {entry.model} ({entry.recipe})" if entry.model else ""
        print(f"{entry.bytes / 1e6:>9,.1f} MB  {entry.kind}{origin}\n{'':14}{entry.path.name}")
    print(f"{verb}: {total / 1e6:,.1f} MB in {home()}")
