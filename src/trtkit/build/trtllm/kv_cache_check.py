"""Whether a checkpoint's calibrated 8-bit KV cache is safe in TensorRT-LLM, which caches keys as they are."""

from __future__ import annotations

from dataclasses import replace

from trtkit.errors import Unsupported
from trtkit.model.kv_plan import layers_ruined_by_calibration, name_layers
from trtkit.model.magnitudes import Magnitudes
from trtkit.model.weights import Weight
from trtkit.storage.checkpoint import Checkpoint


def calibrated_cache_obstacle(checkpoint: Checkpoint) -> Unsupported | None:
    kv_format = checkpoint.manifest.recipe.kv_cache
    if not kv_format.scales:
        return None

    def read(name: str, rows: slice, columns: slice) -> Weight:
        shape = checkpoint.inventory[name].shape
        if len(shape) == 1:
            return checkpoint.block(name)
        weight = checkpoint.block(name, range(*rows.indices(shape[-2])))
        return replace(weight, values=weight.values[:, columns])

    ruined = layers_ruined_by_calibration(Magnitudes(checkpoint.spec, read), kv_format)
    if not ruined:
        return None
    return Unsupported(
        f"TensorRT-LLM's {kv_format.dtype} KV cache would ruin this model's replies: in {name_layers(ruined)}, a few "
        "channels of the keys or values dwarf the rest, as a large key bias makes them, and TensorRT-LLM has one "
        "scale for all",
        "leave out --kv-cache, or use --backend native, which treats such channels apart",
    )
