"""Speculative decoding on TensorRT-LLM's PyTorch backend, whose classes and keywords differ by release."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from trtkit.build.backends import TRTLLM_PYTORCH, backend_of
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.formats import PYTORCH_BACKEND
from trtkit.build.trtllm.pytorch.tree import class_of
from trtkit.errors import TrtkitError
from trtkit.runtime.config import EngineConfig
from trtkit.runtime.speculative.draft_engine import check_vocabulary
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.engine_folder import EngineFolder

DRAFT_TOKENS = 4
_LONGEST_NGRAM = 4
# Without the first, some of its methods decode greedily whatever a request asks. The second is from 1.4.
_FOR_SAMPLING = {"allow_advanced_sampling": True, "enable_penalty": True}


def check_speculation(stored: EngineFolder, subject: BuildInput, config: EngineConfig) -> None:
    advice = "Leave out --draft and --prompt-lookup."
    if config.prompt_lookup and config.draft is not None:
        raise TrtkitError(f"{PYTORCH_BACKEND} takes --draft or --prompt-lookup, and not both.")
    if subject.layout.pp > 1:
        raise TrtkitError(f"{PYTORCH_BACKEND} does not decode speculatively in pipeline stages. {advice}")
    if (theirs := class_of(subject)) and not theirs.speculates:
        raise TrtkitError(f"{PYTORCH_BACKEND} is not known to decode this model rightly with draft tokens. {advice}")
    if config.draft is None:
        return
    draft = EngineFolder(Path(config.draft))
    if backend_of(draft) is not TRTLLM_PYTORCH:
        raise TrtkitError(
            f"{draft.folder} is a {draft.backend} engine, and {PYTORCH_BACKEND} needs an export to draft."
        )
    if (theirs := class_of(BuildInput.stored_in(draft.folder, draft.manifest))) and not theirs.speculates:
        raise TrtkitError(f"{draft.manifest.source} is not known to drop rejected tokens rightly, so it cannot draft.")
    if draft.spec.vocab_size != stored.spec.vocab_size:
        raise TrtkitError(
            f"{PYTORCH_BACKEND} needs a draft model with a vocabulary of the same size, {stored.spec.vocab_size:,}, "
            f"and {draft.manifest.source} has {draft.spec.vocab_size:,}."
        )
    check_vocabulary(stored, draft, Tokenizer(stored.folder) if (stored.folder / "tokenizer.json").exists() else None)


def speculative_config(llmapi: Any, draft: str | Path | None) -> Any:
    """Prompt lookup, without a `draft`."""
    settings: dict[str, Any] = {"max_draft_len": DRAFT_TOKENS}
    if draft is not None:
        method = llmapi.DraftTargetDecodingConfig
        key = "speculative_model" if "speculative_model" in method.model_fields else "speculative_model_dir"
        settings[key] = str(draft)
    elif (method := getattr(llmapi, "SADecodingConfig", None)) is None:
        method = llmapi.NGramDecodingConfig
        # With one pool for all, a caller could time what others have sent.
        settings |= {"max_matching_ngram_size": _LONGEST_NGRAM, "is_public_pool": False}
    return method(**settings, **{key: on for key, on in _FOR_SAMPLING.items() if key in method.model_fields})
