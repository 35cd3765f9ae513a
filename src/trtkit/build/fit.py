"""Whether a model fits a GPU, and how fast that GPU's memory could let it decode."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from trtkit import machine
from trtkit.build.backend import Backend
from trtkit.build.build_input import BuildInput
from trtkit.build.trtllm.pytorch.tree import coded_formats
from trtkit.errors import TrtkitError, Unsupported
from trtkit.model.cache_spec import state_bytes
from trtkit.model.costs import fraction_read, kv_bytes_per_token, kv_bytes_read, kv_element_bytes
from trtkit.model.families import Description
from trtkit.model.formats import WeightFormat
from trtkit.model.kv_format import KvFormat
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory
from trtkit.storage.placement import Placement

USABLE_FRACTION = 0.9  # of a GPU's memory; the rest is left to the CUDA context and activations


@dataclass(frozen=True)
class GpuModel:
    name: str
    memory_gib: int
    bandwidth_gb_per_s: int
    sm: int  # the compute capability, with 8.9 as 89


# Nominal figures. A name without a suffix is the SXM card.
GPUS = (
    GpuModel("T4", 16, 320, 75),
    GpuModel("L4", 24, 300, 89),
    GpuModel("A10", 24, 600, 86),
    GpuModel("A10G", 24, 600, 86),
    GpuModel("L40", 48, 864, 89),
    GpuModel("L40S", 48, 864, 89),
    GpuModel("A100-40GB", 40, 1555, 80),
    GpuModel("A100-80GB", 80, 2039, 80),
    GpuModel("H20", 96, 4000, 90),
    GpuModel("H100", 80, 3350, 90),
    GpuModel("H100-PCIe", 80, 2000, 90),
    GpuModel("H100-NVL", 94, 3900, 90),
    GpuModel("H200", 141, 4800, 90),
    GpuModel("B200", 180, 8000, 100),
    GpuModel("GB200", 186, 8000, 100),
    GpuModel("B300", 268, 8000, 103),  # sold as 288 GB
    GpuModel("RTX-3090", 24, 936, 86),
    GpuModel("RTX-4090", 24, 1008, 89),
    GpuModel("RTX-5090", 32, 1792, 120),
    GpuModel("RTX-A6000", 48, 768, 86),
    GpuModel("RTX-6000-Ada", 48, 960, 89),
    GpuModel("RTX-PRO-6000", 96, 1792, 120),
    GpuModel("RTX-PRO-6000-Server", 96, 1597, 120),
    GpuModel("DGX-Spark", 119, 273, 121),  # sold as 128 GB, which its CPU shares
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
    state_bytes: int = 0  # of the batch's recurrent layers


def find_gpu(name: str) -> GpuModel:
    """Also by the names that nvidia-smi gives, such as "NVIDIA GeForce RTX 4090"."""
    wanted = _simplified(name)
    for gpu in GPUS:
        if _simplified(gpu.name) == _ALIASES.get(wanted, wanted):
            return gpu
    raise TrtkitError(f"Unknown GPU {name!r}. Choose from {', '.join(gpu.name for gpu in GPUS)}.")


def _simplified(name: str) -> str:
    words = r"nvidia|geforce|tesla|rtx|generation|blackwell|max-q|workstation|edition|sxm\d?|hbm\de?"
    return re.sub(rf"{words}|[\W_]", "", name.lower())


def unsupported_on_card(
    backend: Backend, subject: BuildInput, card: GpuModel, batch_size: int, seq_len: int
) -> Unsupported | None:
    """Why such cards could not run `batch_size` requests of `seq_len` tokens, for a model that the backend supports."""
    if obstacle := backend.unsupported_on(machine.Gpu(card.name, card.sm, card.memory_gib * 2**30), subject):
        return obstacle
    layout = subject.layout if backend.runs_on_trtllm else replace(subject.layout, tp=1, pp=1, ep=1)
    if not subject.has_family:
        return _too_large(_tree_bytes(backend, subject) / layout.ranks, card)
    planner = FitPlanner(subject.description, layout, card, batch_size, seq_len)
    if subject.tree:
        weight_bytes = _tree_bytes(backend, subject) / layout.ranks
        fit = planner.fit_beside(weight_bytes, weight_bytes, subject.recipe.kv_cache)
    else:
        fit = planner.fit(subject.estimated_dtype, subject.recipe, backend.held_format)
    if fit.fits:
        return None
    return Unsupported(
        f"the weights{', the recurrent state' if fit.state_bytes else ''} and "
        f"{batch_size:,} x {seq_len:,} tokens of KV cache take "
        f"{(fit.weight_bytes + fit.kv_bytes + fit.state_bytes) / 2**30:,.1f} GiB of a GPU, and the {card.name} has "
        f"{card.memory_gib * USABLE_FRACTION:.1f} GiB to use",
        "use more GPUs, a smaller format or shorter sequences",
    )


def _tree_bytes(backend: Backend, subject: BuildInput) -> int:
    recipe, dtype = subject.recipe, subject.estimated_dtype
    formats = recipe.formats_of(subject.weights.values(), dtype)
    if backend.runs_on_trtllm:
        formats = Recipe().formats_of(subject.weights.values(), dtype) | coded_formats(subject)
    return sum(formats[name].nbytes(weight.shape) for name, weight in subject.weights.items())


def _too_large(weight_bytes: float, card: GpuModel) -> Unsupported | None:
    """Without a family, only the weights can be counted."""
    if (gib := weight_bytes / 2**30) <= (usable := card.memory_gib * USABLE_FRACTION):
        return None
    return Unsupported(
        f"the weights alone take {gib:,.1f} GiB of a GPU, and the {card.name} has {usable:.1f} GiB to use",
        "use more GPUs or a smaller format",
    )


def _as_stored(weight: WeightInfo, recipe: Recipe, dtype: str) -> WeightFormat:
    return recipe.format_of(weight, dtype)


class FitPlanner:
    """Judges by the first rank, which holds at least as much of every weight as any other."""

    def __init__(self, model: Description, layout: Layout, gpu: GpuModel, batch_size: int, seq_len: int) -> None:
        spec = model.spec
        self._spec, self._layout, self._gpu, self._batch_size, self._seq_len = spec, layout, gpu, batch_size, seq_len
        self._weights = inventory(spec)
        self._fraction_held = (_split_on_loading if model.family.keeps_hf_layout else _in_first_file)(spec, layout)

    def fit(
        self, dtype: str, recipe: Recipe, held_format: Callable[[WeightInfo, Recipe, str], WeightFormat] = _as_stored
    ) -> Fit:
        spec, layout = self._spec, self._layout
        head_is_embedding = layout.ranks == 1 and recipe.keeps_tied_head(spec)
        weight_bytes = bytes_read = 0.0
        for name, weight in self._weights.items():
            size = held_format(weight, recipe, dtype).nbytes(weight.shape) * self._fraction_held[name]
            weight_bytes += 0 if weight.role == "head" and head_is_embedding else size
            bytes_read += size * fraction_read(spec, weight, self._batch_size)
        return self.fit_beside(weight_bytes, bytes_read, recipe.kv_cache)

    def fit_beside(self, weight_bytes: float, weight_bytes_read: float, kv_format: KvFormat) -> Fit:
        """From the size of a rank's weights, and how much of them a decoding step reads."""
        spec, layout, requests = self._spec, self._layout, self._batch_size
        caches, read = ([cache.on_rank(layout.tp) for cache in own] for own in (spec.caches, spec.caches_read))
        request_bytes_read = kv_bytes_read(read, [kv_element_bytes(kv_format)] * len(read), self._seq_len)
        request_bytes_read += 2 * state_bytes(spec.states, layout.tp)  # it is read and written
        bytes_read = weight_bytes_read * layout.pp + requests * request_bytes_read  # the pipeline stages take turns
        ceiling = requests * self._gpu.bandwidth_gb_per_s * 1e9 / bytes_read

        stages = [layout.layers_of(spec, stage) for stage in range(layout.pp)]
        token_bytes = max(kv_bytes_per_token(caches[x.start : x.stop], kv_format) for x in stages)
        states = requests * max(state_bytes(spec.states[x.start : x.stop], layout.tp) for x in stages)
        free = int(self._gpu.memory_gib * 2**30 * USABLE_FRACTION - weight_bytes - states)
        needed, room = requests * self._seq_len * token_bytes, max(free // token_bytes, 0) if token_bytes else 0
        return Fit(round(weight_bytes), needed, needed <= free, room, round(ceiling, 1), states)


def _in_first_file(spec: ModelSpec, layout: Layout) -> dict[str, float]:
    """The fraction of each weight that the first rank holds."""
    placement = Placement(spec, layout)
    return {
        name: sum(piece.size for piece in placement.pieces[name] if piece.rank == 0 and not piece.transposed)
        / math.prod(weight.shape)
        for name, weight in placement.weights.items()
    }


def _split_on_loading(spec: ModelSpec, layout: Layout) -> dict[str, float]:
    """Likewise, where TensorRT-LLM's own class splits the model. It shards the large matrices evenly."""
    first_stage = layout.layers_of(spec, 0)

    def fraction(weight: WeightInfo) -> float:
        is_held = layout.pp == 1 or weight.role == "embedding" or weight.layer in first_stage
        return is_held / (layout.tp if weight.role in ("attention", "mla", "ffn", "head") else 1)

    return {name: fraction(weight) for name, weight in inventory(spec).items()}
