"""Which of transformers' own classes runs a model without a family. Importing this module takes seconds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from trtkit.errors import TrtkitError

# transformers lists these as language models, but they attend both ways, need an encoder, or do not write text.
_NOT_DECODERS = frozenset(
    {"bert-generation", "blip", "cpmant", "diffusion_gemma", "gemma4_assistant", "gemma4_unified_assistant"}
    | {"bigbird_pegasus", "blenderbot", "blenderbot-small", "marian", "pegasus", "plbart", "prophetnet", "whisper"}
    | {"musicgen", "musicgen_melody", "pi0", "pi05", "shieldgemma2", "trocr", "xlnet"}
    | {"kyutai_speech_to_text", "pixtral", "speech_to_text_2", "xlm-prophetnet"}
)


def decoder_class_name(fields: Mapping[str, Any], owner: str) -> str:
    model_type, named = fields.get("model_type"), fields.get("architectures") or []
    if not isinstance(model_type, str) or not isinstance(named, list):
        raise TrtkitError(f"The config of {owner} must have a model_type, and a list as its architectures.")
    known = model_type in transformers.CONFIG_MAPPING
    if fields.get("auto_map") and not (known and all(str(name) in dir(transformers) for name in named)):
        raise TrtkitError(
            f"{owner} needs the Python code in its own folder, and trtkit never runs that. transformers "
            f"{transformers.__version__} has no {named[0] if named else model_type}; a later release may."
        )
    if not known:
        raise TrtkitError(
            f"transformers {transformers.__version__} has no {model_type} model, which {owner} is. "
            "A later release may have it."
        )
    # The whole multimodal model comes first, as its files hold the towers too.
    tasks = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM")
    candidates = [name for task in tasks if (name := _classes(task).get(model_type))]
    if not candidates or model_type in _NOT_DECODERS or model_type in _classes("MASKED_LM"):
        raise not_a_decoder(fields, owner)
    return next((name for name in candidates if name in named), candidates[0])


def _classes(task: str) -> Mapping[str, str]:
    return getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", {})


def not_a_decoder(fields: Mapping[str, Any], owner: str) -> TrtkitError:
    return TrtkitError(f"{owner} is a {fields['model_type']} model, which is not a decoder-only language model.")
