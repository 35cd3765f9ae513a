"""Real TensorRT-LLM against the native backend, on one GPU and, where there are more, on two."""

import numpy as np
import pytest

from trtkit import LLM, SamplingParams, machine
from trtkit.build.trtllm.checks import machine_obstacle
from trtkit.convert import convert
from trtkit.model.recipe import Recipe
from trtkit.quantize import quantize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The river rises in the hills north of the town, and flows south for forty miles before it reaches the sea. " * 4
MAX_KL = 0.05  # 16-bit arithmetic against float32. A misplaced matrix gives several nats.
MAX_GAP = 0.5  # between the top two logits, where greedy replies part

pytestmark = [
    pytest.mark.real_models,
    pytest.mark.skipif(machine.trtllm() is None, reason="TensorRT-LLM is not installed"),
]


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@pytest.mark.parametrize(("quant", "pp"), [("none", 1), ("int8", 1), ("fp8", 1), ("fp8-w8a8", 1), ("int8", 2)])
def test_an_engine_agrees_with_the_native_backend(quant, pp, tmp_path):
    if obstacle := machine_obstacle(Recipe(quant), engines=False) or machine.gpu_shortage(pp):
        pytest.skip(obstacle)
    checkpoint = (
        convert(MODEL, tmp_path / "a") if quant == "none" else quantize(MODEL, tmp_path / "a", quant=quant, pp=pp)
    )
    greedy, limits = SamplingParams(temperature=0, max_tokens=32), {"max_batch_size": 4, "max_seq_len": 256}
    with LLM(checkpoint, backend="trtllm", logits=True, **limits) as llm:
        found, results = log_softmax(llm.logits(TEXT)), llm.generate([TEXT, "Once upon a time"], greedy)
        streamed = "".join(piece.outputs[0].text for piece in llm.generate("1, 2, 3, 4,", greedy, stream=True))

    with LLM(checkpoint, device="cpu", **limits) as native:
        expected = log_softmax(native.logits(TEXT))
        assert (np.exp(expected) * (expected - found)).sum(-1).mean() < MAX_KL
        assert streamed.startswith(" 5, 6, 7")
        for result in results:
            reply = result.outputs[0].token_ids
            logits = native.logits(result.prompt_token_ids + reply[:-1])[-len(reply) :]
            assert (logits.max(-1) - logits[range(len(reply)), reply]).max() < MAX_GAP
