"""What an export of a model without a family says of its quantized modules, in the words of that model's class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from trtkit.build.trtllm.pytorch.classes import TreeClass
from trtkit.convert.hf_layout.encoding import ModelOptEncoding, QuantConfigs, exclusion_patterns
from trtkit.model.formats import MXFP4, WeightFormat

_BESIDE_MXFP4 = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


class TreeEncoding(ModelOptEncoding):
    def __init__(self, theirs: TreeClass) -> None:
        super().__init__()
        self._theirs = theirs

    def configs(self, formats: Mapping[str, WeightFormat], float_modules: Sequence[str]) -> QuantConfigs:
        if self._theirs.takes_mxfp4_stacks and MXFP4 in formats.values():
            # As gpt-oss was released. Only then does it choose the MXFP4 kernel that suits the GPU.
            return QuantConfigs({"quant_method": "mxfp4", "modules_to_not_convert": _BESIDE_MXFP4}, {})
        excluded = exclusion_patterns({"lm_head", *float_modules} - formats.keys(), formats)
        for in_files, in_class in self._theirs.renames.items():
            excluded += [pattern.replace(in_files, in_class) for pattern in excluded if in_files in pattern]
        return ModelOptEncoding(excluded).configs(formats, float_modules)
