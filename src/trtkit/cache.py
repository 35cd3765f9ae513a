"""Makes the stages that a model is missing, and keeps the engine under TRTKIT_HOME."""

from __future__ import annotations

import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.model.manifest import FORMAT_VERSION, read_manifest
from trtkit.model.output import check_output
from trtkit.model.recipe import Recipe
from trtkit.model.source import Source, locate
from trtkit.progress import note


def engine_for(
    model: str | Path,
    *,
    quant: str | None = None,
    layers: str | None = None,
    max_batch_size: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
) -> Path:
    """The folder of an engine for `model`, which may be one already."""
    Recipe(quant or "none", layers or "ffn")  # a misspelt option is refused before any download
    source = locate(model)
    recipe = _recipe(source, quant, layers)
    if source.kind == "engine":
        return source.folder

    limits = {"max_batch_size": max_batch_size, "max_seq_len": max_seq_len, "max_num_tokens": max_num_tokens}
    key = (source.name, recipe, limits, FORMAT_VERSION)
    label = re.sub(r"[^\w.-]", "_", Path(source.name).name, flags=re.ASCII)[:60]
    family = f"{label}-{recipe.quant}-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
    folder = home() / "engines" / f"{family}-{source.fingerprint}"
    if not _is_whole(folder):
        with _turn_to_write(folder):
            if not _is_whole(folder):
                _make(source, recipe, limits, folder)
                if source.revision is None:
                    _drop_earlier_states(folder, family)
    return folder


def _make(source: Source, recipe: Recipe, limits: dict[str, Any], folder: Path) -> None:
    from trtkit.build import build

    model = f"{source.name}@{source.revision}" if source.revision else source.folder
    checkpoint = folder.with_name(f"{folder.name}.checkpoint")
    try:
        if recipe != (_stored_recipe(source) or Recipe()):
            build(model, folder, dry_run=True, **limits)  # finds bad limits before the long work

            from trtkit.quantize import quantize

            model = quantize(source, checkpoint, quant=recipe.quant, layers=recipe.layers)
        built = build(model, folder, **limits)
    finally:
        shutil.rmtree(checkpoint, ignore_errors=True)
    note(f"Built a {built.backend} engine ({recipe}), kept in {folder}")


def _stored_recipe(source: Source) -> Recipe | None:
    return None if source.kind == "huggingface" else read_manifest(source.folder).recipe


def _recipe(source: Source, quant: str | None, layers: str | None) -> Recipe:
    stored = _stored_recipe(source)
    default = stored or Recipe("int8", "ffn")
    wanted = Recipe(quant or default.quant, layers or default.layers)
    if wanted.quant == "none":
        if layers == "all":
            raise TrtkitError("--layers all has nothing to apply to without a format. Add --quant int8 or fp8.")
        wanted = Recipe()
    if stored and wanted != stored and (source.kind == "engine" or stored.quant != "none"):
        raise TrtkitError(
            f"{source.name} keeps the format that it has ({stored}). Leave out --quant and --layers, "
            "or start from the Hugging Face model."
        )
    return wanted


def _is_whole(folder: Path) -> bool:
    try:
        read_manifest(folder, "engine")
    except TrtkitError:
        return False
    return True


@contextmanager
def _turn_to_write(folder: Path) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(home() / "locks" / folder.name)
    try:
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            note("Waiting for another trtkit command, which is building the same engine ...")
            lock.acquire()
    except OSError as error:
        raise TrtkitError(f"Cannot write the cache in {home()}: {error.strerror}. Set TRTKIT_HOME elsewhere.") from None
    try:
        for leftover in folder.parent.glob(f"{folder.name}.*"):  # of a command that was killed
            shutil.rmtree(leftover, ignore_errors=True)
        yield
    finally:
        lock.release()


def _drop_earlier_states(folder: Path, family: str) -> None:
    """A folder that is trained on or edited would otherwise leave an engine behind at every change."""
    for other in folder.parent.glob(f"{family}-{'?' * len(folder.name.rpartition('-')[2])}"):
        if other != folder:
            with suppress(TrtkitError, OSError):
                check_output(other)
                shutil.rmtree(other)
