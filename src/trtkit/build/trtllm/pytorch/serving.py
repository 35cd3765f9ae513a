"""How TensorRT-LLM's own server is started on an export."""

from __future__ import annotations

import json
import shlex
from pathlib import Path

from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.pytorch.support import pytorch_environment, pytorch_obstacle
from trtkit.build.trtllm.pytorch.tree import class_of, unchecked_window
from trtkit.storage.manifest import read_manifest


def serve_command(folder: Path) -> str | None:
    """A line for a POSIX shell, or None for an export that TensorRT-LLM cannot run."""
    subject = BuildInput.stored_in(folder, read_manifest(folder))
    if pytorch_obstacle(subject):
        return None
    layout, theirs = subject.layout, class_of(subject)
    words = ["trtllm-serve", str(folder.resolve())]
    words += [f"--{name}_size={size}" for name in ("tp", "pp", "ep") if (size := getattr(layout, name)) > 1]
    if window := theirs and unchecked_window(subject):
        words.append(f"--max_seq_len={window}")
    kv_cache: dict[str, object] = {"dtype": "fp8"} if subject.recipe.kv_cache.quantized else {}
    if theirs and not theirs.reuses_blocks:
        kv_cache["enable_block_reuse"] = False
    variables = [f"{name}={value}" for name, value in pytorch_environment(subject).items()]
    command = " ".join(['TRTLLM_NO_USAGE_STATS="${TRTLLM_NO_USAGE_STATS:-1}"', *variables, shlex.join(words)])
    if not kv_cache:
        return command
    # These have no flags, and are read from a YAML file.
    settings = shlex.quote(json.dumps({"kv_cache_config": kv_cache}))
    return f"echo {settings} | {command} --extra_llm_api_options=/dev/stdin"
