"""What the families with recurrent layers share."""

from __future__ import annotations

import math
from dataclasses import replace

from trtkit.model.families.config import Config
from trtkit.model.families.tensors import Spelling, squeezed
from trtkit.model.layers import Mamba2

# The entries of `layer_types`, in today's spelling and in that of the first releases.
IS_RECURRENT = {"linear_attention": True, "full_attention": False, "mamba": True, "attention": False}
_NO_LIMIT = (math.inf, {"__float__": "Infinity"})  # as transformers 4 and 5 write it


def with_step_limits(mamba: Mamba2, config: Config, key: str) -> Mamba2:
    limits = config.get(key, [0, math.inf])
    if not isinstance(limits, list | tuple) or len(limits) != 2:
        raise config.error(f"{key} must be a list of two numbers")
    least, most = (config.respelled(**{key: limit}) for limit in limits)
    min_step = 0.0 if limits[0] == 0 else least.number(key)
    max_step = 0.0 if limits[1] in _NO_LIMIT else most.number(key)
    return replace(mamba, min_step=min_step, max_step=max_step)


def mamba_tensors(module: str) -> dict[str, Spelling]:
    return {
        "mamba.in": f"{module}.in_proj",
        "mamba.conv": squeezed(f"{module}.conv1d", axis=1),
        "mamba.a_log": f"{module}.A_log",
        "mamba.dt_bias": f"{module}.dt_bias",
        "mamba.d": f"{module}.D",
        "mamba.norm": f"{module}.norm",
        "mamba.out": f"{module}.out_proj",
    }
