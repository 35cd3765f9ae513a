"""Runs the candidates and their source over the same text, and gathers what differs."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.build.backends import backend_of
from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.ablation import LayerwiseAblation, has_native_engine, native_engine, native_logits, whole_logits
from trtkit.measure.corpus import Windows, model_file_windows, model_tokenizer, own_windows
from trtkit.measure.divergence import Logits, compare, figure, mean_and_error, perplexity
from trtkit.measure.network_weights import transformers_has
from trtkit.measure.own_text import text_writer
from trtkit.measure.reference import Reference
from trtkit.memory import available_memory
from trtkit.model.costs import model_bytes, stored_bytes
from trtkit.model.spec import ModelSpec
from trtkit.model.weights import WeightInfo, inventory
from trtkit.progress import counted, note
from trtkit.report import blame, examples
from trtkit.report.candidates import CandidateModel
from trtkit.report.diagnosis import NO_SPECULATION, Diagnosis, sample
from trtkit.report.findings import BY_LAYER, Baseline, Candidate, Findings, Histogram, Text
from trtkit.report.settings import differences
from trtkit.runtime.device import kv_format_for
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.engine_folder import EngineFolder, choose_limits
from trtkit.storage.manifest import Manifest

WINDOW_LEN = 512
_FAULTY_RUN = 1e-3  # more KL than 16-bit weights can cause, even where they tip a router's choice
_TEXT_SEED = 1000  # not calibration's, so that a tuned checkpoint meets new text
_BIN_EDGES = np.logspace(-8, 2, 41)


@dataclass(frozen=True)
class ReportOptions:
    text: Path | None
    windows: int
    window_len: int | None
    kv_cache: str
    device: str
    quick: bool
    quote_text: bool


def measure_accuracy(
    model: Model, given_models: Sequence[CandidateModel], options: ReportOptions, scratch: Path
) -> Findings:
    # Whatever can be refused comes before the long work.
    length = _window_len(model, given_models, options.window_len)
    windows = None
    if options.text:
        windows = model_file_windows(model, options.text, scratch, options.windows, length, special_tokens=False)
        if len(windows) < options.windows:
            note(f"{options.text} fills only {len(windows)} of {options.windows} windows.")
    # Where the default length will do, the engines are those that `run` finds in the cache.
    longest = len(windows[0]) if windows else length
    _check_room_for_logits(longest, model.manifest.spec.vocab_size)
    max_seq_len = longest if longest > choose_limits(model.manifest.spec).max_seq_len else None
    made = [
        given.prepared(model, scratch / f"candidate{index}", max_seq_len, options.kv_cache)
        for index, given in enumerate(given_models)
    ]
    engines = [x for x in made if isinstance(x, EngineFolder)]
    for engine in engines:
        kv_format_for(engine, options.kv_cache)

    unquantized, diagnoses_engines = None, bool(engines) and not options.quick
    if (not windows or diagnoses_engines or not transformers_has(model)) and has_native_engine(model):
        # A float32 source becomes float16 by default, and the usual reason for another type is that it does not fit.
        needs_range = model.manifest.dtype == "float16" and any(x.manifest.dtype != "float16" for x in made)
        unquantized = native_engine(model, scratch / "unquantized", "float32" if needs_range else "auto", max_seq_len)
    if windows is None:
        with text_writer(model, scratch, options.windows, length, unquantized, options.device) as writer:
            windows = own_windows(*writer, options.windows, length, _TEXT_SEED)

    source = _Source(model, unquantized, windows, scratch)
    diagnosis = None
    if diagnoses_engines and unquantized:
        diagnosis = Diagnosis(unquantized, windows, length, options.device)
    runtime_kl, shared_faults = source.check_own_run() if diagnosis else (None, [])
    candidates = []
    for given, subject in zip(given_models, made, strict=True):
        if isinstance(subject, Model):
            candidate = _measured_by_layer(given, subject, source, options)
        else:
            candidate = _measured_on_engine(given, subject, source, diagnosis, options)
            candidate.faults.extend(shared_faults)
        made_of = subject.manifest
        is_vouched_for = given.changed or made_of.revision or made_of.source_checksums or made_of.recipe.imported_format
        if any(weight.faulty_rows for weight in candidate.weights) and not is_vouched_for:
            candidate.faults.insert(0, "its files are as they were written, so the source has probably changed since")
        if options.text and not options.quote_text:
            candidate = replace(candidate, moved=list(map(examples.without_text, candidate.moved)))
        candidates.append(candidate)

    manifest = model.manifest
    baseline = Baseline(
        manifest.source,
        manifest.revision,
        manifest.lora,
        source.run_by,
        source.perplexity,
        _size(manifest, model.weights),
        runtime_kl,
        diagnosis.speed if diagnosis else None,
    )
    digest = hashlib.sha256(np.array(windows, "<i4").tobytes()).hexdigest()
    file, predictions = str(options.text) if options.text else None, len(windows) * (len(windows[0]) - 1)
    return Findings(baseline, candidates, Text(file, len(windows), len(windows[0]), predictions, digest))


def _measured_on_engine(
    given: CandidateModel, engine: EngineFolder, source: _Source, diagnosis: Diagnosis | None, options: ReportOptions
) -> Candidate:
    kv_format, is_readable = kv_format_for(engine, options.kv_cache), backend_of(engine).packs_weights
    manifest = replace(engine.manifest, recipe=replace(engine.manifest.recipe, kv_cache=kv_format))
    device = options.device if is_readable else "auto"
    with LLM(engine.folder, kv_cache=kv_format.dtype, device=device, logits=True, **NO_SPECULATION) as llm:
        positions = source.compared(map(llm.logits, source.windows), given.name)
        candidate = _summary(given, manifest, source.model.weights, positions, source, llm.tokenizer)
        candidate = replace(candidate, backend=llm.backend, device=llm.device)
        if diagnosis:
            candidate = diagnosis.with_replies_and_speed(candidate, llm)
    if not is_readable:
        return replace(candidate, caveat="Only its backend can read its weights. For blame, report on its checkpoint.")
    return diagnosis.with_blame(candidate, engine, kv_format) if diagnosis else candidate


def _measured_by_layer(given: CandidateModel, model: Model, source: _Source, options: ReportOptions) -> Candidate:
    run = Reference(model, model.manifest.recipe.kv_cache)
    run.run(source.windows, f"Running {given.name}")
    positions = source.compared(whole_logits(run), given.name)
    candidate = _summary(given, model.manifest, model.weights, positions, source, source.tokenizer)
    return candidate if options.quick else blame.blame_model(candidate, model, source.model, source.ablation)


class _Source:
    """The predictions to measure against. They are made anew for each candidate, from the last hidden states."""

    def __init__(self, model: Model, unquantized: EngineFolder | None, windows: Windows, scratch: Path) -> None:
        self.model, self.windows, self._unquantized, self._scratch = model, windows, unquantized, scratch
        self.perplexity = math.nan  # until a candidate is compared
        self._reference = Reference(model) if transformers_has(model) else None
        self.run_by = "transformers" if self._reference else "trtkit"
        if self._reference:
            self._reference.run(windows, "Running the source model")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return model_tokenizer(self.model, self._scratch)

    @cached_property
    def ablation(self) -> LayerwiseAblation:
        return LayerwiseAblation(self.model, sample(self.windows))

    def compared(self, logits: Iterable[Logits], name: str) -> NDArray[Any]:
        """[windows, positions] of `divergence.POSITION`."""
        own = self._reference.logits() if self._reference else ([whole] for whole in self._own_logits())
        each = counted(zip(own, logits, self.windows, strict=True), f"Measuring {name}", len(self.windows))
        positions = np.stack([compare(*triple) for triple in each])
        if not np.isfinite(positions["nll"][..., 0]).all():
            raise TrtkitError(
                f"The logits of {self.model.manifest.source} itself are NaN or infinite, so nothing can be held "
                "against it. Download the model again, or use an earlier save."
            )
        self.perplexity = perplexity(positions["nll"][..., 0])
        return positions

    def check_own_run(self) -> tuple[float | None, list[str]]:
        """The KL without quantization, and any fault that this shows, which no comparison of weights could."""
        if self._reference is None or self._unquantized is None:
            return None, []
        kl = blame.run_kl(self._reference, next(self._own_logits()), self.windows[0])
        if kl <= _FAULTY_RUN:
            return kl, []
        layer = blame.first_wrong_layer(self.model, self._unquantized, self.windows[0], _FAULTY_RUN)
        where = "" if layer is None else f", from layer {layer} on"
        return kl, [f"even unquantized, trtkit's run is at KL {figure(kl)} from transformers{where}"]

    def _own_logits(self) -> Iterator[Logits]:
        assert self._unquantized
        return native_logits(self._unquantized.manifest.family_spec, self._unquantized.mapped_weights, self.windows)


def _size(manifest: Manifest, weights: Mapping[str, WeightInfo]) -> int:
    if isinstance(manifest.spec, ModelSpec):
        return model_bytes(manifest.spec, manifest.dtype, manifest.recipe)
    return sum(stored_bytes(weight, manifest.dtype, manifest.recipe) for weight in weights.values())


def _window_len(model: Model, given_models: Sequence[CandidateModel], asked: int | None) -> int:
    spec = model.manifest.spec
    limits = {model.manifest.source: spec.max_positions if asked else choose_limits(spec).max_seq_len}
    built = (given.source for given in given_models if given.source.kind == "engine")
    limits |= {source.name: EngineFolder(source.folder).limits.max_seq_len for source in built}
    owner, limit = min(limits.items(), key=lambda item: item[1])
    if asked and asked > limit:
        rebuild = "" if owner == model.manifest.source else f", or build the engine with --max-seq-len {asked}"
        raise TrtkitError(f"--window-len is {asked:,}, and {owner} takes {limit:,} tokens. Lower it{rebuild}.")
    return asked or min(WINDOW_LEN, limit)


def _check_room_for_logits(length: int, vocab_size: int) -> None:
    if (size := 4 * length * vocab_size) > (available := available_memory()):
        raise TrtkitError(
            f"The logits of a window of {length:,} tokens take {size / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB of "
            "memory is available. Lower --window-len."
        )


def _summary(
    given: CandidateModel,
    manifest: Manifest,
    weights: Mapping[str, WeightInfo],
    positions: NDArray[Any],
    source: _Source,
    tokenizer: Tokenizer | None,
) -> Candidate:
    kl, choices = positions["kl"], positions["choice"]
    if isinstance(manifest.spec, ModelSpec):
        weights = inventory(manifest.spec)
    mean, error = mean_and_error(kl)
    counts, _ = np.histogram(kl.clip(_BIN_EDGES[0], _BIN_EDGES[-1]), _BIN_EDGES)
    faults = list(map(str, differences(source.model.manifest, manifest)))
    faults += [f"{name} has changed since it was written" for name in given.changed]
    if broken := np.count_nonzero(positions["is_broken"]):
        faults.append(f"the logits are NaN or infinite at {broken:,} of {positions.size:,} positions")
    return Candidate(
        name=given.name,
        model=given.source.name,
        recipe=str(manifest.recipe),
        backend=BY_LAYER,
        device="cpu",
        bytes=_size(manifest, weights),
        perplexity=perplexity(positions["nll"][..., 1]),
        kl_mean=mean,
        kl_standard_error=error,
        kl_median=float(np.median(kl)),
        kl_p99=float(np.percentile(kl, 99)),
        kl_max=float(kl.max()),
        top1_agreement=float(np.mean(choices[..., 0] == choices[..., 1])),
        top5_agreement=float(positions["shared_top"].mean()),
        kl_histogram=Histogram(_BIN_EDGES.tolist(), counts.tolist()),
        moved=examples.most_moved(positions, source.windows, tokenizer),
        faults=faults,
        imported=manifest.recipe.imported_format is not None,
        bits=manifest.recipe.mean_bits(weights.values(), manifest.dtype),
    )
