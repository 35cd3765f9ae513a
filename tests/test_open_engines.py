"""An engine that is open goes on as it was, whatever then happens to its folder."""

import shutil

import numpy as np
import psutil
import pytest

from support.tiny_chat import save_chat_model
from support.tiny_models import TOKENS, edit_tensors, save_tiny_model
from trtkit import LLM, SamplingParams, TrtkitError, memory
from trtkit.build import build
from trtkit.export import export_onnx
from trtkit.housekeeping import clean_cache
from trtkit.storage.engine_folder import EngineFolder

LIMITS = {"max_seq_len": 128, "max_batch_size": 2}
MAKERS = {
    "native": lambda model, output: build(model, output, backend="native", **LIMITS).folder,
    "onnx": lambda model, output: export_onnx(model, output, quant="none", **LIMITS),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two of the same shape, with other weights and another template."""
    first, second = (save_chat_model(tmp_path_factory.mktemp(name)) for name in ("first", "second"))
    with edit_tensors(second) as tensors:
        tensors |= {name: -tensor for name, tensor in tensors.items() if "mlp" in name}
    (second / "chat_template.jinja").write_text("{{ messages[0].content }} and so on")
    return first, second


@pytest.fixture(scope="module", params=MAKERS)
def made(request, models, tmp_path_factory):
    make = MAKERS[request.param]
    first, second = (make(model, tmp_path_factory.mktemp("engine")) for model in models)
    with LLM(first, device="cpu") as llm:
        return make, first, second, behaviour(llm)


def behaviour(llm):
    [chat] = llm.chat([{"role": "user", "content": "Hello"}], SamplingParams(temperature=0, max_tokens=8))
    return chat.prompt_token_ids, chat.outputs[0].text, llm.logits(TOKENS).tobytes()


@pytest.mark.parametrize("event", ["copied over", "emptied", "built again", "removed"])
def test_an_engine_goes_on_as_it_was_opened(event, made, models, tmp_path):
    make, first, second, expected = made
    folder = shutil.copytree(first, tmp_path / "engine")
    with LLM(folder, device="cpu") as llm:
        if event == "copied over":
            shutil.copytree(second, folder, dirs_exist_ok=True)
        elif event == "emptied":
            for file in folder.iterdir():
                file.write_bytes(b"")
        elif event == "built again":
            make(models[1], folder)
        else:
            shutil.rmtree(folder)
        assert behaviour(llm) == expected


def test_cleaning_the_cache_spares_a_running_model(models, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path))
    with LLM(models[0], quant="none", device="cpu") as llm:
        expected = behaviour(llm)
    with LLM(models[0], quant="none", device="cpu") as llm:
        clean_cache()
        assert not llm.folder.exists() and behaviour(llm) == expected


def test_weights_are_in_memory_once(tmp_path):
    model = save_tiny_model("llama", tmp_path / "model", vocab_size=2**16)
    stored, process = EngineFolder(build(model, tmp_path / "engine", backend="native").folder), psutil.Process()
    before = process.memory_info().rss
    assert all(weight.values.any() for weight in stored.weights.values())
    assert process.memory_info().rss - before < 1.4 * stored.manifest.files["weights.safetensors"]["size"]


def test_weights_too_large_for_memory_are_copied_to_disk(models, tmp_path, monkeypatch):
    folder = MAKERS["native"](models[0], tmp_path / "engine")
    expected = EngineFolder(folder).weights
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))

    weights = EngineFolder(folder).weights

    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 0))
        with pytest.raises(TrtkitError, match=r"more than fits in memory.*TRTKIT_HOME"):
            _ = EngineFolder(folder).weights
    (folder / "weights.safetensors").write_bytes(b"")
    assert all(np.array_equal(weights[name].values, weight.values) for name, weight in expected.items())
    assert not list((tmp_path / "home").iterdir())
