"""lm-eval gives a served model the score that it gives the same model on transformers."""

import pytest

from support.servers import HOST, openai_server

lm_eval = pytest.importorskip("lm_eval")
tasks = pytest.importorskip("lm_eval.tasks")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.real_models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Longer than a KV block, so that later requests find the start of their prompts in the cache.
DESCRIPTION = (
    "The following are questions about the world, each with a short answer. They come from a quiz that was held at a "
    "school, in which every pupil had to answer as many as possible within a minute.\n\n"
)
# The right answer comes first.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Rome", "the city of Berlin"],
    "Which planet is nearest to the Sun?": ["Mercury", "Earth", "Neptune"],
    "What do bees make?": ["honey", "milk", "crème brûlée"],
    "What is 17 times 23?": ["391", "100", "1723"],
    "What is the capital of Australia?": ["Canberra", "Sydney", "Perth"],
    "How is 'hello' written in Chinese?": ["你好", "hello", "Bonjour"],
}


def evaluated(backend, **model_args):
    table = datasets.table.InMemoryTable.from_pydict({"question": list(QUESTIONS), "choices": [*QUESTIONS.values()]})
    task = {
        "task": "quiz",
        "custom_dataset": lambda **_: {"test": datasets.Dataset(table, fingerprint="quiz")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": DESCRIPTION,
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    manager = tasks.TaskManager(include_defaults=False)
    found = lm_eval.simple_evaluate(
        backend, model_args, [task], task_manager=manager, device="cpu", batch_size=6, bootstrap_iters=0
    )
    scores = {name: found["results"]["quiz"][f"{name},none"] for name in ("acc", "acc_norm")}
    answers = [answer for sample in found["samples"]["quiz"] for answer in sample["filtered_resps"]]
    return scores, [likelihood for likelihood, _ in answers], [is_greedy for _, is_greedy in answers]


def test_a_multiple_choice_task_gets_the_score_of_the_hf_backend():
    with openai_server(MODEL, "--quant", "none", "--threads", 1) as server:
        url = f"http://{HOST}:{server.ports['http']}/v1/completions"
        scores, likelihoods, greedy = evaluated("local-completions", model=MODEL, base_url=url, max_retries=1)
    their_scores, their_likelihoods, their_greedy = evaluated("hf", pretrained=MODEL, dtype="float32")
    error = max(abs(ours - theirs) for ours, theirs in zip(likelihoods, their_likelihoods, strict=True))
    print(f"{scores}; the {len(likelihoods)} log-likelihoods differ by at most {error:.4f}")
    assert 0 < their_scores["acc"] < 1
    assert (scores, greedy) == (their_scores, their_greedy)
    assert error < 0.03
