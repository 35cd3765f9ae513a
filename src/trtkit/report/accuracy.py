"""Runs the candidates and their source over the same text and tasks, and gathers what differs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from trtkit.build.backends import backend_of
from trtkit.convert.model import Model
from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.ablation import engine_logits, has_native_engine, native_engine
from trtkit.measure.corpus import own_windows
from trtkit.measure.network_weights import transformers_has
from trtkit.measure.own_text import text_writer
from trtkit.measure.reference import Reference
from trtkit.measure.text_file import Corpus, Size, model_file_corpus
from trtkit.memory import available_memory
from trtkit.report import blame, examples, figures
from trtkit.report.candidates import CandidateModel
from trtkit.report.diagnosis import NO_SPECULATION, Diagnosis
from trtkit.report.findings import Baseline, Candidate, Findings, Rates, Text
from trtkit.report.source_run import SourceRun
from trtkit.report.tasks import Scores, Tasks, compared
from trtkit.report.timing import interleaved_rates
from trtkit.runtime.device import kv_format_for
from trtkit.storage.engine_folder import EngineFolder, choose_limits

TEXT_SIZE, LOGS_SIZE = Size(8, 512), Size(32, 4096)
_TEXT_SEED = 1000  # not calibration's, so that a tuned checkpoint meets new text
_TASK_BATCH_SIZE = 32

Subject = EngineFolder | Model  # a model is run a layer at a time


@dataclass(frozen=True)
class ReportOptions:
    text: Path | None
    windows: int | None
    window_len: int | None
    kv_cache: str
    device: str
    quick: bool
    quote_text: bool
    tasks: Tasks | None


def measure_accuracy(
    model: Model, given_models: Sequence[CandidateModel], options: ReportOptions, scratch: Path
) -> Findings:
    # Whatever can be refused comes before the long work.
    limit = _length_limit(model, given_models, options.window_len)
    of_text, of_logs = (
        Size(options.windows or size.windows, options.window_len or min(size.length, limit))
        for size in (TEXT_SIZE, LOGS_SIZE)
    )
    corpus = model_file_corpus(model, options.text, scratch, of_text, of_logs) if options.text else None
    # Where the default length will do, the engines are those that `run` finds in the cache.
    longest = max(map(len, corpus.windows)) if corpus else of_text.length
    usual_length = choose_limits(model.manifest.spec).max_seq_len
    max_seq_len = longest if longest > usual_length else None
    made = [
        given.prepared(model, scratch / f"candidate{index}", max_seq_len, options.kv_cache)
        for index, given in enumerate(given_models)
    ]
    for subject in made:
        _check(subject, options, longest)

    unquantized = None
    diagnoses_engines = any(isinstance(x, EngineFolder) for x in made) and not options.quick
    if (not corpus or diagnoses_engines or options.tasks or not transformers_has(model)) and has_native_engine(model):
        # A float32 source becomes float16 by default, and the usual reason for another type is that it does not fit.
        needs_range = model.manifest.dtype == "float16" and any(x.manifest.dtype != "float16" for x in made)
        unquantized = native_engine(model, scratch / "unquantized", "float32" if needs_range else "auto", max_seq_len)
    if corpus is None:
        with text_writer(model, scratch, *of_text, unquantized, options.device) as writer:
            corpus = Corpus(own_windows(*writer, *of_text, _TEXT_SEED))

    source = SourceRun(model, unquantized, corpus, scratch)
    diagnosis = None
    if diagnoses_engines and unquantized:
        diagnosis = Diagnosis(unquantized, corpus.windows, of_text.length, options.device)
    runtime_kl, shared_faults = source.check_own_run() if diagnosis else (None, [])
    candidates = [_measured(*pair, source, diagnosis, options) for pair in zip(given_models, made, strict=True)]
    for candidate, subject in zip(candidates, made, strict=True):
        candidate.faults.extend(shared_faults if isinstance(subject, EngineFolder) else ())
    if options.tasks:
        score = partial(_scores, options=options, length=min(limit, usual_length), scratch=scratch)
        candidates = _with_tasks(candidates, made, score(unquantized or model, None), score)
    speed = None
    if diagnosis and unquantized:
        speed, candidates = _with_speeds(candidates, made, unquantized, options)

    manifest, count = model.manifest, len(corpus.windows)
    yardstick_windows = min(count, max(2, count // 4))
    baseline = Baseline(
        manifest.source,
        manifest.revision,
        manifest.lora,
        source.run_by,
        source.perplexity,
        figures.memory_bytes(manifest, model.weights),
        figures.disk_bytes(model.folders[0]),
        runtime_kl,
        speed,
        source.yardsticks(yardstick_windows),
        yardstick_windows,
    )
    digest = hashlib.sha256(np.concatenate(corpus.windows).astype("<i4").tobytes()).hexdigest()
    file, positions = str(options.text) if options.text else None, sum(map(len, source.scored))
    return Findings(baseline, candidates, Text(file, count, longest, positions, digest, corpus.turns is not None))


def _measured(
    given: CandidateModel, subject: Subject, source: SourceRun, diagnosis: Diagnosis | None, options: ReportOptions
) -> Candidate:
    if isinstance(subject, Model):
        candidate = _measured_by_layer(given, subject, source, options)
    else:
        candidate = _measured_on_engine(given, subject, source, diagnosis, options)
    made_of = subject.manifest
    is_vouched_for = given.changed or made_of.revision or made_of.source_checksums or made_of.recipe.imported_format
    if any(weight.faulty_rows for weight in candidate.weights) and not is_vouched_for:
        candidate.faults.insert(0, "its files are as they were written, so the source has probably changed since")
    if options.text and not options.quote_text:
        candidate = replace(candidate, moved=list(map(examples.without_text, candidate.moved)))
    return candidate


def _opened(engine: EngineFolder, options: ReportOptions, *, alone: bool = True) -> LLM:
    device = options.device if backend_of(engine).packs_weights else "auto"
    kv_cache = kv_format_for(engine, options.kv_cache).dtype
    return LLM(engine.folder, kv_cache=kv_cache, device=device, logits=True, **(NO_SPECULATION if alone else {}))


def _measured_on_engine(
    given: CandidateModel, engine: EngineFolder, source: SourceRun, diagnosis: Diagnosis | None, options: ReportOptions
) -> Candidate:
    kv_format = kv_format_for(engine, options.kv_cache)
    manifest = replace(engine.manifest, recipe=replace(engine.manifest.recipe, kv_cache=kv_format))
    folder = engine.folder if given.is_to_be_made else given.source.folder
    with _opened(engine, options) as llm:
        windows = source.compared((engine_logits(llm.engine, window) for window in source.windows), given.name)
        candidate = figures.summary(given, manifest, source.model.weights, folder, windows, source, llm.tokenizer)
        candidate = replace(candidate, backend=llm.backend, device=llm.device)
        if diagnosis:
            candidate = diagnosis.with_replies(candidate, llm)
    if not backend_of(engine).packs_weights:
        return replace(candidate, caveat="Only its backend can read its weights. For blame, report on its checkpoint.")
    return diagnosis.with_blame(candidate, engine, kv_format) if diagnosis else candidate


def _measured_by_layer(given: CandidateModel, model: Model, source: SourceRun, options: ReportOptions) -> Candidate:
    run = Reference(model, model.manifest.recipe.kv_cache)
    run.run(source.windows, f"Running {given.name}")
    windows = source.compared(run.logits(), given.name)
    candidate = figures.summary(
        given, model.manifest, model.weights, model.folders[0], windows, source, source.tokenizer
    )
    return candidate if options.quick else blame.blame_model(candidate, model, source.model, source.ablation)


def _scores(subject: Subject, name: str | None, *, options: ReportOptions, length: int, scratch: Path) -> Scores:
    """The source has no `name`, and keeps its 16-bit KV cache."""
    options, name = (options, name) if name else (replace(options, kv_cache="auto"), "the source")
    assert options.tasks
    if isinstance(subject, EngineFolder):
        with _opened(subject, options, alone=False) as llm:
            return options.tasks.scores(llm.engine, llm.tokenizer, length, name)
    remedy = "run whole here, which --tasks needs"
    with text_writer(subject, scratch, _TASK_BATCH_SIZE, length, None, options.device, remedy) as (engine, tokenizer):
        return options.tasks.scores(engine, tokenizer, length, name)


def _with_tasks(
    candidates: Sequence[Candidate], made: Sequence[Subject], expected: Scores, score: Callable[[Subject, str], Scores]
) -> list[Candidate]:
    def with_tasks(candidate: Candidate, subject: Subject) -> Candidate:
        try:
            return replace(candidate, tasks=compared(expected, score(subject, candidate.name)))
        except TrtkitError as error:
            return replace(candidate, faults=[*candidate.faults, f"it cannot run the tasks ({error})"])

    return list(map(with_tasks, candidates, made))


def _with_speeds(
    candidates: Sequence[Candidate], made: Sequence[Subject], unquantized: EngineFolder, options: ReportOptions
) -> tuple[Rates | None, list[Candidate]]:
    """The source's speed, and the candidates with theirs."""
    engines = {index: subject for index, subject in enumerate(made) if isinstance(subject, EngineFolder)}
    openers = [partial(_opened, engine, options) for engine in engines.values()]
    own, *others = interleaved_rates([partial(_opened, unquantized, replace(options, kv_cache="auto")), *openers])
    speeds = dict(zip(engines, others, strict=True))
    return own, [replace(candidate, speed=speeds.get(index)) for index, candidate in enumerate(candidates)]


def _length_limit(model: Model, given_models: Sequence[CandidateModel], asked: int | None) -> int:
    spec = model.manifest.spec
    limits = {model.manifest.source: spec.max_positions if asked else choose_limits(spec).max_seq_len}
    built = (given.source for given in given_models if given.source.kind == "engine")
    limits |= {source.name: EngineFolder(source.folder).limits.max_seq_len for source in built}
    owner, limit = min(limits.items(), key=lambda item: item[1])
    if asked and asked > limit:
        rebuild = "" if owner == model.manifest.source else f", or build the engine with --max-seq-len {asked}"
        raise TrtkitError(f"--window-len is {asked:,}, and {owner} takes {limit:,} tokens. Lower it{rebuild}.")
    return limit


def _check(subject: Subject, options: ReportOptions, length: int) -> None:
    if isinstance(subject, Model):
        if options.tasks and subject.manifest.recipe.kv_cache.quantized:
            raise TrtkitError("The transformers backend has no 8-bit KV cache to run --tasks with. Leave out either.")
        return
    kv_format_for(subject, options.kv_cache)
    size, available = 4 * length * subject.spec.vocab_size, available_memory()
    if backend_of(subject).runs_on_trtllm and size > available:
        raise TrtkitError(
            f"TensorRT-LLM returns a window's logits whole. For {length:,} tokens they take {size / 1e9:,.1f} GB, and "
            f"{available / 1e9:,.1f} GB of memory is available. Lower --window-len, or report on the checkpoint."
        )
