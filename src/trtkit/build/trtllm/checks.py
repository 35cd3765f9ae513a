"""What stops a build that a config cannot tell: this machine, and a checkpoint's own weights."""

from __future__ import annotations

from trtkit import machine
from trtkit.build.trtllm.support import gpu_obstacle
from trtkit.errors import TrtkitError
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.source import Source, stored_recipe


def machine_obstacle(recipe: Recipe, spec: ModelSpec | None = None, *, engines: bool = True) -> str | None:
    """Why this machine cannot build or run the format, with engines or on the PyTorch backend."""
    obstacle = machine.trtllm_obstacle(engines=engines)
    return obstacle or gpu_obstacle(machine.driver().gpus[0], recipe, spec, engines=engines)


def kv_cache_obstacle(source: Source) -> str | None:
    """Why a checkpoint's calibrated KV cache would ruin its replies, in whole sentences."""
    if not (stored_recipe(source) or Recipe()).kv_cache.scales:
        return None
    from trtkit.model.kv_plan import check_calibrated_cache

    checkpoint = Checkpoint(source.folder, verify=False)
    try:
        check_calibrated_cache(checkpoint)
    except TrtkitError as error:
        return str(error)
    return None
