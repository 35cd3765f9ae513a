"""The recipe that a model has, and the one that a command's options ask for."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import asdict, replace

from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.model.recipe import DEFAULT_LAYERS, DEFAULT_QUANT, Recipe
from trtkit.storage.files import read_json, write_json
from trtkit.storage.manifest import read_manifest
from trtkit.storage.source import Source, locate, may_be_quantized
from trtkit.version import __version__


def stored_recipe(source: Source) -> Recipe | None:
    """None for a Hugging Face model in floating point. Of a quantized one, the weights are downloaded to tell."""
    if source.kind != "huggingface":
        return read_manifest(source.folder).recipe
    if not may_be_quantized(source.folder):
        return None
    # Opening such a model reads all its scales, which a warm start must not wait for.
    kept = home() / "recipes" / f"{source.fingerprint}-{__version__}.json"
    try:
        recipe = Recipe(**read_json(kept))
    except (TrtkitError, TypeError, ValueError):
        from trtkit.convert.importers import read_quantization
        from trtkit.convert.model import open_model

        read_quantization(read_json(source.folder / "config.json"), source.folder, source.name)  # before a download
        recipe = open_model(locate(source.pinned) if source.revision else source).manifest.recipe
        with suppress(OSError):
            kept.parent.mkdir(parents=True, exist_ok=True)
            write_json(kept, asdict(recipe))
    return recipe if recipe.format else None


def chosen_recipe(source: Source, quant: str | None, layers: str | None) -> Recipe:
    """A Hugging Face model in floating point defaults to INT8 in its FFN. Any other keeps the format that it has."""
    stored = stored_recipe(source)
    if stored and quant in (None, stored.quant) and layers in (None, stored.layers):
        return stored
    if stored and source.kind != "engine" and (completed := stored.completion(quant, layers)):
        return completed
    default = stored if stored and not stored.format else Recipe(DEFAULT_QUANT, DEFAULT_LAYERS)
    wanted = replace(default, quant=quant or default.quant, layers=layers or default.layers)
    if wanted.format is None:
        if layers == "all":
            raise TrtkitError("--layers all has nothing to apply to without a format. Add --quant int8 or fp8.")
        wanted = Recipe()
    if not stored or wanted == stored == Recipe():
        return wanted
    dequantizes = source.kind == "huggingface" and wanted.format is None
    if source.kind == "engine" or not (dequantizes or stored.may_be_rounded):
        start = "the unquantized model" if stored.imported_format else "the Hugging Face model"
        raise TrtkitError(
            f"{source.name} keeps the format that it has ({stored}). Leave out --quant and --layers, "
            f"or start from {start}."
        )
    return wanted
