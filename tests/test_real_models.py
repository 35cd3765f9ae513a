"""The runtime against float32 transformers, on real models and real text.

TRTKIT_ALL_MODELS=1 pytest tests/test_real_models.py -s    runs every model in every format, and prints each KL.
"""

import os
import shutil
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

from support.real_text import TEXT
from support.tiny_models import reference_logits, reference_model
from trtkit import LLM, SamplingParams
from trtkit.build import build
from trtkit.convert import convert
from trtkit.kernels.cpu.ops import CpuOps
from trtkit.quantize import quantize

pytestmark = pytest.mark.real_models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CASES = [(SMOL, "int8"), (GPT2, "fp8"), (GPT2, "none")]
if ALL_MODELS := os.environ.get("TRTKIT_ALL_MODELS"):
    models = (SMOL, "HuggingFaceTB/SmolLM2-360M-Instruct", GPT2)
    CASES = [(model, quant) for model in models for quant in ("none", "int8", "fp8")]
    CASES += [(GRANITE, "none"), (GRANITE, "fp8")]
NEAR_TIE = 0.01  # two paths may choose differently where the best two logits are closer than this


def mean_kl(expected, found):
    expected, found = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (expected, found))
    return (expected.exp() * (expected - found)).sum(-1).mean().item()


@pytest.mark.parametrize(("model", "quant"), CASES)
def test_logits_match_transformers_holding_the_same_weights(tmp_path, model, quant):
    folder = tmp_path / "checkpoint"
    checkpoint = convert(model, folder) if quant == "none" else quantize(model, folder, quant=quant)
    with LLM(build(checkpoint, tmp_path / "engine").folder, device="cpu") as llm:
        tokens = llm.tokenizer.encode(TEXT)[:512]
        ours = llm.logits(tokens)
    kl = mean_kl(reference_logits(reference_model(model, checkpoint), tokens), ours)
    shutil.rmtree(tmp_path)

    print(f"\n{model} {quant}: KL {kl:.1e}")
    assert len(tokens) == 512 and kl <= 1e-4


@pytest.mark.skipif(not ALL_MODELS, reason="takes minutes")
def test_integers_cost_int8_experts_little_and_only_by_tipping_their_routers(tmp_path, monkeypatch):
    routers, experts = [], CpuOps.experts  # a buffer that is held is not used again by later layers
    monkeypatch.setattr(CpuOps, "experts", lambda ops, *args: routers.append(args[1]) or experts(ops, *args))
    checkpoint = quantize(GRANITE, tmp_path / "checkpoint")
    with LLM(build(checkpoint, tmp_path / "engine").folder, device="cpu") as llm:
        # One tipped router can make most of a window's KL, so it takes several windows to judge.
        texts = [TEXT, *sorted(topics.values(), key=len)[-7:]]
        windows = [llm.tokenizer.encode(text)[:512] for text in texts]
        ours = [llm.logits(tokens) for tokens in windows]
        choices = [torch.tensor(own.values.reshape(-1, own.width)[:512]).topk(8).indices for own in routers]
    source = reference_model(GRANITE)
    exact = [reference_logits(source, tokens) for tokens in windows]
    source = reference_model(GRANITE, checkpoint)
    theirs = [reference_logits(source, tokens) for tokens in windows]
    shutil.rmtree(tmp_path)

    def route_as_we_did(chosen, router, inputs, outputs):
        return outputs[0], outputs[0].gather(1, chosen).softmax(-1), chosen

    for layer, chosen in zip(source.model.layers, choices, strict=True):
        layer.block_sparse_moe.router.register_forward_hook(partial(route_as_we_did, chosen))
    same_routes = mean_kl(reference_logits(source, windows[-1]), ours[-1])
    of_format, of_runtime = (np.mean([*map(mean_kl, *pair)]) for pair in ((exact, theirs), (theirs, ours)))
    print(f"\nKL of INT8: {of_format:.1e}. Of the runtime: {of_runtime:.1e}, or {same_routes:.1e} on the same routes")
    assert of_runtime <= of_format / 4 and same_routes <= 1e-4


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
