"""Scores against lm-eval's own `hf` backend, on local tasks of each kind."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from support.tiny_chat import save_chat_model
from support.tiny_models import reference_model
from trtkit.cli import app
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.report import report
from trtkit.report.tasks import Score, compared

lm_eval = pytest.importorskip("lm_eval")
pytest.importorskip("datasets").config.HF_UPDATE_DOWNLOAD_COUNTS = False  # which would call the network
pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "num_fewshot": 2,
        "fewshot_split": "test",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "reply",
        "generation_kwargs": {"until": ["e"], "max_gen_toks": 3},
        "metric_list": [{"metric": "exact_match"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def their_results(model, source, files):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    backend, manager = HFLM(model, tokenizer=str(source), batch_size=16), TaskManager(include_defaults=False)
    return lm_eval.simple_evaluate(backend, tasks=list(map(str, files)), task_manager=manager, bootstrap_iters=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("source") / "model")


@pytest.fixture(scope="module")
def files(source, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    rows = [
        {
            "question": f"What is {rng.integers(1000)}?",
            "choices": list(map(str, rng.permutation(90)[:3] + 10)),
            "reply": "",
        }
        for _ in range(40)
    ]

    def write(name):
        data = folder / f"{name}.jsonl"
        data.write_text("\n".join(map(json.dumps, rows)))
        place = {"data_files": {"test": str(data)}, "cache_dir": str(folder / name)}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": place, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(task | {"doc_to_text": "question"} | KINDS[name.rstrip("0")]))
        return folder / f"{name}.yaml"

    # The right reply is the source's own.
    for sample in their_results(reference_model(source), source, [write("write0")])["samples"]["write0"]:
        rows[sample["doc_id"]]["reply"] = sample["filtered_resps"][0]
    return [write(name) for name in KINDS]


def test_scores_and_flips_are_those_of_the_hf_backend(source, files, tmp_path):
    checkpoint = quantize(source, tmp_path / "int4", quant="int4", layers="all")
    words = ["report", checkpoint, "-o", tmp_path / "out", "--quick", "--windows=1", "--window-len=16", "--json"]
    words += ["--tasks", ",".join(map(str, files)), "--max-task-loss=0.01"]
    printed = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    scores = json.loads(printed.stdout)["candidates"][0]["tasks"]

    theirs = [their_results(reference_model(source, x), source, files) for x in (None, checkpoint)]
    assert [(x["task"], x["metric"]) for x in scores] == [
        ("choose", "acc"), ("choose", "acc_norm"), ("write", "exact_match"), ("read", "bits_per_byte"),
    ]  # fmt: skip
    for score in scores:
        task, metric = score["task"], score["metric"]
        expected = [x["results"][task][f"{metric},none"] for x in theirs]
        if task == "read":
            assert [score["reference"], score["candidate"]] == pytest.approx(expected, rel=2e-3) and not score[
                "interval"
            ]
            continue
        before, after = (np.array([sample[metric] for sample in x["samples"][task]]) for x in theirs)
        # The kernels' own rounding may tip one near tie of the 4-bit model.
        assert score["reference"] == expected[0] and score["candidate"] == pytest.approx(expected[1], abs=0.03)
        assert [score["worse"], score["better"]] == pytest.approx([sum(before > after), sum(before < after)], abs=1)
        assert score["interval"][0] < score["candidate"] - score["reference"] < score["interval"][1]
    assert scores[2]["reference"] == 1 and scores[2]["worse"] > 3
    assert printed.exit_code == 1 and "above the limit of 1%" in (tmp_path / "out/report.md").read_text(
        encoding="utf-8"
    )


def test_a_model_against_itself_loses_nothing(source, files, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)  # where git has nothing to say
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr("datasets.load.get_session", lambda: pytest.fail("A local task called the network."))
    options = {"quant": "none", "windows": 1, "window_len": 16, "quick": True}
    found = report(source, tmp_path / "out", tasks=files[0], limit=5, max_task_loss=0, **options)
    score = found.candidates[0].tasks[0]
    assert "fatal" not in capfd.readouterr().err
    assert found.passed and (score.questions, score.worse, score.better) == (5, 0, 0)
    assert score.interval[0] < -0.2  # five questions prove little
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "Passed. The limit is a loss of 0% on any task." in page and "5 questions of choose are too few" in page


def test_the_interval_is_of_the_paired_difference():
    """For so many pairs it is close to the plain one: -0.04 ± 1.96 * 0.00955."""
    pairs = [(1, 1)] * 794 + [(1, 0)] * 150 + [(0, 1)] * 86 + [(0, 0)] * 570
    sides = [{("t", i): float(pair[side]) for i, pair in enumerate(pairs)} for side in (0, 1)]
    [score] = compared(*({("t", "acc"): Score(np.mean([*x.values()]), True, 1600, x)} for x in sides))
    assert (score.worse, score.better) == (150, 86) and score.loss == pytest.approx(64 / 944)
    assert score.interval == pytest.approx([-0.0587, -0.0212], abs=1e-4)
    assert score.possible_loss == pytest.approx(0.0587 / 0.59, abs=1e-3)


def test_a_task_that_cannot_run_is_refused_at_once(source, files, tmp_path):
    task = json.loads(files[0].read_text())
    for change, message in ({"unsafe_code": True}, "runs the code"), ({"test_split": "other"}, "Cannot load the task"):
        (tmp_path / "task.yaml").write_text(json.dumps(task | change))
        with pytest.raises(TrtkitError, match=message):
            report(tmp_path / "no model", tmp_path / "out", tasks=tmp_path / "task.yaml")
