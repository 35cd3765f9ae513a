"""Where the PyTorch backend applies a LoRA adapter rightly. Elsewhere it mostly drops modules, without an error."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trtkit import machine
from trtkit.build.backend import MERGE_THE_ADAPTER
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.formats import PYTORCH_BACKEND
from trtkit.errors import Unsupported

if TYPE_CHECKING:
    from trtkit.build.choice import Demands

_ATTENTION = frozenset({"q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj"})
_ALL = _ATTENTION | {"gate_proj", "up_proj", "gate_up_proj", "down_proj"}
# By family, the modules that its class hands the adapter on to.
_MODULES = {"llama": _ALL, "phi3": _ALL, "gemma3_text": _ALL, "mistral": _ATTENTION}
_MODULES_FROM_1_4 = _MODULES | {"qwen3": _ALL}


def lora_obstacle(subject: BuildInput, demands: Demands) -> Unsupported | None:
    if "speculation" in demands.features:  # its LoRA kernel takes one token of each request that decodes
        return Unsupported(
            f"{PYTORCH_BACKEND} has no LoRA beside draft tokens", "leave out --draft and --prompt-lookup"
        )
    if subject.layout.pp > 1:
        return Unsupported(f"{PYTORCH_BACKEND} is not known to apply LoRA in pipeline stages", "use --tp")
    by_family = _MODULES_FROM_1_4 if machine.trtllm_is_mended() else _MODULES
    if subject.tree or not (modules := by_family.get(subject.spec.family)):
        return Unsupported(f"{PYTORCH_BACKEND} applies LoRA only to {', '.join(by_family)} models", MERGE_THE_ADAPTER)
    spec = subject.spec
    if spec.heads * spec.head_size != spec.hidden_size:
        modules -= {"o_proj"}  # its cache of adapters takes that matrix for square
    if dropped := demands.lora_modules - modules:
        return Unsupported(f"{PYTORCH_BACKEND} cannot apply LoRA to this model's {min(dropped)}", MERGE_THE_ADAPTER)
    return None
