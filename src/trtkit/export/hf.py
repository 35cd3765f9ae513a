"""A Hugging Face folder for other runtimes, in ModelOpt's layout or in that of compressed-tensors."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from trtkit.build.backends import HF_EXPORT
from trtkit.build.recipes import chosen_recipe
from trtkit.convert.hf_layout.compressed_tensors import CompressedTensorsEncoding
from trtkit.convert.hf_layout.writer import write_hf_folder
from trtkit.convert.model import open_model
from trtkit.errors import TrtkitError
from trtkit.export.compressed_tensors import check_loadable, held_format
from trtkit.export.making import export_for
from trtkit.quantize import checkpoint_for
from trtkit.runtime.config import EngineConfig
from trtkit.storage.output import check_output
from trtkit.storage.source import Source, locate


def export_hf(
    model: str | Path | Source,
    output: str | Path,
    *,
    quant: str | None = None,
    layers: str | None = None,
    format: str = "modelopt",
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
) -> Path:
    """Writes a checkpoint's weights, or a Hugging Face model's once they are quantized, and returns the folder.

    `format` "modelopt" is for TensorRT-LLM's PyTorch backend, and "compressed-tensors" for vLLM, SGLang and
    transformers. `tp`, `pp` and `ep` are the split that TensorRT-LLM is to make as it loads.
    """
    split = EngineConfig(model.name if isinstance(model, Source) else model, tp=tp, pp=pp, ep=ep).split
    if format == "modelopt":
        return export_for(HF_EXPORT, model, output, quant, layers, limits={}, split=split)
    if format != "compressed-tensors":
        raise TrtkitError(f"Unknown format {format!r}. Choose modelopt or compressed-tensors.")
    if split:
        raise TrtkitError(
            "A compressed-tensors export is whole, and its runtime splits it. Leave out --tp, --pp and --ep."
        )
    return _export_compressed_tensors(model, output, quant, layers)


def _export_compressed_tensors(
    model: str | Path | Source, output: str | Path, quant: str | None, layers: str | None
) -> Path:
    source, encoding = locate(model, weights=False), CompressedTensorsEncoding()
    if source.kind == "engine":
        raise TrtkitError(f"{source.name} is an engine already. Give the checkpoint or model that it was built from.")
    check_output(output, source=source.folder)
    recipe = chosen_recipe(source, quant, layers)
    if obstacle := next(filter(None, map(encoding.unsupported, recipe.formats)), None):
        raise TrtkitError(f"Cannot export this model: {obstacle}.")
    check_loadable(open_model(locate(model), verify=False), recipe)
    with checkpoint_for(model, recipe, beside=output) as folder:
        opened = open_model(locate(folder))
        manifest = replace(opened.manifest, kind="export", details={})
        formats = partial(held_format, opened)
        write_hf_folder(opened, output, manifest, source=source.folder, formats=formats, encoding=encoding)
    return Path(output).expanduser()
