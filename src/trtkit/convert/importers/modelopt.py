"""ModelOpt's Hugging Face layout, which is also that of our own checkpoints without a family."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from trtkit.convert.importers import readers
from trtkit.convert.importers.fp8 import mxfp4_stack
from trtkit.convert.importers.module_tensors import INT8, UINT8, ModuleTensors, Shape, group_shape
from trtkit.convert.importers.patterns import Patterns
from trtkit.convert.importers.quantization import MAX_GROUP_SIZE, Quantization, refuse_unread, strings
from trtkit.convert.importers.quantized_tensor import AnyTensor, ColumnReader, QuantizedTensor, RowReader
from trtkit.convert.source_tensors import SourceTensor
from trtkit.convert.tensor_names import plain_name
from trtkit.errors import TrtkitError
from trtkit.model import formats
from trtkit.model.families.config import Config
from trtkit.model.formats import INTEGER4, WeightFormat, to_float32, unpack_nibbles
from trtkit.storage.modelopt_layout import MIXED_PRECISION


@dataclass(frozen=True)
class _Algorithm:
    format: WeightFormat
    unsimulated: str = ""  # what it does to activations, if the format does not say


_ALGORITHMS = {
    "W8A16": _Algorithm(formats.INT8),
    "W8A8_SQ_PER_CHANNEL": _Algorithm(formats.INT8, "INT8"),
    "FP8": _Algorithm(formats.FP8_W8A8),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(formats.FP8_CHANNEL, "FP8 for each token"),
    "FP8_PB_WO": _Algorithm(formats.FP8_BLOCK),
    "FP8_BLOCK_SCALES": _Algorithm(formats.FP8_BLOCK, "FP8 in groups"),
    "MXFP8": _Algorithm(WeightFormat("fp8", group_size=32, group_scale_type="e8m0"), "MXFP8"),
    "W4A16_AWQ": _Algorithm(formats.INT4),
    "W4A8_AWQ": _Algorithm(formats.INT4, "FP8"),
    "NVFP4": _Algorithm(formats.NVFP4_W4A4),
    "NVFP4_AWQ": _Algorithm(formats.NVFP4_W4A4),
    "W4A16_NVFP4": _Algorithm(formats.NVFP4),
    "W4A8_NVFP4_FP8": _Algorithm(formats.NVFP4, "FP8"),
    "MXFP4": _Algorithm(formats.MXFP4, "MXFP4"),
    "W4A16_MXFP4": _Algorithm(formats.MXFP4),
    "W4A8_MXFP4_FP8": _Algorithm(formats.MXFP4, "FP8"),
}
_KV_CACHE_KEYS = ("kv_cache_quant_algo", "kv_cache_scheme")
_HARMLESS = (
    "producer", "quant_method", "quant_library", *_KV_CACHE_KEYS, "kv_cache_quantized_layers",
    "kv_cache_schema_version", "kv_cache_deployment_supported",
    "config_groups",  # the same facts again, for loaders of compressed-tensors
    "pre_quant_scale",  # true if any module may have one
)  # fmt: skip


class ModelOpt(Quantization):
    # Those with "_" are of the stacked experts of gpt-oss and Llama 4, stored as [experts, in, out] or as released.
    markers = (".weight_scale", "_weight_scale", ".weight_scale_inv", "_blocks")

    def __init__(self, config: Config) -> None:
        algorithm = config.get("quant_algo")
        super().__init__(config, f"ModelOpt {algorithm or 'KV cache'}")
        self._usual: _Algorithm | None = None
        self._listed: dict[str, _Algorithm] = {}
        if algorithm == MIXED_PRECISION:
            layers = config.section("quantized_layers")
            self._listed = {plain_name(name): self._algorithm(layers.section(name)) for name in layers.fields}
            self._named = layers.fields.keys()
        elif algorithm is not None:
            self._usual = self._algorithm(config, shares_config=True)
        self.may_be_stale = algorithm is None
        self._excluded = Patterns(config.owner, [*strings(config, "exclude_modules"), *strings(config, "ignore")])
        if any(map(config.get, _KV_CACHE_KEYS)):
            self._leave_out("its KV cache")
        refuse_unread(config, _HARMLESS)

    def fold(self, tensors: Mapping[str, SourceTensor]) -> dict[str, AnyTensor]:
        """The config does not say which modules scale their inputs, so only the other layers show that one is amiss."""
        folded = super().fold(tensors)
        if self._listed:  # its layers may differ in anything
            return folded
        alike: dict[str, list[str]] = defaultdict(list)
        for name, tensor in folded.items():
            # Calibration may never have reached an expert.
            if isinstance(tensor, QuantizedTensor) and ".experts." not in name:
                alike[re.sub(r"\.[0-9]+\.", ".", name)].append(name.removesuffix(".weight"))
        for modules in alike.values():
            for suffix in (".pre_quant_scale", ".input_scale"):
                absent = [module + suffix for module in modules if module + suffix not in tensors]
                if 0 < len(absent) < len(modules):
                    raise TrtkitError(
                        f"{self._owner} lacks the tensor {absent[0]}, which its other layers have. "
                        "Download or quantize it again."
                    )
        return folded

    def _algorithm(self, config: Config, *, shares_config: bool = False) -> _Algorithm:
        if config.get("weight_format"):
            algorithm = _Algorithm(_described_format(config.section("weight_format")))
            config.read |= {"quant_algo", "group_size", "has_zero_point"}
        else:
            algorithm = config.choice("quant_algo", _ALGORITHMS)
            config.require({"has_zero_point": False})
            own = algorithm.format
            size = config.count("group_size", own.group_size, least=0, most=MAX_GROUP_SIZE)
            if own.group_size and size:
                sized = replace(own, group_size=size, group_rows=size if own.group_rows > 1 else 1)
                algorithm = replace(algorithm, format=sized)
        if not shares_config:
            refuse_unread(config, _HARMLESS)
        if algorithm.unsimulated:
            self._leave_out(f"activations to {algorithm.unsimulated}")
        return algorithm

    def _fold(self, module: ModuleTensors) -> QuantizedTensor:
        own, transposed = self._format_of(module), module.has("_weight_scale")
        if own == formats.MXFP4 and module.has("_blocks"):
            return mxfp4_stack(module)
        suffix, dot = "" if module.has("") else ".weight", "_" if transposed else "."
        shape, codes = _codes(module, suffix, own, transposed)
        scale = ".weight_scale_inv" if module.has(".weight_scale_inv") else f"{dot}weight_scale"
        scales = group_scales = zero_points = group_index = input_scale = None
        if own.group_size:
            group_scales = _group_scales(module, scale, own, shape, transposed)
            scale = f"{dot}weight_scale_2"
        if own.granularity != "none":
            take = module.take_row_scales if own.granularity == "channel" else module.take_tensor_scales
            scales = readers.row_scales(take(scale, shape), shape)
        if own.has_zero_points:
            stored = module.take(
                f"{dot}weight_zero_point", (INT8, np.dtype(np.int16)), _of_groups(own, shape, transposed)
            )
            zero_points = readers.converted(readers.stored_rows(stored, shape[:-2], transposed=transposed), to_float32)
        if own.has_group_index:
            consecutive = np.arange(shape[-1], dtype=np.int32) // own.group_size
            group_index = module.take_group_index(f"{dot}weight_g_idx", own, shape) or (lambda matrix: consecutive)
        # Weight-only FP8 goes by the same name as FP8 with calibrated inputs.
        if own.quantizes_activations and module.has(f"{dot}input_scale"):
            input_scale = float(module.take_tensor_scales(f"{dot}input_scale", shape).max())
        input_factors = _input_factors(module, f"{dot}pre_quant_scale", shape, required=own.has_input_factors)
        # W4A8_AWQ's second scale only serves to round the dequantized weights to FP8, beside its inputs.
        module.skip(f"{dot}input_scale", *[".weight_scale_2"] * (own.element == "int4"))
        own = replace(own.weight_only if input_scale is None else own, has_input_factors=input_factors is not None)
        factors = (scales, input_scale, group_scales, zero_points, input_factors, group_index)
        return QuantizedTensor(module.name + suffix, shape, own, module.taken, codes, *factors)

    def _format_of(self, module: ModuleTensors) -> WeightFormat:
        name = plain_name(module.name)
        while name and name not in self._listed:  # routed experts may be listed together
            name = name.rpartition(".")[0]
        if not (algorithm := self._listed.get(name, self._usual)):
            raise module.contradiction(" is quantized, and the config gives it no format")
        return algorithm.format


def _described_format(described: Config) -> WeightFormat:
    """trtkit writes out in full a format that ModelOpt has no name for."""
    sizes = {key: described.count(key, least=0, most=MAX_GROUP_SIZE) for key in ("group_size", "group_rows")}
    with suppress(TypeError, ValueError):
        if (own := WeightFormat(**{**described.fields, **sizes})).quantized:
            return own
    raise described.error("its weight_format describes no quantized format")


def _codes(module: ModuleTensors, suffix: str, own: WeightFormat, transposed: bool) -> tuple[Shape, RowReader]:
    stored = module.take_codes(suffix, *((UINT8, INT8) if own.bits == 4 else (own.dtype,)), may_be_stack=True)
    *stack, rows, columns = stored.info.shape
    read = readers.stored_rows(stored, stack, transposed=transposed)
    if transposed:
        rows, columns = columns, rows
    if own.element == "int4":
        return (*stack, 2 * rows, columns), readers.expanded(read, 2, lambda x: unpack_nibbles(x, INTEGER4, axis=0))
    if own.element == "fp4":
        return (*stack, rows, 2 * columns), readers.converted(read, readers.fp4_columns)
    return (*stack, rows, columns), read


def _of_groups(own: WeightFormat, shape: Shape, transposed: bool) -> Shape:
    *stack, rows, groups = group_shape(own, shape)
    return (*stack, groups, rows) if transposed else (*stack, rows, groups)


def _group_scales(module: ModuleTensors, suffix: str, own: WeightFormat, shape: Shape, transposed: bool) -> RowReader:
    *stack, rows, groups = usual = _of_groups(own, shape, transposed)
    # Its block scales keep the axes that they were reduced over.
    stored = module.take_group_scales(suffix, own, usual, *([] if transposed else [(*stack, rows, 1, groups, 1)]))
    return readers.group_scales(stored, stack, own.group_rows, transposed=transposed)


def _input_factors(module: ModuleTensors, suffix: str, shape: Shape, *, required: bool) -> ColumnReader | None:
    """None where they are all 1."""
    if not (required or module.has(suffix)):
        return None
    factors = module.take_scales(suffix, (*shape[:-2], shape[-1])).reshape(-1, shape[-1])
    return factors.__getitem__ if required or (factors != 1).any() else None
