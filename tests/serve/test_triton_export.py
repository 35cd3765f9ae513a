"""What `export triton` writes. test_triton_server.py runs it."""

import json
import shlex
from pathlib import Path

import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig
from typer.testing import CliRunner

from support.tiny_chat import save_chat_model
from support.tiny_models import WINDOW, save_tiny_model
from support.tiny_tokenizers import save_tokenizer
from trtkit import LLM, TrtkitError
from trtkit.build import build
from trtkit.cli import app
from trtkit.convert import convert
from trtkit.export import export_hf
from trtkit.serve import export_triton, run_triton

API = json.loads((Path(__file__).parent / "stand_in/api.json").read_text())


def config_of(folder):
    return text_format.Parse((folder / "config.pbtxt").read_text(), ModelConfig())


def described(tensor):
    flags = {
        "optional": getattr(tensor, "optional", False),
        "allow_ragged_batch": getattr(tensor, "allow_ragged_batch", False),
        "reshape_to_scalar": tensor.HasField("reshape") and not tensor.reshape.shape,
    }
    return {"data_type": DataType.Name(tensor.data_type), "dims": tensor.dims} | {k: v for k, v in flags.items() if v}


def test_the_front_has_the_tensors_of_nvidias_ensemble(llm, tmp_path):
    config = config_of(export_triton(llm.folder, tmp_path / "models").folder / "ensemble")
    for kind, tensors, own in [
        ("inputs", config.input, {"ignore_eos", "add_special_tokens", "cache_salt", "lora_name"}),
        ("outputs", config.output, {"finish_reason"}),
    ]:
        for tensor in tensors:
            assert tensor.name in own or described(tensor) == API["ensemble"][kind][tensor.name]


def test_a_split_engine_with_windows(trtllm, tmp_path):
    trtllm.set_gpus(count=2)
    model = save_tokenizer(save_tiny_model("gemma2", tmp_path / "model"))
    engine = build(convert(model, tmp_path / "checkpoint", tp=2), tmp_path / "engine", backend="trtllm")
    repository = export_triton(engine.folder, tmp_path / "my models")

    config, known = config_of(repository.folder / "tensorrt_llm"), API["tensorrt_llm"]
    assert all(described(tensor) == known["inputs"][tensor.name] for tensor in config.input)
    assert all(described(tensor) == known["outputs"][tensor.name] for tensor in config.output)
    assert {name for name, tensor in known["inputs"].items() if "optional" not in tensor} <= {
        x.name for x in config.input
    }
    parameters = {name: entry.string_value for name, entry in config.parameters.items()}
    assert set(parameters) <= set(known["parameters"])
    assert (parameters["gpt_model_type"], parameters["exclude_input_in_output"]) == ("inflight_fused_batching", "true")
    assert parameters["max_attention_window_size"] == f"{WINDOW},{engine.limits.max_seq_len}"
    assert (repository.folder / Path(parameters["gpt_model_path"]).relative_to("/models") / "rank1.engine").exists()

    [words] = map(shlex.split, repository.start)
    assert f"{repository.folder}:/models:ro" in words
    assert (words.count("mpirun"), words.count("tritonserver")) == (1, 2)
    assert all(words[at + 1].startswith("127.0.0.1:") for at, word in enumerate(words) if word == "-p")
    with pytest.raises(TrtkitError, match="only NVIDIA's container"):
        run_triton(repository.folder)


def test_an_engine_of_another_release_needs_its_own_image(trtllm, tmp_path):
    trtllm.set_version("1.2.0")
    with pytest.raises(TrtkitError, match=r"1\.2\.0.*1\.2\.1.*--image"):
        export_triton(save_chat_model(tmp_path / "model"), tmp_path / "models", quant="none", backend="trtllm")


def test_a_folder_for_the_pytorch_backend_opens_as_the_front_opens_it(trtllm, tmp_path):
    trtllm.remove_engine_backend()
    exported = export_hf(save_chat_model(tmp_path / "model"), tmp_path / "exported", quant="none")
    repository = export_triton(exported, tmp_path / "models", image="example.org/triton:1.3")
    assert "example.org/triton:1.3" in repository.start[0]
    with LLM(repository.folder / "ensemble/1/engine") as llm:
        assert llm.backend == repository.backend == "trtllm-pytorch"


def test_the_command_prints_how_to_start_it(llm, tmp_path):
    words = ["export", "triton", str(llm.folder), "-o", str(tmp_path / "models"), "--name", "tiny", "--json"]
    printed = json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)
    assert [command.split()[:2] for command in printed["start"]] == [["docker", "build"], ["docker", "run"]]
    assert "/v2/models/tiny/generate" in printed["request"] and printed["recipe"] == "not quantized"
    assert "numba" in (tmp_path / "models/Dockerfile").read_text()
    with pytest.raises(TrtkitError, match="tiny/1/engine"):
        LLM(tmp_path / "models")


@pytest.mark.parametrize(
    "edited",
    ["ensemble/config.pbtxt", "ensemble/1/model.py", "ensemble/1/engine/weights.safetensors", "ensemble/trtkit.json"],
)
def test_an_export_is_replaced_only_while_nobody_has_edited_it(llm, tmp_path, edited):
    folder = export_triton(llm.folder, tmp_path / "models").folder
    (folder / "ensemble/1/__pycache__").mkdir()
    (folder / "ensemble/1/__pycache__/model.cpython-311.pyc").touch()  # as Triton leaves it
    export_triton(llm.folder, folder)
    with (folder / edited).open("a") as file:
        file.write("# mine\n")
    with pytest.raises(TrtkitError, match=edited):
        export_triton(llm.folder, folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"name": "../up"}, "cannot name"),
        ({"name": 'a" b'}, "cannot name"),
        ({"name": "tensorrt_llm"}, "something else"),
        ({"image": "a\nRUN b"}, "container image"),
        ({"device": "tpu"}, "Unknown device"),
        ({"max_batch_size": 9}, "built for"),
    ],
)
def test_bad_options_write_nothing(llm, tmp_path, options, cause):
    with pytest.raises(TrtkitError, match=cause):
        export_triton(llm.folder, tmp_path / "models", **options)
    assert not any(tmp_path.iterdir())


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(TrtkitError, match="no tokenizer"):
        export_triton(save_tiny_model("llama", tmp_path / "model"), tmp_path / "models", quant="none")
