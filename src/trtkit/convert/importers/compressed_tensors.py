"""The compressed-tensors layout, which llm-compressor writes and vLLM loads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.importers import readers
from trtkit.convert.importers.module_tensors import (
    FLOATS,
    INT8,
    INT32,
    INT64,
    UINT8,
    ModuleTensors,
    Shape,
    group_shape,
    whole,
)
from trtkit.convert.importers.patterns import Patterns
from trtkit.convert.importers.quantization import (
    MAX_GROUP_SIZE,
    WHOLE_ROW,
    Quantization,
    block_format,
    integer_format,
    refuse_unread,
    strings,
)
from trtkit.convert.importers.quantized_tensor import ColumnReader, QuantizedTensor, RowReader
from trtkit.convert.tensor_names import plain_name
from trtkit.model.families.config import Config
from trtkit.model.formats import (
    FLOAT8,
    FP8,
    FP8_CHANNEL,
    INTEGER4,
    MXFP4,
    NVFP4,
    Activations,
    WeightFormat,
    to_float32,
)

# The names of the ways to store codes. Which one a module has is also plain from its tensors.
_FORMATS = dict.fromkeys((
    "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision", "dense",
))  # fmt: skip
_STRATEGIES = {name: name for name in ("tensor", "channel", "group", "tensor_group", "block")}
# Whether the order of calibration changed which inputs share a group.
_ORDERS = {"group": True, "dynamic": True, "weight": False, "static": False}
_HARMLESS = ("quant_method", "version", "global_compression_ratio", "quantization_status")
_HARMLESS_ARGUMENTS = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
_INPUT_TENSORS = (".input_scale", ".input_zero_point", ".input_global_scale", ".output_scale", ".output_zero_point")
_REGEX = "re:"


@dataclass(frozen=True)
class _Scheme:
    format: WeightFormat  # an integer's scale for a row or a tensor is taken as that of a group, the whole row
    has_one_scale: bool = False  # for the whole of an integer matrix


class CompressedTensors(Quantization):
    markers = (".weight_packed", ".weight_scale")

    def __init__(self, config: Config) -> None:
        super().__init__(config, "compressed-tensors")
        config.choice("format", _FORMATS, "dense")
        config.section("sparsity_config").require({"format": "dense"})  # zeros that are stored like any other value
        groups = config.section("config_groups")
        targets: dict[str, _Scheme] = {}
        for group in map(groups.section, groups.fields):
            names, scheme = strings(group, "targets"), self._scheme(group)
            targets |= dict.fromkeys(names, scheme) if scheme else {}
        # Its own order: a module's name, then regular expressions as they sort, then its class.
        self._by_name = {plain_name(name): scheme for name, scheme in targets.items()}
        self._by_expression = [
            (_patterns(config, [name]), targets[name]) for name in sorted(targets) if name.startswith(_REGEX)
        ]
        self._excluded = _patterns(config, strings(config, "ignore"))
        self._named = [name for name in targets if not self._excluded.match(name)]
        self.may_be_stale = not targets
        if config.get("kv_cache_scheme"):
            self._leave_out("its KV cache")
        refuse_unread(config, _HARMLESS)

    def _scheme(self, group: Config) -> _Scheme | None:
        group.choice("format", _FORMATS, "dense")
        weights, inputs = group.section("weights"), group.section("input_activations")
        scheme = _weight_scheme(weights) if weights.fields else None
        if scheme and (activations := _simulated(inputs, scheme.format)) != "float":
            scheme = replace(scheme, format=replace(scheme.format, activations=activations))
        elif inputs.fields:
            kind = inputs.choice("type", {"int": "INT", "float": "FP"}, "int")
            self._leave_out(f"activations to {kind}{inputs.count('num_bits', 8)}")
        if group.get("output_activations"):
            self._leave_out("the outputs of its matrices")
        refuse_unread(group, ())
        return scheme

    def _fold(self, module: ModuleTensors) -> QuantizedTensor:
        scheme = self._scheme_of(module)
        own = scheme.format
        shape, codes = _codes(module, own)
        scales = group_scales = input_scale = None
        if scheme.has_one_scale:
            of_rows = readers.row_scales(module.take_tensor_scales(".weight_scale", shape), shape)
            group_scales = readers.converted(of_rows, lambda scales: scales[:, None])
        elif own.group_size:
            stored = module.take_group_scales(".weight_scale", own, group_shape(own, shape))
            group_scales = readers.group_scales(stored, group_rows=own.group_rows)
        else:
            take = module.take_row_scales if own.granularity == "channel" else module.take_tensor_scales
            scales = readers.row_scales(take(".weight_scale", shape), shape)
        # NVFP4's global scales divide.
        if own.group_scale_type == "e4m3":
            scales = readers.row_scales(np.reciprocal(module.take_tensor_scales(".weight_global_scale", shape)), shape)
        if own.activations == "nvfp4":
            input_scale = (1 / module.take_tensor_scales(".input_global_scale", shape)).item()
        elif own.activations == "fp8":
            input_scale = module.take_tensor_scales(".input_scale", shape).item()
        zero_points, index = _zero_points(module, scheme, shape), _group_index(module, own, shape)
        module.skip(*_INPUT_TENSORS)
        own = replace(own, has_group_index=index is not None)
        factors = (scales, input_scale, group_scales, zero_points, None, index)
        tensor = QuantizedTensor(f"{module.name}.weight", shape, own, module.taken, codes, *factors)
        return tensor.simplified(has_negative_scales=module.has_negative_scales)

    def _scheme_of(self, module: ModuleTensors) -> _Scheme:
        kind = "Embedding" if "embed" in module.name.rpartition(".")[2] else "Linear"
        scheme = (
            self._by_name.get(plain_name(module.name))
            or next((scheme for patterns, scheme in self._by_expression if patterns.match(module.name)), None)
            or self._by_name.get(kind)
        )
        if not scheme:
            raise module.contradiction(" is quantized, and no config group has it among its targets")
        return scheme


def _patterns(config: Config, targets: list[str]) -> Patterns:
    names = [name for name in targets if not name.startswith(_REGEX)]
    return Patterns(config.owner, names, [name.removeprefix(_REGEX) for name in targets if name.startswith(_REGEX)])


def _weight_scheme(weights: Config) -> _Scheme:
    size = weights.count("group_size", 0, least=-1, most=MAX_GROUP_SIZE)
    strategy = weights.choice("strategy", _STRATEGIES, "group" if size > 0 else "channel" if size else "tensor")
    if (size > 0) != (strategy in ("group", "tensor_group")):
        raise weights.error(f"a group_size of {weights.get('group_size')} does not go with the strategy {strategy}")
    weights.require({"dynamic": False})
    order = weights.get("actorder", False)
    reorders = order if isinstance(order, bool) else weights.choice("actorder", _ORDERS)
    if weights.choice("type", {"int": True, "float": False}, "int"):
        if strategy in ("tensor_group", "block"):
            raise weights.error(f"the strategy {strategy} is not supported for integers")
        own = integer_format(
            weights, "num_bits", size if size > 0 else WHOLE_ROW, symmetric=weights.flag("symmetric", True)
        )
    else:
        own = _float_format(weights, strategy, size)
    refuse_unread(weights, _HARMLESS_ARGUMENTS)
    own = replace(own, has_group_index=reorders and strategy == "group")
    return _Scheme(own, has_one_scale=own.is_integer and strategy == "tensor")


def _float_format(weights: Config, strategy: str, size: int) -> WeightFormat:
    weights.require({"symmetric": True})
    bits = weights.count("num_bits", 8)
    if bits == 4 and strategy in ("tensor_group", "group"):
        return replace(NVFP4 if strategy == "tensor_group" else MXFP4, group_size=size)
    if bits != 8 or strategy == "tensor_group":
        raise weights.error(f"floats of {bits} bits with the strategy {strategy} are not supported")
    if strategy == "block":
        return block_format(weights, "block_structure")
    if strategy == "group":
        is_mx = weights.get("scale_dtype") == "torch.uint8"
        return WeightFormat("fp8", group_size=size, group_scale_type="e8m0" if is_mx else "float")
    return FP8 if strategy == "tensor" else FP8_CHANNEL


def _simulated(inputs: Config, own: WeightFormat) -> Activations:
    """The rounding of inputs, if it is one that goes with these weights in trtkit too."""
    if inputs.get("type") != "float" or not inputs.flag("symmetric", True):
        return "float"
    how = (inputs.get("num_bits", 8), inputs.get("strategy", "tensor"), inputs.get("dynamic", False))
    if how == (8, "tensor", False) and own in (FP8, FP8_CHANNEL):
        return "fp8"
    is_nvfp4 = how == (4, "tensor_group", "local") and inputs.get("group_size") == NVFP4.group_size
    return "nvfp4" if is_nvfp4 and own == NVFP4 else "float"


def _codes(module: ModuleTensors, own: WeightFormat) -> tuple[Shape, RowReader]:
    if own.element == "fp4":
        stored = module.take_codes(".weight_packed", UINT8)
        rows, pairs = stored.info.shape
        return (rows, 2 * pairs), readers.converted(readers.stored_rows(stored), readers.fp4_columns)
    if own.is_integer and not module.has(".weight"):
        stored = module.take_codes(".weight_packed", INT32)
        rows, columns = map(int, whole(module.take(".weight_shape", (INT64, INT32), (2,))))
        if stored.info.shape != (rows, -(-columns * own.bits // 32)):
            raise module.contradiction(
                f".weight_packed has shape {list(stored.info.shape)}, which is not {rows} x {columns} codes of "
                f"{own.bits} bits"
            )
        words = readers.stored_rows(stored)
        return (rows, columns), readers.converted(words, lambda x: readers.unpack_words(x, own.bits)[:, :columns])
    stored = module.take_codes(".weight", INT8 if own.is_integer else FLOAT8)

    def narrowed(codes: NDArray[Any]) -> NDArray[Any]:
        if not -8 <= codes.min() <= codes.max() <= 7:
            raise module.contradiction(".weight has codes of more than 4 bits")
        return (codes.view(np.uint8) & 15).view(INTEGER4)

    read = readers.stored_rows(stored)
    return stored.info.shape, readers.converted(read, narrowed) if own.bits == 4 else read


def _zero_points(module: ModuleTensors, scheme: _Scheme, shape: Shape) -> RowReader | None:
    own, suffix = scheme.format, ".weight_zero_point"
    if not own.has_zero_points:
        # Older releases stored those of symmetric codes too.
        if module.has(suffix) and to_float32(whole(module.take(suffix, (INT8, UINT8, FLOAT8, *FLOATS)))).any():
            raise module.contradiction(f"{suffix} is not zero, and its codes are said to be symmetric")
        return None
    if scheme.has_one_scale:
        of_rows = readers.row_scales(to_float32(whole(module.take(suffix, [INT8], (1,), ()))), shape)
        return readers.converted(of_rows, lambda zeros: zeros[:, None])
    rows, groups = group_shape(own, shape)
    if module.info(suffix).dtype == INT8:
        return readers.converted(readers.stored_rows(module.take(suffix, [INT8], (rows, groups))), to_float32)
    per_word = 32 // own.bits
    words = readers.stored_rows(module.take(suffix, [INT32], (-(-rows // per_word), groups)))
    return readers.expanded(words, per_word, lambda x: to_float32(readers.unpack_words(x.T, own.bits).T))


def _group_index(module: ModuleTensors, own: WeightFormat, shape: Shape) -> ColumnReader | None:
    if not (own.has_group_index or (own.group_size and module.has(".weight_g_idx"))):
        return None
    index = module.take_group_index(".weight_g_idx", own, shape)
    if index and not own.has_group_index:
        raise module.contradiction('.weight_g_idx reorders its inputs, and actorder is not "group"')
    return index
