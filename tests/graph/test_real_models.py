"""Real models through the graph. With -s, this prints each KL."""

import shutil

import numpy as np
import pytest

from support.graphs import assert_fused, mean_kl, scheduled_logits
from support.real_text import TEXT
from trtkit import LLM, SamplingParams
from trtkit.build import build
from trtkit.export import export_onnx
from trtkit.quantize import quantize

pytestmark = pytest.mark.real_models

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
LIMITS = {"max_batch_size": 4, "max_seq_len": 256, "max_num_tokens": 96}


@pytest.fixture(scope="module", params=[(SMOL, "int8"), (SMOL, "fp8"), (GPT2, "int8")], ids="-".join)
def checkpoint(request, tmp_path_factory):
    model, quant = request.param
    folder = tmp_path_factory.mktemp("real")
    yield quantize(model, folder / "checkpoint", quant=quant)
    shutil.rmtree(folder)


def test_the_plan_is_fused_and_holds_the_weights_once(checkpoint):
    pytest.importorskip("tensorrt_rtx")
    result = build(checkpoint, checkpoint.parent / "plan", backend="tensorrt", gpu="sm89", **LIMITS)
    assert_fused(result, checkpoint)
    assert not result.fusions_off and not result.notes
    assert (result.folder / "model.plan").stat().st_size < 1.35 * (checkpoint / "rank0.safetensors").stat().st_size


def test_the_graph_matches_the_native_backend(checkpoint):
    graph, engine = checkpoint.parent / "graph", checkpoint.parent / "native"
    with (
        LLM(export_onnx(checkpoint, graph, **LIMITS), kv_cache_tokens=512) as llm,
        LLM(build(checkpoint, engine, backend="native").folder, device="cpu") as native,
    ):
        tokens = llm.tokenizer.encode(TEXT)
        prompts = [tokens[:170], tokens[200:261], tokens[300:333], tokens[400:407]]
        found = np.concatenate(scheduled_logits(llm, prompts))
        kl = mean_kl(found, np.concatenate([native.logits(prompt) for prompt in prompts]))
        results = llm.generate(prompts[1:], SamplingParams(max_tokens=6, temperature=0, ignore_eos=True))
        for prompt, result in zip(prompts[1:], results, strict=True):
            reply = result.outputs[0].token_ids
            rows = native.logits(prompt + reply[:-1])[-6:]
            assert (rows.max(axis=1) - rows[range(6), reply] < 0.15).all()  # GPT-2's logits come in steps of 1/16
    print(f"\n{llm.spec.family}, {llm.recipe}: KL {kl:.1e}")
    assert kl <= 1e-3
