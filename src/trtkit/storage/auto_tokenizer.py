"""Has transformers' `AutoTokenizer` resolve a folder's tokenizer files, and stores what it made of them."""

from __future__ import annotations

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.storage.files import read_json, write_json

TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
RESOLVED = "trtkit_tokenizer.json"  # all that the runtime needs beside the resolved tokenizer.json

_ANY_TOKENIZER = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is, under this name in transformers 4 and 5
_REFUSED = 3
# The parent's import path replaces the child's, which would begin with the current folder: perhaps the model's.
_CHILD = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import _run_as_child; _run_as_child(sys.argv[1])"


def resolve(folder: Path) -> None:
    """Rewrites the two tokenizer files of a scratch folder, and adds `RESOLVED`. Raises with transformers' reason.

    transformers imports torch if it can. A child process without it needs a third of the time and memory, and
    gives the memory back.
    """
    if "transformers" not in sys.modules:
        with suppress(OSError):
            command = [sys.executable or "", "-c", _CHILD, str(folder), *map(str, sys.path)]
            child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
            if child.returncode == _REFUSED:
                raise TrtkitError(child.stdout.decode(errors="replace"))
            if (folder / RESOLVED).exists():
                return
    # Also where Python is embedded, as in Triton Inference Server, and has no interpreter to start.
    _resolve_here(folder)


def _run_as_child(folder: str) -> None:
    sys.modules.update(dict.fromkeys(("torch", "torchvision", "tensorflow", "jax", "flax", "scipy", "sklearn")))  # type: ignore[arg-type]
    try:
        _resolve_here(Path(folder))
    except TrtkitError as error:
        os.write(sys.stdout.fileno(), str(error).encode(errors="replace"))
        os._exit(_REFUSED)
    os._exit(0)  # unloading transformers would take longer than its work did


def _resolve_here(folder: Path) -> None:
    from transformers.utils import logging

    config = _portable(read_optional(folder / TOKENIZER_CONFIG))
    write_json(folder / TOKENIZER_CONFIG, config)
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        tokenizer = _load(folder)
        backend = tokenizer.backend_tokenizer
        # Some files carry the settings of their training run, which would cut or pad prompts silently.
        backend.no_truncation()
        backend.no_padding()
        resolved = {
            "chat_templates": _chat_templates(tokenizer, folder),
            "special_tokens": tokenizer.special_tokens_map,
            "end_token_ids": _end_token_ids(tokenizer, config, read_optional(folder / "special_tokens_map.json")),
            "split_special_tokens": bool(tokenizer.split_special_tokens),
        }
        serialized = backend.to_str()
    except Exception as error:  # each tokenizer class fails in its own way
        raise TrtkitError(" ".join(str(error).split())[:300] or type(error).__name__) from None
    finally:
        logging.set_verbosity(verbosity)
    (folder / TOKENIZER).write_text(serialized, encoding="utf-8")
    # The class may have come from the model's config.json, which a checkpoint or engine does not have.
    config.pop("auto_map", None)
    config.pop("fast_tokenizer_files", None)
    write_json(folder / TOKENIZER_CONFIG, _portable(config | {"tokenizer_class": type(tokenizer).__name__}))
    write_json(folder / RESOLVED, resolved)


def _load(folder: Path) -> Any:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} has no form that the tokenizers library runs")
    except Exception:
        if not (folder / TOKENIZER).exists():
            raise
        # The class is the model's own code, or newer than this transformers, and tokenizer.json is whole without it.
        return getattr(transformers, _ANY_TOKENIZER).from_pretrained(folder, local_files_only=True)
    return tokenizer


def _portable(config: dict[str, Any]) -> dict[str, Any]:
    """Respells what transformers 5 saves and transformers 4, which TensorRT-LLM 1.2 pins, cannot read."""
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = _ANY_TOKENIZER
    if isinstance(config.get("extra_special_tokens"), list) and (extra := config.pop("extra_special_tokens")):
        config["additional_special_tokens"] = extra
    return config


def _chat_templates(tokenizer: Any, folder: Path) -> dict[str, str]:
    # A multimodal model may keep its template in its processor's file.
    found = tokenizer.chat_template or read_optional(folder / "chat_template.json").get("chat_template") or {}
    templates = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(source, str) for source in templates.values()):
        raise TypeError("a chat template is not text")
    return templates


def _end_token_ids(tokenizer: Any, *configs: dict[str, Any]) -> list[int]:
    """transformers keeps one `eos_token`. Where a fine-tune's files disagree, each of theirs ends a reply."""
    named = [config.get("eos_token") for config in configs]
    texts = [tokenizer.eos_token, *(token.get("content") if isinstance(token, dict) else token for token in named)]
    ids = {tokenizer.backend_tokenizer.token_to_id(text) for text in texts if isinstance(text, str)}
    return sorted(ids - {None})


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
