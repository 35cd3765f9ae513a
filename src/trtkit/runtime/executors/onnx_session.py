"""The graph in onnxruntime, on the CPU. This is for proving a graph; the native backend is the fast way there."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import onnxruntime
import torch

from trtkit.kernels.onnx.passes import DATA_FILE, GRAPH_FILE, Size
from trtkit.memory import available_memory
from trtkit.progress import progress
from trtkit.runtime.executors.graph import Tensors
from trtkit.storage.engine_folder import EngineFolder

_TYPES = {torch.int32: np.int32, torch.float16: np.float16, torch.float32: np.float32}


class OnnxSession:
    device = "cpu"

    def __init__(self, stored: EngineFolder, threads: int | None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 3
        options.enable_mem_pattern = False  # it would keep one for every shape
        # Dequantizes once, at the start. Otherwise onnxruntime would round the GEMMs' inputs to 8 bits.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with progress("Loading the graph"):
            # From memory, since onnxruntime would map the file, and follow any change to it. It copies what it keeps.
            graph, data = bytes(stored.read(GRAPH_FILE)), stored.read(DATA_FILE)
            options.add_external_initializers_from_files_in_memory([DATA_FILE], [data], [len(data)])
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._binding = self._session.io_binding()

    def scope(self) -> AbstractContextManager[object]:
        return nullcontext()

    def spare_bytes(self) -> int:
        return available_memory() // 4

    def zeros(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.from_numpy(np.zeros(shape, np.float16))  # takes memory only as it is used

    def keep(self, inputs: Tensors) -> None:
        _bind(self._binding.bind_input, inputs)

    def run(self, size: Size, inputs: Tensors, outputs: Tensors) -> None:
        _bind(self._binding.bind_input, inputs)
        _bind(self._binding.bind_output, outputs)
        self._session.run_with_iobinding(self._binding)


def _bind(bind: Any, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        bind(name, "cpu", 0, _TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())
