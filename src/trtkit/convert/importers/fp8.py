"""The two layouts that models are released in: FP8, by tensor or by block, and the MXFP4 experts of gpt-oss."""

from __future__ import annotations

from trtkit.convert.importers import readers
from trtkit.convert.importers.module_tensors import UINT8, ModuleTensors, group_shape
from trtkit.convert.importers.patterns import by_steps
from trtkit.convert.importers.quantization import Quantization, block_format, refuse_unread, strings
from trtkit.convert.importers.quantized_tensor import QuantizedTensor
from trtkit.model.families.config import Config
from trtkit.model.formats import FLOAT8, FP8, FP8_W8A8, MXFP4

_HARMLESS = ("quant_method", "dequantize")  # the latter tells transformers how to load it
_INPUT_SCALES = (".input_scale", ".activation_scale", "_activation_scale")


class Fp8(Quantization):
    markers = (".weight_scale_inv", ".weight_scale", "_scale_inv")  # the last is of stacked experts

    def __init__(self, config: Config) -> None:
        self._blocks = block_format(config, "weight_block_size") if config.get("weight_block_size") else None
        super().__init__(config, "block FP8" if self._blocks else "FP8")
        # DeepSeek's script that casts its weights to bfloat16 leaves the config as it is.
        self.may_be_stale = self._blocks is not None
        config.require({"fmt": "e4m3", "expert_dtype": "fp8"})
        config.choice("scale_fmt", {"float": None, "ue8m0": None}, "float")  # either way, its tensors say
        is_static = config.choice("activation_scheme", {"static": True, "dynamic": False}, "dynamic")
        self._scales_inputs = is_static and not self._blocks
        if not self._scales_inputs:
            self._leave_out("activations to FP8")
        if config.get("kv_cache_scheme"):
            self._leave_out("its KV cache")
        excluded = [*strings(config, "modules_to_not_convert"), *strings(config, "ignored_layers")]
        self._excluded = by_steps(config.owner, excluded)
        refuse_unread(config, (*_HARMLESS, "modules_to_convert", "weight_per_tensor", "act_per_tensor"))

    def _fold(self, module: ModuleTensors) -> QuantizedTensor:
        stored = module.take_codes("" if module.has("") else ".weight", FLOAT8, may_be_stack=True)
        name, shape = stored.name, stored.info.shape
        codes = readers.stored_rows(stored, shape[:-2])
        scale = next(filter(module.has, self.markers), self.markers[0 if self._blocks else 1])
        if own := self._blocks:
            of_blocks = module.take_group_scales(scale, own, group_shape(own, shape))
            module.skip(*_INPUT_SCALES)
            group_scales = readers.group_scales(of_blocks, shape[:-2], own.group_rows)
            return QuantizedTensor(name, shape, own, module.taken, codes, group_scales=group_scales)
        scales = readers.row_scales(module.take_tensor_scales(scale, shape), shape)
        if not self._scales_inputs:
            return QuantizedTensor(name, shape, FP8, module.taken, codes, scales)
        of_inputs = module.take_tensor_scales(next(filter(module.has, _INPUT_SCALES), _INPUT_SCALES[0]), shape)
        return QuantizedTensor(name, shape, FP8_W8A8, module.taken, codes, scales, float(of_inputs.max()))


class Mxfp4(Quantization):
    markers = ("_blocks",)

    def __init__(self, config: Config) -> None:
        super().__init__(config, "MXFP4")
        self._excluded = by_steps(config.owner, strings(config, "modules_to_not_convert"))
        refuse_unread(config, _HARMLESS)

    def _fold(self, module: ModuleTensors) -> QuantizedTensor:
        return mxfp4_stack(module)


def mxfp4_stack(module: ModuleTensors) -> QuantizedTensor:
    blocks = module.take("_blocks", [UINT8])
    if len(blocks.shape) != 4 or blocks.shape[-1] != MXFP4.group_size // 2 or 0 in blocks.shape:
        raise module.contradiction(f"_blocks has shape {list(blocks.shape)}, not [experts, out, groups, 16]")
    experts, rows, groups, _ = blocks.shape
    codes = readers.converted(readers.stored_rows(blocks, [experts]), readers.fp4_columns)
    scales = readers.group_scales(module.take_group_scales("_scales", MXFP4, blocks.shape[:-1]), [experts])
    shape = (experts, rows, groups * MXFP4.group_size)
    return QuantizedTensor(module.name, shape, MXFP4, module.taken, codes, group_scales=scales)
