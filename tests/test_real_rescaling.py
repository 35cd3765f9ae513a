"""Real models keep the fast mode, and a rescaled one keeps its accuracy."""

import shutil

import pytest

from support.cpu_steps import mean_kl
from support.real_text import TEXT
from support.tiny_models import edit_tensors, reference_logits, reference_model
from trtkit import LLM
from trtkit.build import build
from trtkit.convert import convert
from trtkit.kernels.cpu import Precision
from trtkit.kernels.cpu.gemm import formats
from trtkit.kernels.cpu.jit.target import HostCpu
from trtkit.model.kv_format import KvFormat
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.source import locate

pytestmark = pytest.mark.real_models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize("model", [SMOL, "openai-community/gpt2"])
def test_a_trained_model_keeps_integers_and_the_cache_that_was_asked_for(model, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "host", lambda: HostCpu("x86_64", "haswell", "+avx2"))
    engine = EngineFolder(build(convert(model, tmp_path / "checkpoint"), tmp_path / "engine").folder)
    for asked, dtype in ("auto", "int16"), ("int8", "int8"), ("fp8", "fp8"):
        precision = Precision(engine.spec, engine.weights, KvFormat(asked))
        assert all(mode.microkernel.takes_codes for mode in precision.gemms.values())
        assert all(cache.held.dtype == dtype and cache.held.key_factors is None for cache in precision.caches)
    shutil.rmtree(tmp_path)


def test_three_norm_channels_times_4096(tmp_path):
    source, channels = shutil.copytree(locate(SMOL).folder, tmp_path / "model"), [5, 100, 300]
    readers = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
    with edit_tensors(source) as tensors:
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[channels] *= 4096
            elif name.split(".")[-2] in readers:
                tensor[:, channels] /= 4096
    with LLM(build(convert(source, tmp_path / "checkpoint"), tmp_path / "engine").folder, device="cpu") as llm:
        tokens = llm.tokenizer.encode(TEXT)[:128]
        found = llm.logits(tokens)
    shutil.rmtree(tmp_path)
    assert mean_kl(reference_logits(reference_model(SMOL), tokens), found) <= 1e-4
