"""The classes through which `trtllm-build` loads a rank. They mend what TensorRT-LLM's own model classes get wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from trtkit.build.trtllm.formats import gemm_of
from trtkit.build.trtllm.staging import stage_tensors, staged_config
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.files import read_json
from trtkit.storage.source import CONFIG

if TYPE_CHECKING:
    from torch import Tensor


class StagedModel:
    """Stands where `trtllm-build` expects a model class, of which it calls only `from_checkpoint`."""

    @classmethod
    def from_checkpoint(cls, ckpt_dir: str, config: Any) -> Any:
        from tensorrt_llm.models import MODEL_MAP, PretrainedConfig

        checkpoint, rank = Checkpoint(ckpt_dir, verify=config.mapping.rank == 0), config.mapping.rank
        manifest, layout = checkpoint.manifest, checkpoint.layout
        stored = read_json(checkpoint.folder / CONFIG) | {"logits_dtype": config.logits_dtype}
        fields = cls._adjusted(staged_config(stored, manifest, layout, rank // layout.tp))
        theirs: Any = MODEL_MAP[fields["architecture"]]

        class Mended(theirs):  # type: ignore[misc]
            def load(self, weights: Mapping[str, Tensor], **options: Any) -> None:
                if gemm_of(manifest.recipe).weight_only:
                    _restore_kept_experts(self, weights)
                _set_epsilons(self, manifest.spec.norm_eps)
                super().load(weights, **options)

        return Mended.from_checkpoint(
            ckpt_dir,
            rank=rank,
            config=PretrainedConfig.from_dict(fields),
            preprocess_weights_hook=lambda tensors: stage_tensors(tensors, manifest, rank % layout.tp),
        )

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


def _restore_kept_experts(model: Any, weights: Mapping[str, Tensor]) -> None:
    """For INT8, TensorRT-LLM quantizes every MoE layer, even one that the config excludes."""
    from tensorrt_llm._utils import get_init_params
    from tensorrt_llm.layers import MOE
    from tensorrt_llm.quantization import QuantMode

    for name, moe, layer in list(model.named_modules_with_parent()):
        if isinstance(moe, MOE) and weights[f"{name}.fc.weight"].is_floating_point():
            kept = type(moe)(**get_init_params(moe) | {"quant_mode": QuantMode(0)})
            if hasattr(moe, "shared_expert"):  # which is quantized or kept by itself
                kept.shared_expert = moe.shared_expert
            setattr(layer, name.rpartition(".")[2], kept)


def _set_epsilons(model: Any, epsilon: float) -> None:
    """TensorRT-LLM leaves the q/k norms, and two of Falcon's, at 1e-5 whatever the config says."""
    from tensorrt_llm.layers import LayerNorm, RmsNorm

    for _, module, _ in model.named_modules_with_parent():
        if isinstance(module, LayerNorm | RmsNorm):
            module.eps = epsilon
