"""Real TensorRT-LLM against the native backend and transformers, on one GPU and, where there are more, on two."""

import json

import numpy as np
import pytest

from support import any_models
from support.tiny_models import TOKENS, assert_close, reference_logits, reference_model, save_tiny_model
from trtkit import LLM, SamplingParams, machine
from trtkit.build.trtllm.checks import machine_obstacle
from trtkit.convert import convert
from trtkit.export import export_hf
from trtkit.model.recipe import Recipe
from trtkit.quantize import quantize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The river rises in the hills north of the town, and flows south for forty miles before it reaches the sea. " * 4
# On this text, float16 arithmetic moves transformers by a KL of 8e-6, and INT8 itself costs 1.3e-3.
MAX_KL = 1e-4
# Rounding the activations costs 6e-3, and two runs that round them apart from each other can differ by twice that.
MAX_KL_WITH_FP8_ACTIVATIONS = 0.015
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "attention_factor": 1.5}

pytestmark = [
    pytest.mark.real_models,
    pytest.mark.skipif(machine.trtllm() is None, reason="TensorRT-LLM is not installed"),
]


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def skip_unless_it_runs(quant, ranks):
    obstacle = machine_obstacle(Recipe(quant), engines=machine.trtllm().has_engines) or machine.gpu_shortage(ranks)
    if obstacle:
        pytest.skip(str(obstacle))


def stored(model, folder, quant, **options):
    options["dtype"] = "float16"
    return convert(model, folder, **options) if quant == "none" else quantize(model, folder, quant=quant, **options)


@pytest.mark.parametrize(
    ("quant", "pp"), [*((quant, 1) for quant in ("none", "int8", "fp8", "fp8-w8a8", "int4", "nvfp4")), ("int8", 2)]
)
def test_an_engine_agrees_with_the_native_backend(quant, pp, tmp_path):
    skip_unless_it_runs(quant, pp)
    checkpoint = stored(MODEL, tmp_path / "checkpoint", quant, pp=pp)
    # The gap is how far below the best logit a greedy token may lie.
    max_kl, max_gap = (MAX_KL_WITH_FP8_ACTIVATIONS, 0.5) if quant == "fp8-w8a8" else (MAX_KL, 0.05)
    greedy, limits = SamplingParams(temperature=0, max_tokens=32), {"max_batch_size": 4, "max_seq_len": 256}
    with LLM(checkpoint, backend="trtllm", logits=True, **limits) as llm:
        found, results = log_softmax(llm.logits(TEXT)), llm.generate([TEXT, "Once upon a time"], greedy)
        streamed = "".join(piece.outputs[0].text for piece in llm.generate("1, 2, 3, 4,", greedy, stream=True))

    with LLM(checkpoint, device="cpu", **limits) as native:
        expected = log_softmax(native.logits(TEXT))
        assert (np.exp(expected) * (expected - found)).sum(-1).mean() < max_kl
        assert streamed.startswith(" 5, 6, 7")
        for result in results:
            reply = result.outputs[0].token_ids
            logits = native.logits(result.prompt_token_ids + reply[:-1])[-len(reply) :]
            assert (logits.max(-1) - logits[range(len(reply)), reply]).max() < max_gap


@pytest.mark.parametrize(
    ("name", "settings", "tp"),
    [
        ("mistral", {"intermediate_size": 200}, 1),
        ("gemma3", {"head_dim": 64}, 1),
        ("qwen2", {"use_sliding_window": False, "rope_scaling": YARN}, 1),
        ("qwen2", {"use_sliding_window": False, "num_key_value_heads": 1, "vocab_size": 201}, 2),
    ],
)
def test_windows_scalings_and_odd_sizes_agree_with_transformers(name, settings, tp, tmp_path):
    """In the prompt's kernels and in decoding's. An ignored setting moves these logits by more than their spread."""
    skip_unless_it_runs("int8", tp)
    source = save_tiny_model(name, tmp_path / "model", **settings)
    checkpoint = stored(source, tmp_path / "checkpoint", "int8", tp=tp)
    with LLM(checkpoint, backend="trtllm", logits=True, max_batch_size=4, max_seq_len=128) as llm:
        prompt = TOKENS[: llm.engine.max_length - 8]
        found = llm.logits(prompt)
        params = SamplingParams(temperature=0, max_tokens=8, logprobs=0, ignore_eos=True)
        reply = llm.generate(prompt, params)[0].outputs[0]

    expected = reference_logits(reference_model(source, checkpoint), prompt + reply.token_ids[:-1])
    assert_close(found, expected[: len(prompt)], 0.05)
    chosen = log_softmax(expected[-8:])[range(8), reply.token_ids]
    assert np.abs([x.chosen for x in reply.logprobs] - chosen).max() < 0.05 * expected.std()


@pytest.mark.parametrize("kind", ["seed_oss", "exaone4", "glm4_moe", "qwen3_next", "gpt_oss"])
def test_a_model_without_a_family_passes_the_check_at_its_start(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))
    skip_unless_it_runs("none", 1)
    with LLM(any_models.save_tiny_model(kind, tmp_path / "model"), backend="trtllm", quant="none") as llm:
        assert llm.backend == "trtllm-pytorch" and list((tmp_path / "home/checked").iterdir())


@pytest.mark.parametrize("options", [{}, {"prompt_lookup": True}, {"draft": MODEL}, {"kv_cache": "fp8"}])
def test_the_pytorch_backend_follows_a_schema_beside_each_option(options, tmp_path):
    skip_unless_it_runs("fp8-w8a8" if "kv_cache" in options else "none", 1)
    schema = {"type": "object", "properties": {"wet": {"type": "boolean"}}, "required": ["wet"]}
    params = SamplingParams(temperature=0, max_tokens=32, json_schema=schema | {"additionalProperties": False})
    with LLM(export_hf(MODEL, tmp_path / "exported", quant="none"), max_seq_len=256, **options) as llm:
        assert list(json.loads(llm.generate(TEXT, params)[0].outputs[0].text)) == ["wet"]
        reply = llm.generate("1, 2, 3, 4,", SamplingParams(temperature=0, max_tokens=12))[0].outputs[0]
        assert reply.text.startswith(" 5, 6, 7")
