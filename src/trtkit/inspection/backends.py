"""Which backends can run a model in a format, on any machine or on one kind of GPU."""

from __future__ import annotations

from dataclasses import replace

from trtkit import machine
from trtkit.build.build_input import BuildInput
from trtkit.build.fit import USABLE_SHARE, Gpu, Planner
from trtkit.build.trtllm.support import engine_obstacle, gpu_obstacle, pytorch_obstacle
from trtkit.kernels.onnx.support import graph_obstacle
from trtkit.model.recipe import Recipe
from trtkit.storage.engine_folder import PYTORCH_BACKEND


def obstacles(subject: BuildInput, gpu: Gpu | None, batch_size: int, seq_len: int) -> dict[str, str | None]:
    """For each backend, why it cannot run `batch_size` requests of `seq_len` tokens; None if it can."""
    found = {
        "native": None,
        "trtllm": trtllm_obstacle(subject, gpu, batch_size, seq_len, engines=True),
        PYTORCH_BACKEND: trtllm_obstacle(subject, gpu, batch_size, seq_len, engines=False),
        "tensorrt": graph_obstacle(subject.spec, subject.recipe),
    }
    if gpu is None:
        return found
    if subject.recipe.quant == "fp8" and gpu.sm < machine.OLDEST_FP8_SM:
        found["tensorrt"] = found["tensorrt"] or f"FP8 weights need a GPU of SM{machine.OLDEST_FP8_SM} or later"
    if gpu.sm < machine.OLDEST_SM:
        on_one_gpu: str | None = f"it needs a GPU of SM{machine.OLDEST_SM} or later"
    else:  # these two merge the ranks
        whole = replace(subject, layout=replace(subject.layout, tp=1, pp=1, ep=1))
        on_one_gpu = _memory_obstacle(whole, gpu, batch_size, seq_len)
    return found | {backend: found[backend] or on_one_gpu for backend in ("native", "tensorrt")}


def trtllm_obstacle(
    subject: BuildInput, gpu: Gpu | None, batch_size: int, seq_len: int, *, engines: bool
) -> str | None:
    obstacle, recipe = (engine_obstacle if engines else pytorch_obstacle)(subject), subject.recipe
    if obstacle or gpu is None:
        return obstacle
    if recipe.quant == "fp8":  # it widens these weights
        subject = replace(subject, recipe=Recipe(kv_cache=recipe.kv_cache))
    card = machine.Gpu(gpu.name, gpu.sm, gpu.memory_gib * 2**30)
    obstacle = gpu_obstacle(card, recipe, subject.spec, engines=engines)
    return obstacle or _memory_obstacle(subject, gpu, batch_size, seq_len)


def _memory_obstacle(subject: BuildInput, gpu: Gpu, batch_size: int, seq_len: int) -> str | None:
    dtype = "float16" if subject.dtype == "auto" else subject.dtype
    fit = Planner(subject.spec, subject.layout, gpu, batch_size, seq_len).fit(dtype, subject.recipe)
    if fit.fits:
        return None
    return (
        f"the weights and {batch_size:,} x {seq_len:,} tokens of KV cache take "
        f"{(fit.weight_bytes + fit.kv_bytes) / 2**30:,.1f} GiB of a GPU, and the {gpu.name} has "
        f"{gpu.memory_gib * USABLE_SHARE:.1f} GiB to use; use more GPUs, a smaller format or shorter sequences"
    )
