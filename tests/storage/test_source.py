import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

from support.tiny_chat import save_chat_model
from trtkit import LLM
from trtkit.errors import TrtkitError
from trtkit.storage.source import locate

LLAMA = json.dumps(
    {
        "model_type": "llama", "vocab_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
        "intermediate_size": 8,
    }
)  # fmt: skip


class Hub:
    """Stands in for the three calls that reach the hub or its cache."""

    def __init__(self, cache):
        self.cache, self.commit, self.cached_commit = cache, "a" * 40, None
        self.files, self.downloads = {"config.json": LLAMA, "model.safetensors": ""}, []
        self.info_error = self.download_error = None
        self.passing_errors = []

    def model_info(self, repository, revision, timeout):
        if self.passing_errors:
            raise self.passing_errors.pop()
        if self.info_error:
            raise self.info_error
        return SimpleNamespace(sha=self.commit, siblings=[SimpleNamespace(rfilename=name) for name in self.files])

    def try_to_load_from_cache(self, repository, name, revision):
        return self.cached_commit and str(self.cache / self.cached_commit / name)

    def hf_hub_download(self, repository, name, revision):
        if self.download_error:
            raise self.download_error
        if revision != self.commit:
            self.cached_commit = self.commit
        path = self.cache / self.commit / name
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_text(self.files[name])
        self.downloads.append(name)
        return str(path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    for name in ("model_info", "try_to_load_from_cache", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def http_error(kind):
    """Its constructor differs between releases."""
    return kind.__new__(kind)


def test_only_the_needed_files_are_downloaded_and_only_once(hub):
    index = json.dumps({"weight_map": {"a": "part-1.safetensors", "b": "part-2.safetensors"}})
    needed = {"config.json": LLAMA, "model.safetensors.index.json": index}
    needed |= dict.fromkeys(["part-1.safetensors", "part-2.safetensors", "tokenizer.json"], "")
    needed |= dict.fromkeys(
        ["additional_chat_templates/tool_use.jinja", "adapter_config.json", "adapter_model.bin"], ""
    )
    hub.files = needed | dict.fromkeys(
        ["pytorch_model.bin", "consolidated.safetensors", "own.py", "original/tokenizer.model"], ""
    )

    assert locate("owner/name") == locate("owner/name")
    assert sorted(hub.downloads) == sorted(needed)


def test_without_weights_only_the_config_is_downloaded(hub):
    assert locate("owner/name@v2", weights=False).name == "owner/name"
    assert hub.downloads == ["config.json"]


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = '{"model_type": "unheard_of"}'
    with pytest.raises(TrtkitError, match="has no unheard_of model"):
        locate("owner/name")
    assert "model.safetensors" not in hub.downloads


def test_a_new_commit_changes_the_fingerprint_and_the_cache_serves_offline(hub):
    first = locate("owner/name")
    hub.commit = "b" * 40
    second = locate("owner/name")
    hub.info_error = hub.download_error = ConnectionError("offline")

    assert first.fingerprint != second.fingerprint and second.revision == hub.commit
    assert locate("owner/name") == second


def test_offline_without_the_files(hub):
    hub.info_error = ConnectionError("no route")
    with pytest.raises(TrtkitError, match=r"could not be fetched.*no route"):
        locate("owner/name")
    hub.cached_commit = hub.commit
    hub.hf_hub_download("owner/name", "config.json", None)
    with pytest.raises(TrtkitError, match="not in its local cache"):
        locate("owner/name")


def test_an_engine_made_offline_without_a_tokenizer_is_completed(hub, tmp_path, capsys):
    model = save_chat_model(tmp_path / "model")
    hub.files = {path.name: path.read_text() for path in model.glob("*.json")} | {"model.safetensors": ""}
    hub.hf_hub_download("owner/name", "config.json", None)
    shutil.copy(model / "model.safetensors", tmp_path / hub.commit)
    hub.info_error = ConnectionError("offline")
    with LLM("owner/name", quant="none", device="cpu") as llm:
        assert llm.tokenizer is None and "no tokenizer of owner/name is cached" in capsys.readouterr().err

    hub.info_error = None
    with LLM("owner/name", quant="none", device="cpu") as llm:
        assert llm.tokenizer.has_chat_template


class ReadTimeout(Exception):
    """The name is the same in requests and in httpx."""


def test_a_busy_hub_is_asked_again_only_for_what_the_cache_lacks(hub, monkeypatch):
    monkeypatch.setattr("trtkit.storage.hub._PAUSES_SECONDS", (0, 0))
    busy = OSError()
    busy.response = SimpleNamespace(status_code=429)
    hub.hf_hub_download("owner/name", "config.json", None)
    hub.files["tokenizer.json"], hub.passing_errors = "", [busy, ReadTimeout()]
    source = locate("owner/name")
    assert (source.folder / "tokenizer.json").exists()

    hub.passing_errors = [busy, busy]
    assert locate("owner/name") == source and hub.passing_errors == [busy]


def test_a_gated_model_says_how_to_get_access(hub):
    hub.download_error = http_error(errors.GatedRepoError)
    with pytest.raises(TrtkitError, match=r"gated model\. Accept its terms.*hf auth login"):
        locate("owner/name")


def test_a_name_that_is_neither_a_folder_nor_on_the_hub(hub):
    hub.info_error = http_error(errors.RepositoryNotFoundError)
    with pytest.raises(TrtkitError, match="no folder 'models/lama', and no such model"):
        locate("models/lama")


@pytest.mark.parametrize("name", ["", "./absent", "/absent/model", "a/b/c", "two words", "x" * 5000 + "/"])
def test_a_wrong_path_never_reaches_the_hub(name, hub):
    with pytest.raises(TrtkitError, match=r"There is no folder|Cannot read"):
        locate(name)
    assert not hub.downloads


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "is a PEFT adapter.*--lora"),
        (["model-q4.gguf", "config.json"], "is in GGUF"),
        (["config.json", "rank0.safetensors"], "holds TensorRT-LLM rank files"),
        (["config.json", "zero_to_fp32.py"], "DeepSpeed training state"),
        (["config.json", "__0_0.distcp"], "FSDP training state"),
        (["README.md"], "has no config.json"),
    ],
)
def test_other_kinds_of_folder_are_named(files, message, hub, tmp_path):
    hub.files = dict.fromkeys(files, "{}")
    for name in files:
        (tmp_path / name).write_text("{}")
    for model in (tmp_path, "owner/name"):
        with pytest.raises(TrtkitError, match=message):
            locate(model)


@pytest.mark.parametrize(("name", "message"), [("model.gguf", "is in GGUF"), ("model.safetensors", "Give the folder")])
def test_a_file_is_not_a_model(name, message, tmp_path):
    (tmp_path / name).touch()
    with pytest.raises(TrtkitError, match=message):
        locate(tmp_path / name)


def test_a_folders_fingerprint_follows_its_files(tmp_path):
    (tmp_path / "config.json").write_text(LLAMA)
    source = locate(tmp_path)
    first = source.fingerprint
    assert locate(str(tmp_path)).fingerprint == first
    os.utime(tmp_path / "config.json", (0, 0))
    assert (second := source.fingerprint) != first
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").touch()
    assert source.fingerprint != second


def test_reading_and_converting_import_no_heavy_library():
    script = "import sys, trtkit.quantize, trtkit.inspection; print(*sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    modules = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert not {"torch", "transformers", "modelopt", "huggingface_hub"} & set(modules)
