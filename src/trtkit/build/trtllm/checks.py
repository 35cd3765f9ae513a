"""What stops a build that a config cannot tell: this machine, and a checkpoint's own weights."""

from __future__ import annotations

from pathlib import Path

from trtkit import machine
from trtkit.build.trtllm.support import gpu_obstacle
from trtkit.errors import Unsupported
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.manifest import read_manifest


def machine_obstacle(recipe: Recipe, spec: ModelSpec | None = None, *, engines: bool = True) -> Unsupported | None:
    """Why this machine cannot build or run the format, with engines or on the PyTorch backend."""
    obstacle = machine.trtllm_obstacle(engines=engines)
    return obstacle or gpu_obstacle(machine.driver().gpus[0], recipe, spec, engines=engines)


def kv_cache_obstacle(checkpoint: Path) -> Unsupported | None:
    """Why a checkpoint's calibrated KV cache would ruin its replies."""
    if not read_manifest(checkpoint).recipe.kv_cache.scales:
        return None
    from trtkit.build.trtllm.kv_cache_check import calibrated_cache_obstacle

    return calibrated_cache_obstacle(Checkpoint(checkpoint, verify=False))
