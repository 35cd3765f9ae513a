"""The graph in onnxruntime, under the scheduler. Never export the stored folder again: add one of a new format."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from support.checkpoints import whole_weights
from support.damage import edit_rank
from support.graphs import COVERED, LIMITS, scheduled_logits
from support.plain_ops import plain_logits
from support.speculation import eager
from support.tiny_chat import save_chat_model
from support.tiny_models import TINY_MODELS, TOKENS, edit_tensors, save_tiny_model
from trtkit import LLM, SamplingParams, TrtkitError
from trtkit.cli import app
from trtkit.export import export_onnx
from trtkit.kernels.onnx.support import graph_obstacle
from trtkit.model.kv_format import KvFormat
from trtkit.model.recipe import Recipe
from trtkit.quantize import calibration, quantize
from trtkit.quantize.tuning import data as texts
from trtkit.report import report
from trtkit.serve import export_triton
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.manifest import read_manifest, write_manifest

STORED = Path(__file__).parents[1] / "data/onnx_format_1"
PROMPTS = [TOKENS, TOKENS[:30:-1], TOKENS[5:10], TOKENS[20:] + TOKENS[:78]]


def assert_near(logits, expected):
    """FP16 has three digits."""
    assert logits.shape == expected.shape
    assert np.abs(logits - expected).max() < 0.05 * expected.std()
    assert (logits - expected).std() < 0.005 * expected.std()


def expected_logits(folder, tokens):
    checkpoint = Checkpoint(folder)
    weights = whole_weights(checkpoint)
    return plain_logits(checkpoint.spec, weights, tokens, LIMITS["max_seq_len"])


def assert_greedy(folder, prompts, results, count):
    for prompt, result in zip(prompts, results, strict=True):
        reply = result.outputs[0].token_ids
        rows = expected_logits(folder, prompt + reply[:-1])[len(prompt) - 1 :]
        assert (rows.max(axis=1) - rows[range(count), reply] < 0.05 * rows.std()).all()


@pytest.mark.parametrize("name", [name for name in COVERED if name in TINY_MODELS])
def test_each_family_in_unequal_batches_and_token_by_token(name, checkpoint_of, tmp_path):
    checkpoint = checkpoint_of(name)
    with LLM(export_onnx(checkpoint, tmp_path / "graph", **LIMITS), threads=1) as llm:
        for prompt, logits in zip(PROMPTS, scheduled_logits(llm, PROMPTS), strict=True):
            assert_near(logits, expected_logits(checkpoint, prompt))
        prompts = [prompt[1:][:length] for prompt, length in zip(PROMPTS, (60, 28, 4), strict=False)]
        results = llm.generate(prompts, SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0))
    assert_greedy(checkpoint, prompts, results, 8)


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_draft_tokens_both_right_and_wrong_leave_the_reply_greedy(name, checkpoint_of, tmp_path):
    checkpoint = checkpoint_of(name)
    with edit_tensors(save_tiny_model(name, tmp_path / "draft")) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"] *= 0.7
    with LLM(export_onnx(checkpoint, tmp_path / "graph", **LIMITS), draft=tmp_path / "draft", threads=1) as llm:
        speculator, prompts = eager(llm).engine.speculator, [TOKENS[:9] * 3, TOKENS[9:14] * 2]
        results = llm.generate(prompts, SamplingParams(max_tokens=100, temperature=0, ignore_eos=True))
    assert_greedy(checkpoint, prompts, results, 100)
    assert 0 < speculator.num_accepted_tokens < speculator.num_draft_tokens


def test_a_model_with_only_windows_runs_past_the_size_of_its_pool(checkpoint_of, tmp_path):
    checkpoint, prompt = checkpoint_of("mistral"), PROMPTS[-1]
    with LLM(export_onnx(checkpoint, tmp_path / "graph", **LIMITS), kv_cache_tokens=96) as llm:
        assert len(prompt) > 96
        assert_near(llm.logits(prompt), expected_logits(checkpoint, prompt))


def test_a_tuned_checkpoint_keeps_its_parts_as_floats(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "WINDOWS", 4)
    monkeypatch.setattr(calibration, "WINDOW_LENGTH", 64)
    monkeypatch.setattr(texts, "HELD_OUT_WINDOWS", 2)
    with edit_tensors(save_chat_model(tmp_path / "model")) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][7] = 0
        tensors["model.layers.1.mlp.down_proj.weight"][:, 7] = 8  # which makes the rest of its rows round badly
    tuned = quantize(tmp_path / "model", tmp_path / "checkpoint", max_kl=2e-3)
    kept = Checkpoint(tuned).manifest.recipe.kept
    with LLM(export_onnx(tuned, tmp_path / "graph", **LIMITS), device="cpu") as llm:
        assert_near(llm.logits(TOKENS), expected_logits(tuned, TOKENS))
    model = onnx.load(llm.folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    floats = sum(1 if part.endswith("down") else 2 for part in kept)
    assert kept and sum(node.op_type == "DequantizeLinear" for node in model.graph.node) == 6 - floats


def test_the_commands_take_the_folder(tmp_path):
    model, graph = save_chat_model(tmp_path / "model"), tmp_path / "graph"

    def succeeded(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    printed = succeeded("export", "onnx", model, "-o", graph, "--quant", "none", "--max-seq-len", 128, "--json")
    assert json.loads(printed)["dtype"] == "float16"
    assert len(json.loads(succeeded("run", graph, "Hi", "--max-tokens", 3, "--json"))["token_ids"]) == 3
    assert json.loads(succeeded("inspect", graph, "--json"))["stored"]["backend"] == "onnx"
    [candidate] = report(graph, tmp_path / "report", windows=1, window_len=48, quick=True).candidates
    assert candidate.backend == "onnx" and 0 < candidate.kl_mean < 1e-4
    assert "onnxruntime" in (export_triton(graph, tmp_path / "models").folder / "Dockerfile").read_text()
    assert json.loads(succeeded("bench", graph, "--input-len", 8, "--output-len", 2, "--json"))["backend"] == "onnx"
    with pytest.raises(TrtkitError, match="is an onnx engine"):
        LLM(graph, backend="native")


@pytest.mark.parametrize("name", ["gemma2", *sorted(TINY_MODELS.keys() - {*COVERED, "gemma3_multimodal"})])
def test_what_the_graph_lacks_is_refused_by_name(name, tmp_path):
    lacking = "soft cap in attention" if name == "gemma2" else "experts"
    with pytest.raises(TrtkitError, match=f"no .*{lacking}. --backend native"):
        export_onnx(save_tiny_model(name, tmp_path / "model"), tmp_path / "graph")


def test_formats_that_the_graph_lacks(checkpoint_of):
    spec = Checkpoint(checkpoint_of("llama")).spec
    assert "fp8-w8a8" in graph_obstacle(spec, Recipe("fp8-w8a8")).cause
    assert "8-bit KV cache" in graph_obstacle(spec, replace(Recipe("int8"), kv_cache=KvFormat("int8"))).cause


def scaled_model(folder, **factors):
    with edit_tensors(save_tiny_model("llama", folder)) as tensors:
        for name, factor in factors.items():
            tensors[f"model.layers.1.mlp.{name}.weight"] *= factor
    return folder


@pytest.mark.parametrize("quant", ["none", "int8"])
@pytest.mark.parametrize(
    ("factors", "cause"),
    [
        ({"up_proj": 2**20}, "the weight layers.1.ffn.up reaches"),
        ({"up_proj": 256, "down_proj": 256}, "in layers.1.ffn.down"),
    ],
)
def test_a_model_that_overflows_is_refused_and_leaves_nothing(factors, cause, quant, tmp_path):
    with pytest.raises(TrtkitError, match=f"overflows FP16.*{cause}.*--backend native"):
        export_onnx(scaled_model(tmp_path / "model", **factors), tmp_path / "graph", quant=quant)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_the_residual_may_pass_the_range_of_fp16(tmp_path):
    model = save_tiny_model("granite", tmp_path / "model", embedding_multiplier=1e6, residual_multiplier=1e5)
    checkpoint = quantize(model, tmp_path / "checkpoint")
    with LLM(export_onnx(checkpoint, tmp_path / "graph", **LIMITS)) as llm:
        assert_near(llm.logits(TOKENS), expected_logits(checkpoint, TOKENS))


def test_an_overflow_that_the_probe_missed_is_an_error_and_spoils_no_page(tmp_path):
    with edit_tensors(save_tiny_model("llama", tmp_path / "model")) as tensors:
        embedding = tensors["model.embed_tokens.weight"]
        embedding[:, 0], embedding[7, 0] = 0, 50
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 20000
    with LLM(export_onnx(tmp_path / "model", tmp_path / "graph", quant="none"), kv_cache_tokens=32) as llm:
        before = llm.logits([3, 4])
        with pytest.raises(TrtkitError, match="overflows FP16"):
            llm.logits([3, 4, 5, 7])
        assert (llm.logits([3, 4]) == before).all()


@pytest.mark.parametrize("scale", [-1, np.nan, np.inf, 0, 1e-12])
def test_scales_that_the_builder_would_accept_are_checked(scale, checkpoint_of, tmp_path):
    checkpoint = shutil.copytree(checkpoint_of("llama3"), tmp_path / "checkpoint")
    with edit_rank(checkpoint) as tensors:
        tensors["layers.0.mlp.proj.weights_scaling_factor"][3] = scale
    write_manifest(checkpoint, read_manifest(checkpoint))
    if not 0 <= scale < 1:
        with pytest.raises(TrtkitError, match=r"unusable values in layers\.0\.ffn\.down"):
            export_onnx(checkpoint, tmp_path / "graph")
        return
    with LLM(export_onnx(checkpoint, tmp_path / "graph", **LIMITS)) as llm:
        assert_near(llm.logits(TOKENS), expected_logits(checkpoint, TOKENS))
    tensors = onnx.load(llm.folder / "model.onnx").graph.initializer
    assert all((onnx.numpy_helper.to_array(tensor) > 0).all() for tensor in tensors if tensor.name.endswith(".scales"))


def test_a_stored_graph_gives_its_stored_logits():
    """A random Mistral with a window and its FFN in INT8. The logits came from transformers with the same weights."""
    with LLM(STORED) as llm:
        assert_near(llm.logits(list(range(3, 43))), np.load(STORED.with_suffix(".npy")))


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data"])
def test_a_changed_file_is_refused(name, tmp_path):
    path = shutil.copytree(STORED, tmp_path / "graph") / name
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(TrtkitError, match=f"{name} has changed"):
        LLM(path.parent)
