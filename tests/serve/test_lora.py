"""Requests that choose their adapters, through both servers."""

import json
import platform
import shutil
import sys

import openai
import pytest

from support.adapters import save_adapter
from support.servers import HOST, openai_server, triton_server
from support.tiny_chat import save_chat_model
from trtkit import LLM, SamplingParams, TrtkitError
from trtkit.serve import export_triton

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:deprecated")

NAMES = ["sql", '../a "b"']  # a name is only ever text
MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    return {name: tmp_path_factory.mktemp("adapter") for name in NAMES}


@pytest.fixture(scope="module")
def llm(loras, tmp_path_factory):
    model = save_chat_model(tmp_path_factory.mktemp("chat"))
    for seed, folder in enumerate(loras.values()):
        save_adapter(model, folder, seed=seed)
    with LLM(model, quant="none", loras=loras, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module")
def texts(llm):
    texts = {name: llm.generate("Hello", GREEDY, lora=name)[0].outputs[0].text for name in (None, *NAMES)}
    assert len(set(texts.values())) == 3
    return texts


def test_the_model_field_chooses(llm, loras, texts):
    options = [f"--lora={name}={folder}" for name, folder in loras.items()]
    with openai_server(llm.folder, "--name=base", "--threads=1", *options) as server:
        client = openai.OpenAI(base_url=f"http://{HOST}:{server.ports['http']}/v1", api_key="none", max_retries=0)
        assert [model.id for model in client.models.list()] == ["base", *NAMES]
        for name, text in texts.items():
            asked = {"model": name or "base", "temperature": 0, "max_tokens": 8}
            answer = client.completions.create(prompt="Hello", **asked)
            assert (answer.model, answer.choices[0].text) == (asked["model"], text)
            said = client.chat.completions.create(messages=MESSAGES, **asked).choices[0].message.content
            assert said == llm.chat(MESSAGES, GREEDY, lora=name)[0].outputs[0].text
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="sq", prompt="Hello")
        client.close()


@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or sys.version_info >= (3, 13),
    reason="There is no Triton server for this Python",
)
def test_a_repository_holds_its_adapters_and_lora_name_chooses(llm, loras, texts, tmp_path):
    copies = {name: shutil.copytree(folder, tmp_path / "copies" / folder.name) for name, folder in loras.items()}
    repository = export_triton(llm.folder, tmp_path / "models", loras=copies, threads=1).folder.rename(
        tmp_path / "moved"
    )
    shutil.rmtree(tmp_path / "copies")
    with triton_server(repository) as server:

        def ask(**inputs):
            status, text = server.ask("/v2/models/ensemble/generate", {"text_input": "Hello", "max_tokens": 8} | inputs)
            return json.loads(text)["text_output" if status == 200 else "error"]

        assert {name: ask(lora_name=name or "") for name in texts} == texts
        assert "no LoRA adapter named 'sq'" in ask(lora_name="sq")
        assert ask(lora_name="sql", guided_decoding_guide_type="regex", guided_decoding_guide="ab|ba") in ("ab", "ba")


def test_an_adapter_that_would_stop_the_server_is_not_exported(llm, tmp_path):
    save_adapter(save_chat_model(tmp_path / "model"), tmp_path / "adapter", use_dora=True)
    with pytest.raises(TrtkitError, match="DoRA"):
        export_triton(llm.folder, tmp_path / "models", loras={"a": tmp_path / "adapter"})
    assert not (tmp_path / "models").exists()
