"""What some weights cost: the unquantized model runs with only those replaced, and its predictions are compared."""

from __future__ import annotations

import shutil
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.build import build
from trtkit.build.choice import runs_natively
from trtkit.convert.model import Model
from trtkit.convert.write import write_checkpoint
from trtkit.errors import TrtkitError
from trtkit.measure.corpus import Windows
from trtkit.measure.divergence import Logits, kl_divergence
from trtkit.measure.reference import Reference
from trtkit.model.kv_format import AUTO_KV, KvFormat
from trtkit.model.limits import Limits
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import Weight
from trtkit.progress import counted
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.device import open_engine
from trtkit.storage.engine_folder import DEFAULT_NUM_TOKENS, EngineFolder
from trtkit.storage.source import locate


def has_native_engine(model: Model, device: str = "cpu") -> bool:
    """Whether `native_engine` can build it, for that device."""
    return not model.tree or runs_natively(locate(model.folders[0]), model.manifest.recipe, device)


def native_engine(model: Model, folder: Path, dtype: str = "auto", max_seq_len: int | None = None) -> EngineFolder:
    """Builds the model as it is."""
    checkpoint = write_checkpoint(model, folder.with_suffix(".checkpoint"), model.layout, dtype)
    build(checkpoint, folder, backend="native", max_seq_len=max_seq_len)
    shutil.rmtree(checkpoint)
    return EngineFolder(folder)


def engine_logits(engine: BaseEngine, window: Sequence[int]) -> Iterator[Logits]:
    """A step's positions at a time, since a long window's logits are many gigabytes."""
    request, blocks = engine.prepare(window, None), deque[Logits]()
    request.on_logits = blocks.append
    engine.add(request)
    while request.finish_reason is None:
        engine.step()
        while blocks:
            yield blocks.popleft()
    if request.error:
        raise TrtkitError(request.error)
    if request.logits is not None:  # TensorRT-LLM gives them whole
        yield request.logits


def native_logits(
    spec: ModelSpec, weights: Mapping[str, Weight], windows: Windows, kv_format: KvFormat = AUTO_KV
) -> Generator[Iterator[Logits], None, None]:
    """On the CPU, as the rounding of a GPU's 16-bit activations would drown that of one layer's weights."""
    length = max(map(len, windows))
    limits = Limits(1, length, min(length, DEFAULT_NUM_TOKENS))
    with closing(open_engine(spec, weights, limits, "cpu", kv_format=kv_format)) as engine:
        for window in windows:
            yield engine_logits(engine, window)


class Ablation:
    """It keeps the unquantized model's logits, so `windows` is a small sample unless they have a `file`."""

    def __init__(self, unquantized: EngineFolder, windows: Windows, file: Path | None = None) -> None:
        self._spec, self._weights, self._windows = unquantized.manifest.family_spec, unquantized.mapped_weights, windows
        logits = whole(native_logits(self._spec, self._weights, windows))
        if file is None:
            self._expected = list(logits)
            return
        with file.open("wb") as stored:  # not through a mapping, where a full disk would kill the process
            stored.writelines(window.data for window in logits)
        self._expected = list(np.memmap(file, np.float32, "c").reshape(len(windows), -1, self._spec.vocab_size))

    def kl(self, other: EngineFolder, names: Iterable[str], kv_format: KvFormat = AUTO_KV) -> NDArray[Any]:
        """[windows, positions], with the named weights taken from `other`."""
        mixed = self._weights | {name: other.mapped_weights[name] for name in names}
        pairs = zip(self._expected, whole(native_logits(self._spec, mixed, self._windows, kv_format)), strict=True)
        return np.stack([kl_divergence(*pair) for pair in pairs])


class LayerwiseAblation:
    """The same for any model, a layer at a time. It keeps the source's logits, so `windows` is a small sample."""

    def __init__(self, source: Model, windows: Windows) -> None:
        self._source, self._windows, self._reference = source, windows, Reference(source)
        self._reference.run(windows, "Running the source model on a sample")
        self._expected = list(whole(self._reference.logits()))

    def kl(self, other: Model, names: Iterable[str], kv_format: KvFormat = AUTO_KV) -> NDArray[Any]:
        """[windows, positions], with the named weights taken from `other`."""
        taken = set(names)

        def block(name: str, rows: range, matrix: int) -> Weight:
            return (other if name in taken else self._source).block(name, rows, matrix)

        mixed = Reference(replace(self._source, block=block), kv_format)
        mixed.run(self._windows, "Trying some weights alone")
        return self._kl(whole(mixed.logits()))

    def kl_by_layer(self, other: Model, names: Mapping[int, Iterable[str]]) -> dict[int, NDArray[Any]]:
        """`kl` for each layer's weights. Each gets its own copy of the windows, so that one pass serves them all."""
        if not names:
            return {}
        reference, count = self._reference, len(self._windows)
        copies = {layer: range(index * count, (index + 1) * count) for index, layer in enumerate(names)}
        layers = reference.layers(self._windows * len(copies))
        for layer in counted(layers, "Trying each layer alone", reference.spec.layers):
            reference.advance(window for tried, own in copies.items() if tried != layer for window in own)
            reference.borrow(other, names.get(layer, ()))
        with closing(whole(reference.logits())) as logits:
            return {layer: self._kl(logits) for layer in copies}

    def _kl(self, logits: Iterator[Logits]) -> NDArray[Any]:
        return np.stack([kl_divergence(expected, next(logits)) for expected in self._expected])


def whole(windows: Iterable[Iterable[Logits]]) -> Generator[Logits, None, None]:
    for blocks in windows:
        listed = list(blocks)
        yield np.concatenate(listed) if len(listed) > 1 else listed[0]


def layerwise_kl(source: Model, candidate: Model, windows: Windows) -> NDArray[Any]:
    """[windows, positions], with the candidate's rounding of activations and of a calibrated KV cache."""
    expected, found = Reference(source), Reference(candidate, candidate.manifest.recipe.kv_cache)
    expected.run(windows, "Running the source model")
    found.run(windows, "Running the quantized model")
    pairs = zip(expected.logits(), found.logits(), strict=True)
    return np.stack([np.concatenate(list(map(kl_divergence, *blocks))) for blocks in pairs])
