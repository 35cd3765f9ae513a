"""An engine's folder: the backend's files, the tokenizer files and the manifest."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.memory import private_buffer
from trtkit.model.groupwise_weight import GroupwiseWeight, is_groupwise
from trtkit.model.limits import Limits
from trtkit.model.tree_spec import AnySpec, TreeSpec
from trtkit.model.weights import Weight, WeightInfo, inventory
from trtkit.storage.checkpoint import read_input_scale
from trtkit.storage.checksums import start_reading
from trtkit.storage.files import unreadable
from trtkit.storage.manifest import MANIFEST, changed_file, check_contents, read_manifest
from trtkit.storage.stored_files import binary_algorithm
from trtkit.storage.tensorfile import TensorFile

DEFAULT_BATCH_SIZE = 256
DEFAULT_SEQ_LEN = 8192
DEFAULT_NUM_TOKENS = 8192

WEIGHTS_FILE = "weights.safetensors"  # a native engine's, in the kernels' layout
SCALES = ".scales"  # after a quantized matrix's name: one for each row, flat
INPUT_SCALE = ".input_scale"
INPUT_FACTORS = ".input_factors"  # one for each column, flat
GROUP_INDEX = ".group_index"  # likewise

_Reading = tuple[mmap.mmap, Callable[[], bool]]  # a buffer, and what waits until it is full and says if it is right


class EngineFolder:
    """The manifest's details hold those of `engine_details`, and the backend's own.

    TensorRT-LLM's add `layout`, and a built one its `target`.
    A plan or graph adds both, and `profiles` and `max_blocks`.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder, "engine")
        self.spec, details = self.manifest.spec, self.manifest.details
        try:
            self.backend = str(details["backend"])  # `backend_of` gives the object
            self.limits = Limits(**details["limits"])
            self.fusions: list[str] = list(details["fusions"])
        except (KeyError, TypeError) as error:
            raise TrtkitError(f"{self.folder / MANIFEST} is damaged ({error!r}). Build the engine again.") from error
        check_limits(self.spec, self.limits)
        self._reading: dict[str, _Reading] = {}

    @cached_property
    def weights(self) -> dict[str, Weight]:
        """A native engine's, as stored (see `trtkit.kernels.panels`). A tied float head is the embedding.

        They are this process's own copy. A mapping would follow the file when someone copies another over it.
        """
        check_contents(self.folder, self.manifest, skipped=[WEIGHTS_FILE])
        return self._weights_in(TensorFile(self.folder / WEIGHTS_FILE, self.read(WEIGHTS_FILE)))

    @cached_property
    def mapped_weights(self) -> dict[str, Weight]:
        """The same, mapped from the file, for those who only pass over them. They need not fit in memory."""
        check_contents(self.folder, self.manifest)
        return self._weights_in(TensorFile(self.folder / WEIGHTS_FILE))

    def prefetch_weights(self) -> None:
        """Begins to read `weights` on other threads, which hides that behind the rest of a start-up."""
        self._reading[WEIGHTS_FILE] = self._start_reading(WEIGHTS_FILE)

    def read(self, name: str) -> mmap.mmap:
        """A private copy of a binary file, checked against the manifest."""
        contents, is_as_recorded = self._reading.pop(name) if name in self._reading else self._start_reading(name)
        try:
            if not is_as_recorded():
                raise changed_file(self.folder / name, "engine")
        except OSError as error:
            raise unreadable(self.folder / name, error) from error
        return contents

    def _start_reading(self, name: str) -> _Reading:
        record = self.manifest.files.get(name, {})
        if not (algorithm := binary_algorithm(record)) or record["size"] < 1:
            raise TrtkitError(f"{self.folder / MANIFEST} has no checksum for {name}. Build the engine again.")
        contents = private_buffer(record["size"])
        checksum = start_reading(self.folder / name, memoryview(contents), algorithm)
        return contents, lambda: checksum() == record[algorithm]

    def _weights_in(self, file: TensorFile) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        spec = self.manifest.family_spec
        for name, info in inventory(spec).items():
            is_embedding = info.role == "head" and self.manifest.recipe.keeps_tied_head(spec)
            try:
                weights[name] = weights["embedding"] if is_embedding else self._weight_in(file, info)
            except (KeyError, ValueError) as error:
                raise TrtkitError(
                    f"{file.path} does not hold {name} as {MANIFEST} describes it. Build the engine again."
                ) from error
        return weights

    def _weight_in(self, file: TensorFile, info: WeightInfo) -> Weight:
        values, quantized = file.view(info.name), self.manifest.recipe.quantized_format_of(info)
        if quantized is None:
            return Weight.floats(values)
        scales = file.view(info.name + SCALES).reshape(info.shape[:-1])
        input_scale = read_input_scale(file, info.name + INPUT_SCALE) if quantized.quantizes_activations else None
        for_columns = (*info.shape[:-2], info.shape[-1])
        factors = file.view(info.name + INPUT_FACTORS).reshape(for_columns) if quantized.has_input_factors else None
        index = file.view(info.name + GROUP_INDEX).reshape(for_columns) if quantized.has_group_index else None
        kind = GroupwiseWeight if is_groupwise(quantized) else Weight
        return kind(values, quantized, scales, input_scale, input_factors=factors, group_index=index)


def engine_details(backend: str, limits: Limits, fusions: list[str]) -> dict[str, Any]:
    return {"backend": backend, "limits": asdict(limits), "fusions": fusions}


def choose_limits(
    spec: AnySpec,
    max_batch_size: int | None = None,
    max_seq_len: int | None = None,
    max_num_tokens: int | None = None,
) -> Limits:
    if max_seq_len is None:
        max_seq_len = min(_default_length(spec), DEFAULT_SEQ_LEN)
    # A default gives way to the limit that was asked for.
    if max_batch_size is None:
        max_batch_size = min(DEFAULT_BATCH_SIZE, max(1, max_num_tokens or DEFAULT_NUM_TOKENS))
    if max_num_tokens is None:
        max_num_tokens = max(DEFAULT_NUM_TOKENS, max_batch_size)
    limits = Limits(max_batch_size, max_seq_len, max_num_tokens)
    check_limits(spec, limits)
    return limits


def _default_length(spec: AnySpec) -> int:
    """Past its original length LongRoPE changes its factors, and with them every short reply."""
    if isinstance(spec, TreeSpec):
        return spec.default_length
    ropes = (attention.rope for attention in spec.attentions.values())
    return min([spec.max_positions, *(rope.original_length for rope in ropes if rope and rope.scaling == "longrope")])


def check_limits(spec: AnySpec, limits: Limits) -> None:
    ceilings = {"max_batch_size": 2**14, "max_seq_len": 2**24, "max_num_tokens": 2**17}
    for name, ceiling in ceilings.items():
        value = getattr(limits, name)
        if type(value) is not int or not 1 <= value <= ceiling:
            raise TrtkitError(f"{name} must be a whole number from 1 to {ceiling:,}, not {value!r}.")
    # ALiBi has no table to run out of, and is meant to reach past its training.
    if limits.max_seq_len > spec.max_positions and (isinstance(spec, TreeSpec) or spec.positions != "alibi"):
        raise TrtkitError(
            f"max_seq_len is {limits.max_seq_len:,}, and the model has only {spec.max_positions:,} positions. Lower it."
        )
    if limits.max_num_tokens < limits.max_batch_size:
        raise TrtkitError(
            f"max_num_tokens ({limits.max_num_tokens:,}) is below max_batch_size ({limits.max_batch_size:,}), "
            "so a full batch could not take a step. Raise the first or lower the second."
        )
