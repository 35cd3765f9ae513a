"""Runs engines and their source over the same text, and gathers what differs."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.build.backends import backend_of
from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.ablation import Ablation, native_engine, native_logits
from trtkit.measure.corpus import Windows, model_file_windows, own_prompts, own_windows
from trtkit.measure.divergence import Logits, compare, figure, mean_and_error, perplexity
from trtkit.measure.reference import Reference, transformers_has
from trtkit.measure.speed import measure_speed
from trtkit.memory import available_memory
from trtkit.model.costs import model_bytes
from trtkit.model.kv_format import KvFormat
from trtkit.progress import counted, note, progress
from trtkit.report import blame, examples
from trtkit.report.candidates import CandidateModel
from trtkit.report.findings import Baseline, Candidate, Findings, Histogram, Rates, Text
from trtkit.runtime.device import kv_format_for
from trtkit.runtime.params import SamplingParams
from trtkit.storage.engine_folder import EngineFolder, choose_limits

WINDOW_LEN = 512
SAMPLE_WINDOWS, SAMPLE_LEN = 2, 192  # each layer is tried on the starts of the first windows
TIMED_PROMPT, TIMED_REPLY = 128, 32
_REPLIES = 3
_FAULTY_RUN = 1e-3  # more KL than 16-bit weights can cause, even where they tip a router's choice
_TEXT_SEED = 1000  # not calibration's, so that a tuned checkpoint meets new text
_BIN_EDGES = np.logspace(-8, 2, 41)
# Timed replies soon loop, and n-gram matches would then flatter the speed.
_NO_SPECULATION: dict[str, Any] = {"max_batch_size": 1, "prompt_lookup": False}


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
    engines = [
        given.engine(model, scratch / f"candidate{index}", max_seq_len) for index, given in enumerate(given_models)
    ]
    kv_formats = [kv_format_for(engine, options.kv_cache) for engine in engines]

    needs_own_run = not (windows and options.quick and transformers_has(model))
    # A float32 source becomes float16 by default, and the usual reason for another type is that it does not fit.
    needs_range = model.manifest.dtype == "float16" and any(x.manifest.dtype != "float16" for x in engines)
    dtype = "float32" if needs_range else "auto"
    unquantized = native_engine(model, scratch / "unquantized", dtype, max_seq_len) if needs_own_run else None
    if windows is None:
        assert unquantized
        with LLM(unquantized.folder, device=options.device) as llm:
            windows = own_windows(llm.engine, llm.tokenizer, options.windows, length, _TEXT_SEED)

    source = _Source(model, unquantized, windows)
    diagnosis = None if options.quick or not unquantized else _Diagnosis(unquantized, windows, length, options.device)
    runtime_kl, shared_faults = source.check_own_run() if diagnosis else (None, [])
    candidates = []
    for given, engine, kv_format in zip(given_models, engines, kv_formats, strict=True):
        given = replace(given, recipe=replace(given.recipe, kv_cache=kv_format))
        device = options.device if backend_of(engine).packs_weights else "auto"
        with LLM(engine.folder, kv_cache=kv_format.dtype, device=device, logits=True, **_NO_SPECULATION) as llm:
            each = counted(zip(windows, source.logits(), strict=True), f"Measuring {given.name}", len(windows))
            positions = np.stack([compare(expected, llm.logits(window), window) for window, expected in each])
            candidate = _summary(given, engine, llm, positions, windows, model)
            candidate.faults.extend(shared_faults)
            if options.text and not options.quote_text:
                candidate = replace(candidate, moved=list(map(examples.without_text, candidate.moved)))
            if diagnosis:
                candidate = diagnosis.complete(candidate, engine, llm, kv_format, not given.changed)
            candidates.append(candidate)

    manifest = model.manifest
    baseline = Baseline(
        manifest.source,
        manifest.revision,
        manifest.lora,
        source.run_by,
        perplexity(positions["nll"][..., 0]),
        model_bytes(manifest.spec, manifest.dtype, manifest.recipe),
        runtime_kl,
        diagnosis.speed if diagnosis else None,
    )
    digest = hashlib.sha256(np.array(windows, "<i4").tobytes()).hexdigest()
    file = str(options.text) if options.text else None
    return Findings(baseline, candidates, Text(file, len(windows), len(windows[0]), positions.size, digest))


class _Source:
    """The predictions to measure against. They are made anew for each candidate, from the last hidden states."""

    def __init__(self, model: Model, unquantized: EngineFolder | None, windows: Windows) -> None:
        self._model, self._unquantized, self._windows = model, unquantized, windows
        self._reference = Reference(model) if transformers_has(model) else None
        self.run_by = "transformers" if self._reference else "trtkit"
        if self._reference:
            self._reference.run(windows, "Running the source model")

    def logits(self) -> Iterator[Iterable[Logits]]:
        """For each window, in chunks of positions."""
        return self._reference.logits() if self._reference else ([whole] for whole in self._own_logits())

    def check_own_run(self) -> tuple[float | None, list[str]]:
        """The KL without quantization, and any fault that this shows, which no comparison of weights could."""
        if self._reference is None or self._unquantized is None:
            return None, []
        kl = blame.run_kl(self._reference, next(self._own_logits()), self._windows[0])
        if kl <= _FAULTY_RUN:
            return kl, []
        layer = blame.first_wrong_layer(self._model, self._unquantized, self._windows[0], _FAULTY_RUN)
        return kl, [f"even unquantized, trtkit's run is at KL {figure(kl)} from transformers, from layer {layer} on"]

    def _own_logits(self) -> Iterator[Logits]:
        assert self._unquantized
        return native_logits(self._unquantized.spec, self._unquantized.mapped_weights, self._windows)


class _Diagnosis:
    """All that goes beyond the headline figures, for which the unquantized engine stands in for the source."""

    def __init__(self, unquantized: EngineFolder, windows: Windows, length: int, device: str) -> None:
        self._unquantized = unquantized
        self._ablation = Ablation(unquantized, [window[:SAMPLE_LEN] for window in windows[:SAMPLE_WINDOWS]])
        with LLM(unquantized.folder, device=device, **_NO_SPECULATION) as llm, progress("Timing the source model"):
            self._prompts = own_prompts(llm.engine, llm.tokenizer, _REPLIES, length)
            self._replies = examples.greedy_replies(llm, self._prompts)
            self.speed = _rates(llm)

    def complete(
        self, candidate: Candidate, engine: EngineFolder, llm: LLM, kv_format: KvFormat, is_intact: bool
    ) -> Candidate:
        try:
            with progress(f"Timing {candidate.name}"):
                triples = zip(self._prompts, self._replies, examples.greedy_replies(llm, self._prompts), strict=True)
                replies = [examples.side_by_side(*triple, llm.tokenizer) for triple in triples]
                candidate = replace(candidate, replies=replies, speed=_rates(llm))
        except TrtkitError as error:  # what is too damaged to run is what most needs the rest
            candidate = replace(candidate, faults=[*candidate.faults, f"it cannot generate ({error})"])
        if not backend_of(engine).packs_weights:
            return candidate
        weights = blame.weight_errors(self._unquantized, engine)
        ranked = blame.layer_blame(self._ablation, engine, weights, kv_format)
        faults = list(blame.weight_faults(weights))
        if faults and is_intact and not (engine.manifest.revision or engine.manifest.source_checksums):
            faults.insert(0, "its files are as they were written, so the source has probably changed since")
        return replace(
            candidate,
            layers=[layer for layer in ranked if layer.index is not None],
            outside_layers=[layer for layer in ranked if layer.index is None],
            weights=weights,
            faults=[*faults, *candidate.faults],
        )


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
    engine: EngineFolder,
    llm: LLM,
    positions: NDArray[Any],
    windows: Windows,
    model: Model,
) -> Candidate:
    kl, choices = positions["kl"], positions["choice"]
    mean, error = mean_and_error(kl)
    counts, _ = np.histogram(kl.clip(_BIN_EDGES[0], _BIN_EDGES[-1]), _BIN_EDGES)
    faults = list(blame.setting_faults(model.manifest.spec, engine.spec))
    faults += [f"{name} has changed since it was written" for name in given.changed]
    if broken := np.count_nonzero(positions["is_broken"]):
        faults.append(f"the logits are NaN or infinite at {broken:,} of {positions.size:,} positions")
    return Candidate(
        name=given.name,
        model=given.source.name,
        recipe=str(given.recipe),
        backend=llm.backend,
        device=llm.device,
        bytes=model_bytes(engine.spec, engine.manifest.dtype, engine.manifest.recipe),
        perplexity=perplexity(positions["nll"][..., 1]),
        kl_mean=mean,
        kl_standard_error=error,
        kl_median=float(np.median(kl)),
        kl_p99=float(np.percentile(kl, 99)),
        kl_max=float(kl.max()),
        top1_agreement=float(np.mean(choices[..., 0] == choices[..., 1])),
        top5_agreement=float(positions["shared_top"].mean()),
        kl_histogram=Histogram(_BIN_EDGES.tolist(), counts.tolist()),
        moved=examples.most_moved(positions, windows, llm.tokenizer),
        faults=faults,
    )


def _rates(llm: LLM) -> Rates | None:
    if llm.engine.max_length < TIMED_PROMPT + TIMED_REPLY:
        return None
    params = SamplingParams(max_tokens=TIMED_REPLY, temperature=0, ignore_eos=True)
    speed = measure_speed(llm.engine, llm.spec.vocab_size, 1, TIMED_PROMPT, params, runs=3)
    return Rates(speed.prefill_tokens_per_s, speed.decode_tokens_per_s)
