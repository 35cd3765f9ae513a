"""How a Hugging Face folder spells its quantized matrices, and says which they are."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from trtkit.model.formats import WeightFormat
from trtkit.model.weights import Weight
from trtkit.storage.manifest import installed_versions
from trtkit.storage.modelopt_layout import HF_QUANT_CONFIG, hf_quant_configs, hf_tensors
from trtkit.storage.tensorfile import TensorInfo, TensorWriter


class EncodedMatrix(Protocol):
    @property
    def tensors(self) -> Mapping[str, TensorInfo]: ...

    def write(self, writer: TensorWriter, first_row: int, weight: Weight) -> None: ...


class QuantConfigs(NamedTuple):
    in_config: dict[str, Any]  # config.json's `quantization_config`
    files: dict[str, dict[str, Any]]  # further JSON files, by name


class Encoding(Protocol):
    keeps_batched_stacks: bool  # whether gpt-oss's and Llama 4's experts stay stacked. Any others are stored singly

    def matrix(
        self, name: str, weight_format: WeightFormat, shape: tuple[int, ...], dtype: str, *, row_parallel: bool
    ) -> EncodedMatrix:
        """`name` is that of the float tensor, and `dtype` the model's."""

    def configs(self, formats: Mapping[str, WeightFormat], float_modules: Sequence[str]) -> QuantConfigs:
        """Between them, the two name every module that has a matrix."""


class ModelOptEncoding:
    """`excluded` overrules the patterns that would be derived from the modules' names."""

    keeps_batched_stacks = True

    def __init__(self, excluded: Sequence[str] | None = None) -> None:
        self._excluded = excluded

    def matrix(
        self, name: str, weight_format: WeightFormat, shape: tuple[int, ...], dtype: str, *, row_parallel: bool
    ) -> EncodedMatrix:
        return hf_tensors(name, weight_format, shape, dtype, row_parallel=row_parallel)

    def configs(self, formats: Mapping[str, WeightFormat], float_modules: Sequence[str]) -> QuantConfigs:
        # A tied head has no tensor, and is a module all the same.
        excluded = self._excluded or exclusion_patterns({"lm_head", *float_modules} - formats.keys(), formats)
        version = installed_versions(["nvidia-modelopt"]).get("nvidia-modelopt")
        own_file, in_config = hf_quant_configs(formats, excluded, version)
        return QuantConfigs(in_config, {HF_QUANT_CONFIG: own_file})


def exclusion_patterns(float_modules: Iterable[str], quantized_modules: Collection[str]) -> list[str]:
    """Each float module goes with the outermost one around it that holds nothing quantized.

    So the patterns still match after a runtime has fused and renamed the modules inside that one.
    """
    quantized = sorted(quantized_modules)

    def begins_any(prefix: str) -> bool:
        index = bisect_left(quantized, prefix)
        return index < len(quantized) and quantized[index].startswith(prefix)

    def pattern(module: str) -> str:
        steps = module.split(".")
        for outer in (".".join(steps[:depth]) for depth in range(1, len(steps))):
            if not begins_any(f"{outer}."):
                return f"{outer}.*" if begins_any(outer) else f"{outer}*"  # layers.1* would match layers.10
        return module

    return sorted(set(map(pattern, float_modules)))
