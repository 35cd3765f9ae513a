"""Writes any model as a Hugging Face folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trtkit.convert.hf_layout.encoding import Encoding, ModelOptEncoding
from trtkit.convert.hf_layout.family_tensors import FamilyTensors
from trtkit.convert.hf_layout.files import HfFiles
from trtkit.convert.hf_layout.stored_codes import BATCHED_STACKS, SPLIT_STACKS
from trtkit.convert.hf_layout.tree_tensors import TreeTensors
from trtkit.convert.model import Model
from trtkit.convert.stream import Quantizer
from trtkit.model.families.portable import portable_config
from trtkit.model.formats import WeightFormat
from trtkit.model.weights import WeightInfo
from trtkit.storage.auto_tokenizer import TOKENIZER_CONFIG, read_optional
from trtkit.storage.files import read_json, write_json
from trtkit.storage.manifest import DEQUANTIZED, HELD_FORMATS, Manifest, write_manifest
from trtkit.storage.output import atomic_folder
from trtkit.storage.source import CONFIG, PROCESSOR_FILES
from trtkit.storage.text_files import copy_text_files, find_files


def write_hf_folder(
    model: Model,
    output: str | Path,
    manifest: Manifest,
    *,
    source: Path,
    formats: Callable[[WeightInfo], WeightFormat] | None = None,
    config: Mapping[str, Any] | None = None,
    encoding: Encoding | None = None,
    quantizer: Quantizer | None = None,
) -> None:
    """`source` is the folder that the output must not replace.

    By default each weight has the format that the manifest's recipe gives it, config.json is the model's own, and the
    encoding is ModelOpt's. Only a model that was opened through its module tree takes a `quantizer`.
    """
    dtype, encoding = manifest.dtype, encoding or ModelOptEncoding()
    formats = formats or partial(manifest.recipe.format_of, dtype=dtype)
    if model.tree:
        of_tree = TreeTensors(model, dtype, formats)
        files = HfFiles(of_tree.planned, of_tree.copies, dtype, encoding)
        action = f"Quantizing to {manifest.recipe}" if quantizer else "Writing the weights"
        write = partial(of_tree.write, files, quantizer, action)
        config = config or _own_config(model.tree.config, dtype)
    else:
        of_family = FamilyTensors(model, dtype, formats)
        files = HfFiles(of_family.planned, {}, dtype, encoding)
        write = partial(of_family.write, files)
        config = config or portable_config(model.description, dtype)

    json_files = {CONFIG: dict(config)}
    if files.module_formats:  # without any, a config of quantization is an error
        in_config, others = encoding.configs(files.module_formats, files.float_modules)
        json_files = {CONFIG: {**config, "quantization_config": in_config}, **others}
    processor_files = find_files(model.folders[0], PROCESSOR_FILES if model.tree else ())
    json_files |= {name: read_json(path) for name, path in processor_files.items()}
    with atomic_folder(output, source=source, size=files.size) as folder:
        copy_text_files(model.folders[0], folder, *model.folders[1:])
        if "auto_map" in (tokenizer_config := read_optional(folder / TOKENIZER_CONFIG)):
            json_files[TOKENIZER_CONFIG] = tokenizer_config
        for name, fields in json_files.items():
            write_json(folder / name, _without_code(fields))
        files.create(folder)
        write()
        held = sorted({own.name for own in files.module_formats.values()})
        lost = sum(manifest.recipe.covers(x) and not formats(x).quantized for x in model.weights.values())
        details = {
            HELD_FORMATS: held,
            DEQUANTIZED: lost,
            SPLIT_STACKS: files.split_stacks,
            BATCHED_STACKS: files.batched_stacks,
        }
        write_manifest(folder, replace(manifest, details=manifest.details | details))


def _own_config(fields: Mapping[str, Any], dtype: str, *, is_outermost: bool = True) -> dict[str, Any]:
    config = {key: value for key, value in fields.items() if key != "quantization_config"}
    config |= {key: dtype for key in ("dtype", "torch_dtype") if is_outermost or config.get(key)}
    if isinstance(text := config.get("text_config"), dict):
        config["text_config"] = _own_config(text, dtype, is_outermost=False)
    return config


def _without_code(fields: dict[str, Any]) -> dict[str, Any]:
    """TensorRT-LLM runs whatever an `auto_map` names, which may be code on the hub."""
    kept = {key: value for key, value in fields.items() if key != "auto_map"}
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}
