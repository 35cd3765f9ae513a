"""What stops a build that a config cannot tell: this machine, and a checkpoint's own weights."""

from __future__ import annotations

from pathlib import Path

from trtkit import machine
from trtkit.build.trtllm.formats import Use, gpu_lacks, uses_of
from trtkit.build.trtllm.pytorch.support import pytorch_gpu_obstacle
from trtkit.errors import Unsupported
from trtkit.model.recipe import Recipe
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.manifest import read_manifest


def gpu_obstacle(gpu: machine.Gpu, uses: list[Use], kv_dtype: str, *, engines: bool) -> Unsupported | None:
    return gpu_lacks(gpu, uses, kv_dtype, engines=True) if engines else pytorch_gpu_obstacle(gpu, uses, kv_dtype)


def machine_obstacle(recipe: Recipe, uses: list[Use] | None = None, *, engines: bool = True) -> Unsupported | None:
    """Why this machine cannot build or run the format. Without `uses`, it judges a dense model."""
    uses = uses_of(recipe) if uses is None else uses
    obstacle = machine.trtllm_obstacle(engines=engines)
    return obstacle or gpu_obstacle(machine.driver().gpus[0], uses, recipe.kv_cache.dtype, engines=engines)


def kv_cache_obstacle(checkpoint: Path) -> Unsupported | None:
    """Why a checkpoint's calibrated KV cache would ruin its replies."""
    if not read_manifest(checkpoint).recipe.kv_cache.scales:
        return None
    from trtkit.build.trtllm.kv_cache_check import calibrated_cache_obstacle

    return calibrated_cache_obstacle(Checkpoint(checkpoint, verify=False))
