"""PyTorch's .bin files, opened so that no pickled code can run."""

from __future__ import annotations

import zipfile
from collections.abc import Iterable
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from trtkit.convert.values import to_numpy
from trtkit.errors import TrtkitError
from trtkit.storage.files import refuse_lfs_pointer
from trtkit.storage.tensorfile import DTYPES, OPAQUE, TensorInfo

if TYPE_CHECKING:
    import torch

_RESIDENT_BYTES = 128 << 20
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "module")


class PickleFiles:
    """A model's shards, which together read like one `TensorFile`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.tensors: dict[str, TensorInfo] = {}
        self._paths: dict[str, Path] = {}
        self._open: dict[Path, dict[str, torch.Tensor]] = {}
        self._bytes_read, self._lock = 0, Lock()
        dtypes = {f"torch.{dtype.name}": dtype for dtype in DTYPES.values()}
        for path in paths:
            refuse_lfs_pointer(path)
            for name, tensor in _load(path).items():
                self.tensors[name] = TensorInfo(tuple(tensor.shape), dtypes.get(str(tensor.dtype), OPAQUE))
                self._paths[name] = path

    def read(self, name: str, rows: range) -> NDArray[Any]:
        info = self.tensors[name]
        tensor = self._tensor(name, len(rows) * info.row_bytes).reshape(-1, *info.row_shape)
        return np.array(to_numpy(tensor[rows.start : rows.stop], info.dtype))

    def read_columns(self, name: str, columns: range) -> NDArray[Any]:
        info = self.tensors[name]
        return np.array(to_numpy(self._tensor(name, info.nbytes).T[columns.start : columns.stop], info.dtype))

    def _tensor(self, name: str, size: int) -> torch.Tensor:
        path = self._paths[name]
        with self._lock:
            self._bytes_read += size
            if self._bytes_read > _RESIDENT_BYTES:
                # Pages of a mapping stay resident until it is dropped.
                self._open = {file: state for file, state in self._open.items() if file == path and not _mappable(path)}
                self._bytes_read = 0
            if path not in self._open:
                self._open[path] = _load(path)
            return self._open[path][name]


def _mappable(path: Path) -> bool:
    """Files from before PyTorch 1.6 are not, and load whole."""
    return zipfile.is_zipfile(path)


def _load(path: Path) -> dict[str, torch.Tensor]:
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=_mappable(path))
        # A trainer's own save has the weights under one key, beside the step and the optimizer's state.
        state = next((state[key] for key in _WEIGHTS_KEYS if isinstance(state.get(key), dict)), state)
        return {str(name): tensor.detach() for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}
    except Exception as error:  # a damaged pickle can raise anything
        raise TrtkitError(
            f"{path} is damaged, or holds more than plain tensors, and trtkit never runs pickled code. "
            "Download it again or, if you trust it, load it yourself and call save_pretrained."
        ) from error
