"""Where an export departs from ModelOpt's own spelling, so that the PyTorch backend's classes read it rightly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trtkit.build.trtllm.pytorch.classes import TreeClass
from trtkit.convert.hf_layout.encoding import EncodedMatrix, ModelOptEncoding, QuantConfigs, exclusion_patterns
from trtkit.model.formats import FP8_BLOCK, MXFP4, WeightFormat
from trtkit.storage.modelopt_layout import DEEPSEEK_NAMING, hf_tensors

_BESIDE_MXFP4 = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


class ExportEncoding(ModelOptEncoding):
    def matrix(
        self, name: str, weight_format: WeightFormat, shape: tuple[int, ...], dtype: str, *, row_parallel: bool
    ) -> EncodedMatrix:
        """Routed experts look for block scales only under DeepSeek's name, and go without any otherwise."""
        tensors = hf_tensors(name, weight_format, shape, dtype, row_parallel=row_parallel)
        return replace(tensors, naming=DEEPSEEK_NAMING) if weight_format == FP8_BLOCK else tensors


class TreeEncoding(ExportEncoding):
    """For a model without a family."""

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
