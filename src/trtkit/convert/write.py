"""Writes a checkpoint: the one path that `convert` and `quantize` both take."""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trtkit.convert.hf_layout.writer import write_hf_folder
from trtkit.convert.model import Model
from trtkit.convert.ranks import RankFiles
from trtkit.convert.stream import Quantizer, Stream
from trtkit.convert.trtllm_config import trtllm_configs
from trtkit.model.parallelism import Layout
from trtkit.storage.checkpoint import EXACT_FILE
from trtkit.storage.files import write_json
from trtkit.storage.manifest import write_manifest
from trtkit.storage.output import atomic_folder
from trtkit.storage.tensorfile import TensorInfo, TensorWriter
from trtkit.storage.text_files import copy_text_files


def write_checkpoint(
    model: Model, output: str | Path, layout: Layout, dtype: str, quantizer: Quantizer | None = None
) -> Path:
    manifest = model.manifest
    recipe = quantizer.recipe if quantizer else manifest.recipe
    dtype = manifest.dtype if dtype == "auto" else dtype
    details: dict[str, Any] = {"layout": asdict(layout)}
    if recipe.format:
        details["bits_per_weight"] = round(recipe.mean_bits(model.weights.values(), dtype), 2)
    if model.tree:
        manifest = replace(manifest, dtype=dtype, recipe=recipe, details=details)
        write_hf_folder(model, output, manifest, source=model.folders[0], quantizer=quantizer)
        return Path(output).expanduser()
    spec = replace(manifest.family_spec, tied_head=recipe.keeps_tied_head(manifest.family_spec))
    files = RankFiles(spec, layout, dtype, recipe)
    configs = trtllm_configs(model.description, dtype, layout, recipe)
    with atomic_folder(output, source=model.folders[0], size=files.size) as folder:
        for name, config in configs.items():
            write_json(folder / name, config)
        copy_text_files(model.folders[0], folder, *model.folders[1:])
        files.create(folder)
        action = f"Quantizing to {recipe}" if quantizer else f"Converting to {dtype}"
        Stream(model, files, quantizer).run(action)
        if model.description.family.norm_offset:
            _write_exact_norms(model, folder)
        write_manifest(folder, replace(manifest, spec=spec, dtype=dtype, recipe=recipe, details=details))
    return Path(output).expanduser()


def _write_exact_norms(model: Model, folder: Path) -> None:
    """A 16-bit weight plus its family's offset does not fit 16 bits."""
    norms = (weight for weight in model.weights.values() if weight.role == "norm")
    exact = {norm.name: model.block(norm.name, range(norm.shape[0]), 0).dequantized() for norm in norms}
    writer = TensorWriter(folder / EXACT_FILE, {name: TensorInfo(x.shape, x.dtype) for name, x in exact.items()})
    for name, values in exact.items():
        writer.write(name, values)
