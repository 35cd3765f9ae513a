"""The classes through which `trtllm-build` loads a rank. They mend what TensorRT-LLM's own model classes get wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trtkit.build.trtllm.formats import INT8_GEMM, gemm_of
from trtkit.build.trtllm.staging import StagedRank
from trtkit.model.formats import WeightFormat
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.files import read_json
from trtkit.storage.source import CONFIG

if TYPE_CHECKING:
    from torch import Tensor

_EXPERT_DTYPES = {"int8": "int8", "int4": "int8", "fp8": "fp8"}  # by element, as its own constructor chooses them


class StagedModel:
    """Stands where `trtllm-build` expects a model class, of which it calls only `from_checkpoint`."""

    @classmethod
    def from_checkpoint(cls, ckpt_dir: str, config: Any) -> Any:
        from tensorrt_llm.models import MODEL_MAP, PretrainedConfig
        from tensorrt_llm.models.modeling_utils import LayerQuantConfig

        checkpoint, rank = Checkpoint(ckpt_dir, verify=config.mapping.rank == 0), config.mapping.rank
        staged = StagedRank(checkpoint, rank)
        stored = read_json(checkpoint.folder / CONFIG) | {"logits_dtype": config.logits_dtype}
        fields = cls._adjusted(staged.config(stored))
        theirs: Any = MODEL_MAP[fields["architecture"]]

        class Mended(theirs):  # type: ignore[misc]
            def load(self, weights: Mapping[str, Tensor], **options: Any) -> None:
                _declare_experts(self, staged.formats, fields["dtype"])
                _set_epsilons(self, checkpoint.spec.norm_eps)
                super().load(weights, **options)

            def prepare_inputs(self, *args: Any, **options: Any) -> Any:
                _keep_int8_plugin(staged.formats, fields["dtype"])
                return super().prepare_inputs(*args, **options)

        config = PretrainedConfig.from_dict(fields)
        if layers := staged.quantized_layers():
            mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
            config.quantization = LayerQuantConfig.from_dict(fields["quantization"] | mixed)
        return Mended.from_checkpoint(ckpt_dir, rank=rank, config=config, preprocess_weights_hook=staged.stage)

    @staticmethod
    def _adjusted(fields: dict[str, Any]) -> dict[str, Any]:
        return fields


class LongRopeModel(StagedModel):
    """For an engine that is longer than LongRoPE's original context, in which every request gets the long factors.

    TensorRT-LLM would choose anew in each step, by the longest prompt in the batch, over keys that are already rotated.
    """

    @staticmethod
    def _adjusted(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"longrope_scaling_short_factors": fields["longrope_scaling_long_factors"]}


def _declare_experts(model: Any, formats: Mapping[str, WeightFormat], dtype: str) -> None:
    """TensorRT-LLM gives all routed experts one format, even where the config excludes a layer or gives it another."""
    from tensorrt_llm._utils import str_dtype_to_trt
    from tensorrt_llm.layers import MOE
    from tensorrt_llm.quantization import QuantMode

    for name, moe, _ in list(model.named_modules_with_parent()):
        if not isinstance(moe, MOE):
            continue
        own = formats.get(f"{name}.fc")
        gemm = own and gemm_of(own)
        moe.quant_mode = QuantMode.from_quant_algo(gemm.algorithm if gemm else None)
        moe.weight_dtype = str_dtype_to_trt(_EXPERT_DTYPES.get(own.element, dtype) if own else dtype)
        if own and own.element == "int4":
            moe.group_size, moe.zero = own.group_size, own.has_zero_points
        moe.init_experts()
        # A 4-bit layer forgets that it is a shared expert's, and would all-reduce what the block all-reduces again.
        if (shared := formats.get(f"{name}.shared_expert.proj")) and shared.bits == 4:
            moe.shared_expert.proj.tp_group = None


def _keep_int8_plugin(formats: Mapping[str, WeightFormat], dtype: str) -> None:
    """Beside INT4 the builder turns on only that plugin, and INT8 layers would take shuffled codes for plain ones."""
    from tensorrt_llm._common import default_net

    if any(gemm_of(own) is INT8_GEMM for own in formats.values()):
        default_net().plugin_config.weight_only_quant_matmul_plugin = dtype


def _set_epsilons(model: Any, epsilon: float) -> None:
    """TensorRT-LLM leaves the q/k norms, and two of Falcon's, at 1e-5 whatever the config says."""
    from tensorrt_llm.layers import LayerNorm, RmsNorm

    for _, module, _ in model.named_modules_with_parent():
        if isinstance(module, LayerNorm | RmsNorm):
            module.eps = epsilon
