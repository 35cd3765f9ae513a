"""Changes a stored checkpoint as a faulty converter might have written it."""

from contextlib import contextmanager

import numpy as np

from trtkit.storage.tensorfile import TensorFile


@contextmanager
def edit_rank(checkpoint):
    """Yields the first rank's tensors, without the `transformer.` of their names, to be changed in place."""
    file = TensorFile(checkpoint / "rank0.safetensors")
    stored = np.memmap(file.path, np.uint8, "r+")
    yield {
        name.removeprefix("transformer."): np.ndarray(info.shape, info.dtype, stored, file._offsets[name])
        for name, info in file.tensors.items()
    }
    stored.flush()
    file.path.touch()
