"""ModelOpt's Hugging Face layout, which TensorRT-LLM's PyTorch backend loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.pytorch.config import exported_config
from trtkit.build.trtllm.pytorch.padding import widened
from trtkit.build.trtllm.support import (
    REVISION,
    gpu_obstacle,
    misorders_int8,
    needs_bfloat16,
    pytorch_environment,
    pytorch_obstacle,
    unapplied_window,
)
from trtkit.convert.model import Model, open_model
from trtkit.convert.restore import Part, parts_of
from trtkit.convert.trtllm_config import ALGORITHMS
from trtkit.convert.values import cast
from trtkit.errors import TrtkitError
from trtkit.model.recipe import CODE_DTYPES, FLOAT_DTYPES
from trtkit.model.weights import inventory
from trtkit.progress import note, progress
from trtkit.storage.engine_folder import PYTORCH_BACKEND, choose_limits, engine_details
from trtkit.storage.files import write_json
from trtkit.storage.manifest import write_manifest
from trtkit.storage.output import check_output, scratch_beside, staged_folder
from trtkit.storage.source import CONFIG, Source, chosen_recipe, locate
from trtkit.storage.tensorfile import TensorInfo, TensorWriter
from trtkit.storage.text_files import copy_text_files

WEIGHTS_FILE = "model.safetensors"
QUANT_CONFIG = "hf_quant_config.json"
_FLOAT32 = np.dtype(np.float32)


def export_hf(
    model: str | Path | Source,
    output: str | Path,
    *,
    quant: str | None = None,
    layers: str | None = None,
) -> Path:
    """Writes a checkpoint's weights, or a Hugging Face model's once they are quantized, and returns the folder."""
    source = locate(model, weights=False)
    stored = BuildInput.of(source)
    subject = replace(stored, recipe=chosen_recipe(source, quant, layers))
    _check(subject)
    check_output(output, source=source.folder)
    dtype = "auto"
    if source.kind == "huggingface" and needs_bfloat16(subject.spec):
        dtype = "bfloat16" if (opened := open_model(locate(model))).is_float32 else opened.manifest.dtype
        _check(replace(subject, dtype=dtype))
    for remark in _remarks(subject):
        note(remark)
    with scratch_beside(output) as scratch:
        if subject.recipe != stored.recipe:
            from trtkit.quantize import quantize

            recipe = subject.recipe
            model = quantize(model, scratch / "checkpoint", quant=recipe.quant, layers=recipe.layers, dtype=dtype)
        elif source.kind == "huggingface":
            from trtkit.convert import convert

            model = convert(model, scratch / "checkpoint", dtype=dtype)
        _write(open_model(locate(model)), output, source.folder)
    return Path(output).expanduser()


def _check(subject: BuildInput) -> None:
    obstacle = pytorch_obstacle(subject)
    # An export may be for another machine. Of this one's limits, only that which raises no error there is a refusal.
    if not obstacle and misorders_int8(subject.recipe, subject.spec) and not machine.trtllm_obstacle(engines=False):
        obstacle = gpu_obstacle(machine.driver().gpus[0], subject.recipe, subject.spec, engines=False)
    if obstacle:
        raise TrtkitError(f"Cannot export this model: {obstacle}.")


def _remarks(subject: BuildInput) -> Iterator[str]:
    if subject.recipe.quant == "fp8":
        yield (
            "TensorRT-LLM would round the activations of FP8 weights too, so they are widened to 16 bits. That keeps "
            "the measured accuracy and saves no memory. For FP8 on the GPU, use --quant fp8-w8a8."
        )
    if misorders_int8(subject.recipe, subject.spec) and not machine.driver().gpus:
        yield (
            "Before 1.4, TensorRT-LLM computes garbage from this INT8 export on an RTX 50, RTX PRO or DGX Spark GPU, "
            "where trtkit refuses to run it. For those, use --quant fp8-w8a8."
        )
    if (window := unapplied_window(subject.spec)) and window < subject.spec.max_positions:
        yield f"TensorRT-LLM would not apply this model's window, so the export is limited to {window:,} tokens."
    for name, value in pytorch_environment(subject).items():
        yield f"Where trtkit does not start it, TensorRT-LLM needs {name}={value} for this export."


@dataclass(frozen=True)
class _Placed:
    part: Part
    module: str
    tensor: str
    dtype: np.dtype[Any]

    @property
    def is_quantized(self) -> bool:
        return self.dtype in CODE_DTYPES.values()


def _write(model: Model, output: str | Path, source: Path) -> None:
    manifest, model = model.manifest, widened(model)
    described = model.description
    placed = list(_place(model))
    tensors = dict(_tensors(placed, model))
    with staged_folder(output, source=source, size=sum(info.nbytes for info in tensors.values())) as folder:
        writer = TensorWriter(folder / WEIGHTS_FILE, tensors)
        with progress("Exporting", len(placed)) as advance:
            for entry in placed:
                for start, block in entry.part.blocks(model, described.family):
                    if not entry.is_quantized:
                        values = block.values if block.scales is None else block.dequantized()
                        writer.write(entry.tensor, cast(values, entry.dtype), start)
                        continue
                    assert block.scales is not None
                    writer.write(entry.tensor, block.values, start)
                    if block.input_scale is None:
                        writer.write(f"{entry.module}.weight_scale", block.scales, start)
                    else:
                        writer.write(f"{entry.module}.weight_scale", block.scales[:1])
                        writer.write(f"{entry.module}.input_scale", np.array([block.input_scale], _FLOAT32))
                advance(1)

        config = exported_config(described, manifest.dtype)
        # Without a quant_algo that file is an error, so a float export has none.
        if any(entry.is_quantized for entry in placed):
            algorithm, excluded = ALGORITHMS[manifest.recipe.quant], _exclusions(placed)
            producer = {"name": "modelopt", "version": manifest.versions.get("nvidia-modelopt")}
            quantization = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "exclude_modules": excluded}
            write_json(folder / QUANT_CONFIG, {"producer": producer, "quantization": quantization})
            config["quantization_config"] = _quantization_config(algorithm, excluded) | {"producer": producer}
        write_json(folder / CONFIG, config)
        copy_text_files(model.folders[0], folder)
        details = engine_details(PYTORCH_BACKEND, choose_limits(manifest.spec), [])
        details |= {"layout": asdict(model.layout), "revision": REVISION}
        write_manifest(folder, replace(manifest, kind="engine", details=details))


def _place(model: Model) -> Iterator[_Placed]:
    (family, _, spec), recipe = model.description, model.manifest.recipe
    weights = inventory(spec)
    for name, weight in weights.items():
        if name == "head" and spec.tied_head:
            continue
        # That backend has neither weight-only FP8 nor a quantized head.
        keeps_codes = recipe.covers(weight) and recipe.quant != "fp8" and name != "head"
        is_choice_bias = name.endswith(".choice_bias")
        floats = _FLOAT32 if is_choice_bias else FLOAT_DTYPES[model.manifest.dtype]
        suffix = "" if is_choice_bias else ".bias" if name.endswith(".bias") else ".weight"
        # A family lists the spelling of its released files first. Queries that are not compressed have the other.
        spelling = -1 if spec.mla and not spec.mla.q_lora_rank and name.endswith(".query") else 0
        for matrix in range(weight.stack_shape[0]):
            spans = family.spellings(spec, weights[name.removesuffix(".bias")], matrix)[spelling]
            for part in parts_of(weight, matrix, spans):
                module = part.span.module if name == "head" else f"model.{part.span.module}"
                yield _Placed(part, module, module + suffix, CODE_DTYPES[recipe.quant] if keeps_codes else floats)


def _tensors(placed: list[_Placed], model: Model) -> Iterator[tuple[str, TensorInfo]]:
    for entry in placed:
        yield entry.tensor, TensorInfo(entry.part.shape, entry.dtype)
        if entry.is_quantized and model.manifest.recipe.scales_inputs:
            yield from ((f"{entry.module}.{kind}_scale", TensorInfo((), _FLOAT32)) for kind in ("weight", "input"))
        elif entry.is_quantized:
            yield f"{entry.module}.weight_scale", TensorInfo(entry.part.shape[:1], _FLOAT32)


def _exclusions(placed: list[_Placed]) -> list[str]:
    """Every float matrix's module. Attention and routed experts go as a whole, as that backend fuses and renames."""
    excluded = {"lm_head"}
    for entry in placed:
        if len(entry.part.shape) > 1 and not entry.is_quantized:
            block = "experts" if entry.part.weight.routed else "self_attn"
            parent, found, _ = entry.module.partition(f".{block}.")
            excluded.add(f"{parent}.{block}*" if found else entry.module)
    return sorted(excluded)


def _quantization_config(algorithm: str | None, excluded: list[str]) -> dict[str, Any]:
    """The same facts for config.json, where other readers look.

    transformers skips a `quant_method` that it does not know, and takes the codes for weights. Without one, it raises.
    """
    config: dict[str, Any] = {"quant_algo": algorithm, "ignore": excluded}
    if algorithm == "FP8":
        static = {"dynamic": False, "num_bits": 8, "type": "float"}
        config["config_groups"] = {"group_0": {"input_activations": static, "weights": static, "targets": ["Linear"]}}
    return config
