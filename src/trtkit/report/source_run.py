"""The predictions to measure against. They are made anew for each candidate, from the last hidden states."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.measure.ablation import LayerwiseAblation, native_logits
from trtkit.measure.bfloat16 import WidenedGemms
from trtkit.measure.corpus import model_tokenizer
from trtkit.measure.divergence import Logits, compare, figure, kl_divergence, paired, perplexity
from trtkit.measure.network_weights import transformers_has
from trtkit.measure.onednn import gemms_in_onednn
from trtkit.measure.reference import Reference
from trtkit.measure.text_file import Corpus
from trtkit.progress import counted
from trtkit.report import blame
from trtkit.report.diagnosis import sample
from trtkit.report.findings import Yardstick
from trtkit.report.scale import BFLOAT16, TEMPERATURES, temperature_name
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.engine_folder import EngineFolder

_FAULTY_RUN = 1e-3  # more KL than 16-bit weights can cause, even where they tip a router's choice


class SourceRun:
    @gemms_in_onednn()
    def __init__(self, model: Model, unquantized: EngineFolder | None, corpus: Corpus, scratch: Path) -> None:
        self.model, self.windows, self._unquantized, self._scratch = model, corpus.windows, unquantized, scratch
        self._turns = corpus.turns
        self.perplexity = math.nan  # until a candidate is compared
        self._reference = Reference(model) if transformers_has(model) else None
        self.run_by = "transformers" if self._reference else "trtkit"
        if self._reference:
            self._reference.run(self.windows, "Running the source model")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return model_tokenizer(self.model, self._scratch)

    @cached_property
    def ablation(self) -> LayerwiseAblation:
        return LayerwiseAblation(self.model, sample(self.windows))

    @cached_property
    def scored(self) -> list[NDArray[Any]]:
        """For each window, the positions that count. Position i predicts token i + 1."""
        turns = self._turns or [[range(1, len(window))] for window in self.windows]
        return [np.concatenate([np.arange(turn.start, turn.stop) - 1 for turn in own]) for own in turns]

    @gemms_in_onednn()
    def compared(self, logits: Iterable[Iterable[Logits]], name: str) -> list[NDArray[Any]]:
        """For each window, a `divergence.POSITION` for each scored position."""
        each = counted(zip(self._logits(), logits, self.windows, strict=True), f"Measuring {name}", len(self.windows))
        windows = [compare(*triple)[scored] for triple, scored in zip(each, self.scored, strict=True)]
        for index, positions in enumerate(windows):
            positions["window"] = index
        if not np.isfinite(nll := np.concatenate(windows)["nll"][:, 0]).all():
            raise TrtkitError(
                f"The logits of {self.model.manifest.source} itself are NaN or infinite, so nothing can be held "
                "against it. Download the model again, or use an earlier save."
            )
        self.perplexity = perplexity(nll)
        return windows

    @gemms_in_onednn()
    def yardsticks(self, count: int) -> list[Yardstick]:
        """On the first `count` windows."""
        if self._reference:
            # Some models' code runs only in float32.
            with suppress(TrtkitError), WidenedGemms():
                rounded = Reference(self.model, dtype=torch.bfloat16)
                rounded.run(self.windows[:count], "Running the source model in bfloat16")
                return self._yardsticks(count, rounded.logits())
        return self._yardsticks(count, None)

    def check_own_run(self) -> tuple[float | None, list[str]]:
        """The KL without quantization, and any fault that this shows, which no comparison of weights could."""
        if self._reference is None or self._unquantized is None:
            return None, []
        with closing(self._own_logits()) as own:
            kl = blame.run_kl(self._reference, next(own), self.windows[0])
        if kl <= _FAULTY_RUN:
            return kl, []
        layer = blame.first_wrong_layer(self.model, self._unquantized, self.windows[0], _FAULTY_RUN)
        where = "" if layer is None else f", from layer {layer} on"
        return kl, [f"even unquantized, trtkit's run is at KL {figure(kl)} from transformers{where}"]

    def _yardsticks(self, count: int, rounded: Iterator[Iterator[Logits]] | None) -> list[Yardstick]:
        names = [*map(temperature_name, TEMPERATURES), *([BFLOAT16] if rounded else [])]
        windows = []
        with closing(self._logits()) as logits:
            for scored in counted(self.scored[:count], "Measuring yardsticks", count):
                pairs = paired(next(logits), next(rounded)) if rounded else ((block,) for block in next(logits))
                blocks = [
                    [kl_divergence(own, other) for other in (*(own / np.float32(x) for x in TEMPERATURES), *others)]
                    for own, *others in pairs
                ]
                windows.append(np.concatenate(blocks, axis=1)[:, scored])
        means = np.concatenate(windows, axis=1).mean(axis=1)
        return sorted(map(Yardstick, names, means.tolist()), key=lambda yardstick: yardstick.kl)

    def _logits(self) -> Generator[Iterator[Logits], None, None]:
        return self._reference.logits() if self._reference else self._own_logits()

    def _own_logits(self) -> Generator[Iterator[Logits], None, None]:
        assert self._unquantized
        return native_logits(self._unquantized.manifest.family_spec, self._unquantized.mapped_weights, self.windows)
