"""Whether a model fits a GPU, and how fast that GPU's memory could let it decode."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from trtkit.errors import TrtkitError
from trtkit.model.costs import cached_tokens_seen, kv_bytes_per_layer, share_read, stored_bytes
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import inventory
from trtkit.storage.placement import Placement

USABLE_SHARE = 0.9  # of a GPU's memory; the rest is left to the CUDA context and activations


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: int
    bandwidth_gb_per_s: int
    sm: int  # the compute capability, with 8.9 as 89


# Nominal figures. A name without a suffix is the SXM card.
GPUS = (
    Gpu("T4", 16, 320, 75),
    Gpu("L4", 24, 300, 89),
    Gpu("A10", 24, 600, 86),
    Gpu("A10G", 24, 600, 86),
    Gpu("L40", 48, 864, 89),
    Gpu("L40S", 48, 864, 89),
    Gpu("A100-40GB", 40, 1555, 80),
    Gpu("A100-80GB", 80, 2039, 80),
    Gpu("H20", 96, 4000, 90),
    Gpu("H100", 80, 3350, 90),
    Gpu("H100-PCIe", 80, 2000, 90),
    Gpu("H100-NVL", 94, 3900, 90),
    Gpu("H200", 141, 4800, 90),
    Gpu("B200", 180, 8000, 100),
    Gpu("GB200", 186, 8000, 100),
    Gpu("B300", 268, 8000, 103),  # sold as 288 GB
    Gpu("RTX-3090", 24, 936, 86),
    Gpu("RTX-4090", 24, 1008, 89),
    Gpu("RTX-5090", 32, 1792, 120),
    Gpu("RTX-A6000", 48, 768, 86),
    Gpu("RTX-6000-Ada", 48, 960, 89),
    Gpu("RTX-PRO-6000", 96, 1792, 120),
    Gpu("RTX-PRO-6000-Server", 96, 1597, 120),
    Gpu("DGX-Spark", 119, 273, 121),  # sold as 128 GB, which its CPU shares
)
_ALIASES = {"a100": "a10080gb", "h10080gb": "h100", "b300ac": "b300", "gb10": "dgxspark"}


@dataclass(frozen=True)
class Fit:
    """For one format, on the fullest of the GPUs."""

    weight_bytes: int
    kv_bytes: int  # what the batch needs
    fits: bool
    kv_tokens: int  # how many tokens of cache fit beside the weights
    decode_tokens_per_s: float  # for the whole batch, if memory bandwidth were the only limit


def kv_bits(kv_cache: str) -> int:
    return 16 if kv_cache == "auto" else 8


def find_gpu(name: str) -> Gpu:
    """Also by the names that nvidia-smi gives, such as "NVIDIA GeForce RTX 4090"."""
    wanted = _simplified(name)
    for gpu in GPUS:
        if _simplified(gpu.name) == _ALIASES.get(wanted, wanted):
            return gpu
    raise TrtkitError(f"Unknown GPU {name!r}. Choose from {', '.join(gpu.name for gpu in GPUS)}.")


def _simplified(name: str) -> str:
    words = r"nvidia|geforce|tesla|rtx|generation|blackwell|max-q|workstation|edition|sxm\d?|hbm\de?"
    return re.sub(rf"{words}|[\W_]", "", name.lower())


class Planner:
    def __init__(self, spec: ModelSpec, layout: Layout, gpu: Gpu, batch_size: int, seq_len: int) -> None:
        self._spec, self._layout, self._gpu, self._batch_size, self._seq_len = spec, layout, gpu, batch_size, seq_len
        self._weights = inventory(spec)
        pieces = Placement(spec, layout).pieces
        # The first rank holds at least as much of every weight as any other.
        self._shares = {
            name: sum(piece.size for piece in pieces[name] if piece.rank == 0 and not piece.transposed)
            / math.prod(weight.shape)
            for name, weight in self._weights.items()
        }

    def fit(self, dtype: str, recipe: Recipe) -> Fit:
        spec, held, read = self._spec, 0.0, 0.0
        for name, weight in self._weights.items():
            size = stored_bytes(weight, dtype, recipe) * self._shares[name]
            held += 0 if name == "head" and self._layout.ranks == 1 and recipe.keeps_tied_head(spec) else size
            read += size * share_read(spec, weight, self._batch_size)
        layer_bytes = kv_bytes_per_layer(spec, self._layout.tp) * kv_bits(recipe.kv_cache.dtype) // 16
        read *= self._layout.pp  # the stages take turns
        read += self._batch_size * cached_tokens_seen(spec, self._seq_len) * layer_bytes
        token_bytes, tokens = layer_bytes * len(self._layout.layers_of(spec, 0)), self._batch_size * self._seq_len
        room = max(int(self._gpu.memory_gib * 2**30 * USABLE_SHARE - held) // token_bytes, 0)
        ceiling = self._batch_size * self._gpu.bandwidth_gb_per_s * 1e9 / read
        return Fit(round(held), tokens * token_bytes, tokens <= room, room, round(ceiling, 1))
