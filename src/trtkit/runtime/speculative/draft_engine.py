"""Opens the engine of a draft model, if its vocabulary is the main model's."""

from __future__ import annotations

from pathlib import Path

from trtkit.build.backends import NATIVE, TRANSFORMERS, backend_of
from trtkit.errors import TrtkitError
from trtkit.runtime.config import EngineConfig
from trtkit.runtime.device import choose_device
from trtkit.runtime.engine import Engine
from trtkit.runtime.loading import open_stored
from trtkit.runtime.speculative.draft_model import MAX_REQUESTS, DraftModel
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.engine_folder import EngineFolder


def open_draft(
    draft: Path, main: EngineFolder, tokenizer: Tokenizer | None, device: str, threads: int | None
) -> DraftModel:
    stored = EngineFolder(draft)
    if backend_of(stored) not in (NATIVE, TRANSFORMERS):
        raise TrtkitError(
            f"{draft} is a {stored.backend} engine, and a draft model needs a native or transformers one."
        )
    check_vocabulary(main, stored, tokenizer)
    batch = min(MAX_REQUESTS, stored.limits.max_batch_size)
    engine = open_stored(stored, EngineConfig(draft, max_batch_size=batch, threads=threads), choose_device(device))
    assert isinstance(engine, Engine)
    return DraftModel(engine, main.spec.vocab_size)


def check_vocabulary(main: EngineFolder, draft: EngineFolder, tokenizer: Tokenizer | None) -> None:
    """`tokenizer` is the main model's."""
    own = Tokenizer(draft.folder) if (draft.folder / "tokenizer.json").exists() else None
    if difference := _difference(tokenizer, own) if tokenizer and own else _sizes(main, draft):
        raise TrtkitError(
            f"{draft.manifest.source} cannot draft for {main.manifest.source}, because their vocabularies differ: "
            f"{difference}. Choose a smaller model of the same family."
        )


def _difference(main: Tokenizer, draft: Tokenizer) -> str | None:
    """Special tokens may differ, as between a base model and its chat model. At most they cost a draft token."""
    ours, theirs = main.spellings(), draft.spellings()
    shared = (ours.keys() & theirs.keys()) - main.special_ids - draft.special_ids
    token = min((token for token in shared if ours[token] != theirs[token]), default=None)
    return None if token is None else f"token {token} is {theirs[token]!r} in one and {ours[token]!r} in the other"


def _sizes(main: EngineFolder, draft: EngineFolder) -> str | None:
    sizes = draft.spec.vocab_size, main.spec.vocab_size
    return None if sizes[0] == sizes[1] else f"one has {sizes[0]:,} tokens and the other {sizes[1]:,}"
