"""A plan on the GPU. These are the only lines of the `tensorrt` backend's runtime that need one."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch

from trtkit.build.tensorrt.log import open_library
from trtkit.build.tensorrt.target import RTX
from trtkit.errors import TrtkitError
from trtkit.home import home
from trtkit.kernels.onnx.passes import Size
from trtkit.progress import progress
from trtkit.runtime.executors.graph import Tensors
from trtkit.storage.checksums import json_checksum

_KV_FRACTION_OF_FREE_MEMORY = 0.8  # the rest is for a pass's outputs, and the kernels that TensorRT loads later


class TensorrtSession:
    """A context for each profile, since changing a context's profile is slow. They share one workspace."""

    device = "cuda"

    def __init__(self, plan: Path, library: str, profiles: Sequence[Size]) -> None:
        self._library, self._profiles = open_library(library), profiles
        api, check = self._library.api, self._library.check
        self._stream = torch.cuda.Stream()
        with progress("Loading the plan onto the GPU"), self.scope():
            self._runtime = api.Runtime(self._library.logger)
            self._engine = self._runtime.deserialize_cuda_engine(plan.read_bytes())
            check("load the plan", self._engine is not None)
            size = self._engine.device_memory_size_v2
            if size > (free := torch.cuda.mem_get_info()[0]):
                raise TrtkitError(
                    f"The weights leave {free / 2**30:.1f} GiB of the GPU free, and a step needs {size / 2**30:.1f} "
                    "GiB. Build the engine with lower limits, or from --layers all."
                )
            self._workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
            self._config = self._engine.create_runtime_config()
            self._config.set_execution_context_allocation_strategy(api.ExecutionContextAllocationStrategy.USER_MANAGED)
            if library == RTX:
                self._config.cuda_graph_strategy = api.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
                self._keep_compiled_kernels(plan.stat().st_size)
            self._contexts = []
            for index in range(len(profiles)):
                context = self._engine.create_execution_context(self._config)
                check("prepare the plan", context is not None)
                check("choose a profile", context.set_optimization_profile_async(index, self._stream.cuda_stream))
                context.set_device_memory(self._workspace.data_ptr(), size)
                self._contexts.append(context)

    def scope(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def spare_bytes(self) -> int:
        return int(_KV_FRACTION_OF_FREE_MEMORY * torch.cuda.mem_get_info()[0])

    def zeros(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.float16, device=self.device)

    def keep(self, inputs: Tensors) -> None:
        for context in self._contexts:
            self._bind(context, inputs, {})

    def run(self, size: Size, inputs: Tensors, outputs: Tensors) -> None:
        # The profiles for decoding come last, and have the better kernels for it.
        context = self._contexts[max(index for index, largest in enumerate(self._profiles) if largest.holds(size))]
        self._bind(context, inputs, outputs)
        self._library.check("run the plan", context.execute_async_v3(self._stream.cuda_stream))
        self._library.messages.clear()

    def _keep_compiled_kernels(self, plan_size: int) -> None:
        """TensorRT-RTX compiles kernels at the start and for each new shape. Its runtime cache spares later starts."""
        api, cache = self._library.api, self._config.create_runtime_cache()
        # The cache checks what it was made for, so its name only has to keep it from being overwritten by others.
        path = home() / "rtx" / json_checksum([api.__version__, torch.cuda.get_device_name(), plan_size])[:16]
        with suppress(OSError):
            cache.deserialize(path.read_bytes())
        self._library.messages.clear()  # one that it rejects is just filled again
        self._library.check("use a runtime cache", self._config.set_runtime_cache(cache))
        weakref.finalize(self, _save, cache, path)

    def _bind(self, context: Any, inputs: Tensors, outputs: Tensors) -> None:
        taken = [context.set_input_shape(name, tuple(tensor.shape)) for name, tensor in inputs.items()]
        taken += [context.set_tensor_address(name, tensor.data_ptr()) for name, tensor in {**inputs, **outputs}.items()]
        self._library.check("take a step's inputs", all(taken))


def _save(cache: Any, path: Path) -> None:
    with suppress(OSError):  # without a folder to write to, each start compiles
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(cache.serialize())
        partial.replace(path)
