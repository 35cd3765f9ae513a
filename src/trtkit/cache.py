"""Makes the stages that a model is missing, and keeps the engine under TRTKIT_HOME."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trtkit.build.backend import Backend
from trtkit.build.choice import BY_NAME, BackendChooser
from trtkit.build.recipes import chosen_recipe
from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.model.recipe import Recipe
from trtkit.progress import note
from trtkit.runtime.config import LIMIT_OPTIONS, EngineConfig
from trtkit.storage.checksums import json_checksum
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.manifest import check_contents, read_manifest, weights_in_words
from trtkit.storage.output import check_output, set_aside_if_changed
from trtkit.storage.source import Source, locate
from trtkit.version import __version__


def engine_for(model: str | Path, **options: Any) -> Path:
    """`cached_engine`, by the keywords of `EngineConfig`."""
    return cached_engine(EngineConfig(model, **options))


def cached_engine(config: EngineConfig) -> Path:
    """The folder of an engine that can run as `config` asks. The model may be one already."""
    demands = config.demands
    demands.check_possible()
    source = locate(config.model)
    recipe = chosen_recipe(source, config.quant, config.layers)
    if source.kind == "engine":
        demands.check_met_by(EngineFolder(source.folder))
        return source.folder

    chooser = BackendChooser(source, recipe, demands, "run")
    state = json_checksum([source.fingerprint, __version__])[:16]

    def folder_for(backend: Backend) -> Path:
        return home() / "engines" / f"{_family_name(source, chooser.recipe_for(backend), backend, config)}-{state}"

    backend, reason = choice = chooser.choose(lambda backend: folder_for(backend).is_dir())
    folder = folder_for(backend)
    if not _is_whole(folder):
        with _turn_to_write(folder):
            if not _is_whole(folder):
                from trtkit.export.making import quantize_and_build

                set_aside_if_changed(folder, home() / "changed")
                quantize_and_build(source, chooser, choice, folder, config.limits, logits=config.logits)
                why = "" if reason == BY_NAME else f" Why {backend}: {reason}."
                note(f"Built a {backend} engine ({weights_in_words(read_manifest(folder))}), kept in {folder}.{why}")
                _drop_earlier_states(folder)
    return folder


def _family_name(source: Source, recipe: Recipe, backend: Backend, config: EngineConfig) -> str:
    """The same for the engines that replace one another as the model's files or trtkit change."""
    # The rest of a checkpoint's recipe is in its fingerprint, so that tuning it anew replaces its engine.
    formats = (recipe.quant, recipe.layers, recipe.kv_cache.dtype)
    limits = {name: getattr(config, name) for name in LIMIT_OPTIONS} if backend.fixes_limits else None
    split = config.split.items() if "splitting" in backend.features else ()
    key = (source.pinned, formats, limits, *backend.tied_to(logits=config.logits), *split)
    label = re.sub(r"[^\w.-]", "_", Path(source.name).name, flags=re.ASCII)[:60]
    return f"{label}-{recipe.quant}-{json_checksum(repr(key))[:12]}"


def _is_whole(folder: Path) -> bool:
    try:
        check_contents(folder, read_manifest(folder, "engine"))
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


def _drop_earlier_states(folder: Path) -> None:
    """A folder that is edited, or a hub model whose tokenizer arrives late, would otherwise leave an engine behind."""
    family, _, state = folder.name.rpartition("-")
    for other in folder.parent.glob(f"{family}-{'?' * len(state)}"):
        if other != folder:
            with suppress(TrtkitError, OSError):
                check_output(other)
                shutil.rmtree(other)
