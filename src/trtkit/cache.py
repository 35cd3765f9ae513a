"""Makes the stages that a model is missing, and keeps the engine under TRTKIT_HOME."""

from __future__ import annotations

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtkit import machine
from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.model.kv_format import KvFormat
from trtkit.model.recipe import Recipe
from trtkit.progress import note
from trtkit.storage.checksums import json_checksum
from trtkit.storage.engine_folder import ANY_ON_CPU, PYTORCH_BACKEND, EngineFolder, choose_limits
from trtkit.storage.manifest import check_contents, read_manifest
from trtkit.storage.output import check_output, set_aside_if_changed
from trtkit.storage.source import Source, chosen_recipe, locate, stored_recipe
from trtkit.version import __version__


def engine_for(
    model: str | Path,
    *,
    quant: str | None = None,
    layers: str | None = None,
    backend: str = "auto",
    logits: bool = False,
    kv_cache: str = "auto",
    max_batch_size: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
) -> Path:
    """The folder of an engine for `model`, which may be one already.

    Only a `trtllm` engine is built for a `kv_cache`. The native backend takes that when it opens an engine.
    """
    Recipe(quant or "none", layers or "ffn", kv_cache=KvFormat(kv_cache))  # refuses a misspelling before any download
    source = locate(model)
    recipe = chosen_recipe(source, quant, layers)
    if source.kind == "engine":
        _check_built_for(source, backend)
        return source.folder

    limits = {"max_batch_size": max_batch_size, "max_seq_len": max_seq_len, "max_num_tokens": max_num_tokens}
    tied_to: tuple[object, ...] = ()
    # A model that is yet to be quantized is calibrated for the KV cache on the way.
    is_stored = recipe == (stored_recipe(source) or Recipe())
    for_trtllm = recipe if is_stored else replace(recipe, kv_cache=KvFormat(kv_cache))
    if backend == "tensorrt":
        reason, tied_to = "", (_local_target(source, recipe, kv_cache),)
    else:
        backend, reason = _backend(source, for_trtllm, backend)
    if backend == "trtllm":
        recipe = for_trtllm
    if backend.startswith("trtllm"):
        from trtkit.build.trtllm.support import REVISION

        release = machine.trtllm_release()  # which decides whether an export's length is capped
        tied_to = (REVISION, release) if backend == PYTORCH_BACKEND else (REVISION, logits, machine.trtllm_target())
    # The rest of a checkpoint's recipe is in its fingerprint, so that tuning it anew replaces its engine.
    formats = (recipe.quant, recipe.layers, recipe.kv_cache.dtype)
    key = (source.pinned, formats, None if backend == PYTORCH_BACKEND else limits, *tied_to)
    label = re.sub(r"[^\w.-]", "_", Path(source.name).name, flags=re.ASCII)[:60]
    family = f"{label}-{recipe.quant}-{json_checksum(repr(key))[:12]}"
    folder = home() / "engines" / f"{family}-{json_checksum([source.fingerprint, __version__])[:16]}"
    if not _is_whole(folder):
        with _turn_to_write(folder):
            if not _is_whole(folder):
                set_aside_if_changed(folder, home() / "changed")
                _make(source, recipe, backend, limits, logits, folder)
                why = f" Why {backend}: {reason}." if reason else ""
                note(f"Built a {backend} engine ({recipe}), kept in {folder}.{why}")
                _drop_earlier_states(folder, family)
    return folder


def _check_built_for(engine: Source, backend: str) -> None:
    built = EngineFolder(engine.folder).backend
    if backend == ANY_ON_CPU:
        backend = "onnx" if built == "onnx" else "native"
    if backend != "auto" and not built.startswith(backend):
        raise TrtkitError(
            f"{engine.name} is {'an' if built == 'onnx' else 'a'} {built} engine, and --backend or --device asks for "
            f"{backend}. Leave those out, or start from its checkpoint."
        )


def _backend(source: Source, recipe: Recipe, asked: str) -> tuple[str, str]:
    """As `build` would choose, but the engine must also run here, and the PyTorch backend will do for `trtllm`."""
    if asked in ("native", ANY_ON_CPU):
        return "native", ""
    installed = machine.trtllm()
    if asked == "auto" and installed is None:  # spares every start the imports below
        return "native", "TensorRT-LLM is not installed"

    from trtkit.build.build_input import BuildInput
    from trtkit.build.builder import choose_backend
    from trtkit.build.trtllm.checks import machine_obstacle

    subject = BuildInput.of(source, recipe)
    if asked == "trtllm" and installed and not installed.has_engines:
        if obstacle := machine_obstacle(recipe, subject.spec, engines=False):
            raise TrtkitError(f"{obstacle}.")
        backend, reason = PYTORCH_BACKEND, f"TensorRT-LLM {installed.version} has only its PyTorch backend"
    else:
        backend, reason = choose_backend(source, subject, asked)
    if backend != "native" and (obstacle := machine.gpu_shortage(subject.layout.ranks)):
        if asked != "auto":
            raise TrtkitError(f"{obstacle}.")
        return "native", obstacle.partition(";")[0]
    return backend, reason


def _local_target(source: Source, recipe: Recipe, kv_cache: str) -> object:
    """What a plan for this machine is tied to."""
    from trtkit.build.build_input import BuildInput
    from trtkit.build.builder import plan_target
    from trtkit.kernels.onnx.support import check_graph_support

    subject = BuildInput.of(source, recipe)
    check_graph_support(subject.spec, recipe if kv_cache == "auto" else replace(recipe, kv_cache=KvFormat(kv_cache)))
    if obstacle := machine.driver().obstacle:
        raise TrtkitError(
            f"The tensorrt backend runs on a GPU, and {obstacle}. Use --backend native, or build for another "
            "machine: trtkit build --backend tensorrt --gpu rtx4090"
        )
    return plan_target(subject, None)


def _make(source: Source, recipe: Recipe, backend: str, limits: dict[str, Any], logits: bool, folder: Path) -> None:
    from trtkit.build import build
    from trtkit.build.build_input import BuildInput

    model = f"{source.name}@{source.revision}" if source.revision else source.folder
    choose_limits(BuildInput.of(source).spec, **limits)  # finds bad limits before the long work
    if backend == PYTORCH_BACKEND:
        from trtkit.export import export_hf

        export_hf(source, folder, quant=recipe.quant, layers=recipe.layers)
        return
    checkpoint = folder.with_name(f"{folder.name}.checkpoint")
    try:
        if recipe != (stored_recipe(source) or Recipe()):
            from trtkit.quantize import quantize

            model = quantize(
                source, checkpoint, quant=recipe.quant, layers=recipe.layers, kv_cache=recipe.kv_cache.dtype
            )
        for remark in build(model, folder, backend=backend, logits=logits, **limits).notes:
            note(remark)
    finally:
        shutil.rmtree(checkpoint, ignore_errors=True)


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


def _drop_earlier_states(folder: Path, family: str) -> None:
    """A folder that is edited, or a hub model whose tokenizer arrives late, would otherwise leave an engine behind."""
    for other in folder.parent.glob(f"{family}-{'?' * len(folder.name.rpartition('-')[2])}"):
        if other != folder:
            with suppress(TrtkitError, OSError):
                check_output(other)
                shutil.rmtree(other)
