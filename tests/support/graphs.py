"""What the tests of the ONNX graph and of TensorRT's plans share."""

import re

import numpy as np

from support.golden import save_golden_model
from support.tiny_models import TINY_MODELS, save_tiny_model
from trtkit import SamplingParams
from trtkit.build.tensorrt.log import open_library
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint

_REFUSED = ("mixtral", "moe", "deepseek")
COVERED = [name for name in TINY_MODELS if not any(word in name for word in _REFUSED) and "multimodal" not in name]
COVERED.append("chatglm")
LIMITS = {"max_batch_size": 4, "max_seq_len": 128, "max_num_tokens": 48}
_FORMATS = [("int8", "ffn", 1), ("fp8", "all", 2), ("int8", "all", 1)]


def tiny_checkpoint(name, folder):
    """The families take turns with the formats. Gemma 2 keeps only the soft cap that the graph has."""
    quant, layers, tp = _FORMATS[(COVERED.index(name) + 1) % len(_FORMATS)]
    settings = {"attn_logit_softcapping": None} if name == "gemma2" else {}
    model = (save_golden_model if name == "chatglm" else save_tiny_model)(name, folder / "model", **settings)
    return quantize(model, folder / "checkpoint", quant=quant, layers=layers, tp=tp)


def scheduled_logits(llm, prompts):
    """Each prompt's logits, all under way at once, in a pool whose pages are out of order and hold others' values."""
    rng = np.random.default_rng(0)
    for _ in range(2):
        earlier = [rng.integers(3, 200, length).tolist() for length in rng.integers(20, 70, 4)]
        llm.generate(earlier, [SamplingParams(max_tokens=count, ignore_eos=True) for count in (3, 1, 4, 2)])
    requests = [llm.engine.prepare(prompt, None) for prompt in prompts]
    for request in requests:
        llm.engine.add(request)
    while not all(request.finish_reason for request in requests):
        llm.engine.step()
    return [request.logits for request in requests]


def assert_fused(result, checkpoint):
    """Counts in the log of the build just made, without the code under test."""
    checkpoint, profiles = Checkpoint(checkpoint), len(result.profiles)
    lines = "\n".join(text for _, text in open_library("tensorrt_rtx").messages).splitlines()
    quantized = sum(map(checkpoint.manifest.recipe.covers, checkpoint.inventory.values()))
    dequantizing = [line for line in lines if "/DequantizeLinear" in line]
    assert len(dequantizing) == quantized * profiles
    assert all("/MatMul" in line and re.search("Datatype: (Int8|FP8|Int4)", line) for line in dequantizing)
    assert sum(bool(re.match(r"Name: _gem[mv]_mha", line)) for line in lines) == checkpoint.spec.layers * profiles
    assert not re.search(r"Constants: \[ { [^}]*Dimensions: \[\d\d+,\d\d+\][^}]*Datatype: Float", "\n".join(lines))
    assert {"QKV as one GEMM", "dequantize + GEMM", "attention as one kernel"} <= set(result.fusions)


def mean_kl(found, expected):
    found, expected = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True, dtype=np.float64) for x in (found, expected))
    return float((np.exp(expected) * (expected - found)).sum(-1).mean())
