"""Scores on lm-evaluation-harness's tasks, and each candidate's difference from the source, question by question."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from trtkit.errors import TrtkitError
from trtkit.progress import progress
from trtkit.report.findings import TaskScore
from trtkit.runtime.base import BaseEngine
from trtkit.runtime.text.tokenizer import Tokenizer

_Z = 1.96  # standard errors either way, for a 95% interval
_SEED = 1234  # the harness's own, so that a task gets the same examples as there
_REFUSED = {"UNSAFE_CODE": "runs the code that a model writes", "MULTIMODAL": "has images or sound"}


@dataclass(frozen=True)
class Score:
    value: float
    higher_is_better: bool
    questions: int
    by_question: dict[tuple[str, int], float]  # empty where the score is not their mean, as a perplexity is not


Scores = dict[tuple[str, str], Score]  # by task and metric


class Tasks:
    """Each name is one of the harness's tasks, groups or tags, or a YAML file. They load at once, with their data."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        if not find_spec("lm_eval"):
            raise TrtkitError("--tasks needs lm-evaluation-harness. Install it with: pip install 'trtkit[tasks]'")
        with progress("Loading the tasks"):
            import datasets
            from lm_eval.tasks import TaskManager

            datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or reading a local file would call the network
            paths = [Path(name).expanduser() for name in names]
            # Indexing its own thousands of tasks takes seconds.
            self._manager = TaskManager(include_defaults=not all(path.is_file() for path in paths))
            self._parts = dict(self._loaded(name, path) for name, path in zip(names, paths, strict=True))
        self._limit = limit

    def scores(self, engine: BaseEngine, tokenizer: Tokenizer | None, max_length: int, name: str) -> Scores:
        """A group is scored over the questions of all its tasks."""
        from lm_eval import evaluate

        from trtkit.report.harness import EngineModel

        if tokenizer is None:
            raise TrtkitError(f"{name} has no tokenizer to read the tasks with. Leave out --tasks.")
        model = EngineModel(engine, tokenizer, min(max_length, engine.max_length), name)
        tasks = {key: task for parts in self._parts.values() for key, task in parts.items()}
        # Not `simple_evaluate`, which also runs git and pip for each model, and prints their errors.
        random.seed(0)
        np.random.seed(_SEED)
        for task in tasks.values():
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(_SEED)
        found = evaluate(model, self._manager.load(list(tasks.values())), limit=self._limit, bootstrap_iters=0)
        scores = Scores()
        for title, parts in self._parts.items():
            for part in parts:
                for metric, score in _scores_of(part, found):
                    key = (title if score.by_question else part, metric)
                    scores[key] = _pooled(scores[key], score) if score.by_question and key in scores else score
        return scores

    def _loaded(self, name: str, path: Path) -> tuple[str, dict[str, Any]]:
        if not path.is_file() and name not in self._manager.all_tasks:
            raise TrtkitError(f"{name} is neither a task of lm-evaluation-harness nor a file. Try: lm-eval ls tasks")
        try:
            parts = self._manager.load([str(path) if path.is_file() else name])["tasks"]
        except Exception as error:  # a task's data, templates and functions may raise anything
            raise TrtkitError(f"Cannot load the task {name}. {type(error).__name__}: {error}") from error
        for key, task in parts.items():
            for flag, need in _REFUSED.items():
                if getattr(task, flag, False):
                    raise TrtkitError(f"The task {key} {need}, so it cannot be in a report. Leave it out.")
        return next(iter(parts)) if len(parts) == 1 else path.stem if path.is_file() else name, parts


def _scores_of(task: str, found: Mapping[str, Any]) -> Iterator[tuple[str, Score]]:
    values: dict[tuple[str, str], dict[tuple[str, int], Any]] = defaultdict(dict)
    for sample in found["samples"][task]:
        for metric in sample["metrics"]:
            values[metric, sample["filter"]][task, sample["doc_id"]] = sample[metric]
    for (metric, answer_filter), each in values.items():
        value = float(found["results"][task][f"{metric},{answer_filter}"])
        is_mean = all(isinstance(x, Real | np.bool_) for x in each.values()) and math.isclose(
            fmean(each.values()), value
        )
        by_question = {question: float(x) for question, x in each.items()} if is_mean else {}
        score = Score(value, found["higher_is_better"][task].get(metric) is not False, len(each), by_question)
        if math.isfinite(value):
            yield metric if answer_filter == "none" else f"{metric}, {answer_filter}", score


def _pooled(first: Score, second: Score) -> Score:
    both = first.by_question | second.by_question
    return Score(fmean(both.values()), first.higher_is_better, len(both), both)


def compared(source: Scores, candidate: Scores) -> list[TaskScore]:
    if missing := source.keys() - candidate.keys():
        raise TrtkitError("it gets no finite {1} in {0}".format(*min(missing)))
    return [_compared(*key, expected, candidate[key]) for key, expected in source.items()]


def _compared(task: str, metric: str, source: Score, candidate: Score) -> TaskScore:
    sign = 1 if source.higher_is_better else -1
    loss = sign * (source.value - candidate.value) / (abs(source.value) or 1)
    pairs = np.array(
        [(x, candidate.by_question[key]) for key, x in source.by_question.items() if key in candidate.by_question]
    )
    interval = worse = better = None
    if len(pairs) > 1:
        changes = pairs[:, 1] - pairs[:, 0]
        center, error = changes.mean(), changes.std(ddof=1) / math.sqrt(len(pairs))
        if np.isin(pairs, (0, 1)).all():
            worse, better = (int(np.count_nonzero(sign * changes == side)) for side in (-1, 1))
            # Agresti and Min's interval, with half a question more of each outcome: no flip in a few is no certainty.
            count = len(pairs) + 2
            center = changes.sum() / count
            error = math.sqrt((worse + better + 1) / count - center**2) / math.sqrt(count)
        interval = [float(center - _Z * error), float(center + _Z * error)]
    possible_loss = max(-sign * end for end in interval) / (abs(source.value) or 1) if interval else loss
    return TaskScore(
        task, metric, source.questions, source.value, candidate.value, loss, possible_loss, interval, worse, better
    )
