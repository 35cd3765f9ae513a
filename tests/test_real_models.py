"""The runtime against float32 transformers, on real models and real text.

TRTKIT_ALL_MODELS=1 pytest tests/test_real_models.py -s    runs every model in every format, and prints each KL.
"""

import os
import shutil

import numpy as np
import pytest
import torch

from support.real_text import TEXT
from support.tiny_models import reference_logits, reference_model
from trtkit import LLM, SamplingParams
from trtkit.build import build
from trtkit.convert import convert
from trtkit.quantize import quantize

pytestmark = pytest.mark.real_models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CASES = [(SMOL, "int8"), (GPT2, "fp8"), (GPT2, "none")]
if os.environ.get("TRTKIT_ALL_MODELS"):
    models = (SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct", GPT2, GRANITE)
    CASES = [(model, quant) for model in models for quant in ("none", "int8", "fp8")]
EXPERTS_KL = 0.0039 / 4  # a quarter of what INT8 costs Granite: rounding tips a few near ties in its routers
NEAR_TIE = 0.01  # two paths may choose differently where the best two logits are closer than this


@pytest.mark.parametrize(("model", "quant"), CASES)
def test_logits_match_transformers_holding_the_same_weights(tmp_path, model, quant):
    folder = tmp_path / "checkpoint"
    checkpoint = convert(model, folder) if quant == "none" else quantize(model, folder, quant=quant)
    with LLM(build(checkpoint, tmp_path / "engine").folder, device="cpu") as llm:
        tokens = llm.tokenizer.encode(TEXT)[:512]
        ours = torch.from_numpy(llm.logits(tokens))
    theirs = torch.from_numpy(reference_logits(reference_model(model, checkpoint), tokens))
    shutil.rmtree(tmp_path)

    assert len(tokens) == 512
    ours, theirs = ours.double().log_softmax(-1), theirs.double().log_softmax(-1)
    kl = (theirs.exp() * (theirs - ours)).sum(-1).mean().item()
    print(f"\n{model} {quant}: KL {kl:.1e}")
    assert kl <= (EXPERTS_KL if model == GRANITE else 1e-4)


@pytest.fixture(scope="module")
def smol():
    with LLM(SMOL, device="cpu") as llm:
        yield llm


def test_the_main_job(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    [output] = smol.chat(question, SamplingParams(temperature=0, max_tokens=50))[0].outputs
    assert (output.text, output.finish_reason) == ("The capital of France is Paris.", "stop")


def test_greedy_replies_are_the_same_alone_batched_reused_and_preempted(smol):
    tokens, params = smol.tokenizer.encode(TEXT), SamplingParams(temperature=0, max_tokens=70, ignore_eos=True)
    prompts = [tokens[start : start + length] for start, length in [(0, 40), (100, 60), (200, 35), (330, 50)]]
    alone = [smol.generate(prompt, params)[0] for prompt in prompts]
    reused = smol.generate(prompts, params)
    with LLM(smol.folder, device="cpu") as fresh:
        batched = fresh.generate(prompts, params)
    with LLM(smol.folder, device="cpu", kv_cache_tokens=288, max_num_tokens=24) as tight:
        preempted = tight.engine.generate(prompts, params)

    assert all(result.cached_tokens for result in reused)
    assert not any(result.cached_tokens for result in alone + batched)
    assert any(request.preemptions for request in preempted)
    for prompt, first, *results, request in zip(prompts, alone, reused, batched, preempted, strict=True):
        expected = first.outputs[0].token_ids
        for reply in [*(result.outputs[0].token_ids for result in results), request.reply]:
            if reply != expected:
                parting = np.flatnonzero(np.not_equal(reply, expected))[0]
                scores = smol.logits(prompt + expected[:parting])[-1]
                print(f"\nparted at a near tie, after {parting} tokens")
                assert abs(scores[reply[parting]] - scores[expected[parting]]) < NEAR_TIE
