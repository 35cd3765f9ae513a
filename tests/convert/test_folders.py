"""Model folders as people really have them."""

import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from support.tiny_models import (
    TOKENS,
    assert_matches,
    edit_config,
    edit_tensors,
    reference_model,
    save_tiny_model,
    stored_weights,
    tiny_model,
)
from trtkit.convert import convert, pickles
from trtkit.errors import TrtkitError
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint

UP = "model.layers.1.mlp.up_proj.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"


@pytest.fixture
def source(tmp_path):
    return save_tiny_model("llama", tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "sharded", max_shard_size="200KB")
    return tmp_path / "sharded"


def assert_refused(source, message, **options):
    before = sorted(source.parent.rglob("*"))
    for stage in (convert, quantize):
        with pytest.raises(TrtkitError, match=message):
            stage(source, source.parent / "out", **options)
    assert sorted(source.parent.rglob("*")) == before


def as_pickles(source, **options):
    """Replaces the safetensors file with two indexed .bin shards."""
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    (source / "model.safetensors").unlink()
    index = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(tensors)}
    for file in set(index.values()):
        torch.save({name: tensors[name] for name in tensors if index[name] == file}, source / file, **options)
    (source / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": index}))


class Touches:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("quant", ["none", "int8", "fp8"])
@pytest.mark.parametrize("layers", ["ffn", "all"])
def test_tied_embeddings_without_a_head_tensor(quant, layers, tp, tmp_path):
    source, output = save_tiny_model("llama", tmp_path / "model", tie_word_embeddings=True), tmp_path / "out"
    assert "lm_head.weight" not in load_file(source / "model.safetensors")

    convert(source, output, tp=tp) if quant == "none" else quantize(source, output, quant=quant, layers=layers, tp=tp)

    assert "lm_head.weight" in load_file(output / "rank0.safetensors")
    assert Checkpoint(output).spec.tied_head == (quant == "none" or layers == "ffn")
    assert_matches(output, reference_model(source, None if quant == "none" else output))


@pytest.mark.parametrize("kept", [("model.embed_tokens.weight", "lm_head.weight"), ("lm_head.weight",)])
def test_a_tied_matrix_may_be_saved_under_either_name_or_both(kept, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model", tie_word_embeddings=True)
    reference = reference_model(source)
    with edit_tensors(source) as tensors:
        table = tensors.pop("model.embed_tokens.weight")
        tensors |= {name: table.clone() for name in kept}

    assert Checkpoint(convert(source, tmp_path / "out")).spec.tied_head
    assert_matches(tmp_path / "out", reference)


def test_a_head_that_differs_is_used_though_the_config_says_tied(source, tmp_path):
    reference = reference_model(source)
    edit_config(source, tie_word_embeddings=True)

    assert not Checkpoint(convert(source, tmp_path / "out")).spec.tied_head
    assert_matches(tmp_path / "out", reference)


@pytest.mark.parametrize("name", ["lm_head.weight", UP])
def test_a_missing_tensor_is_named(name, source):
    with edit_tensors(source) as tensors:
        del tensors[name]
    assert_refused(source, f"lacks the tensor {name}")


def test_tensors_that_the_config_has_no_place_for_are_refused(source):
    edit_config(source, num_hidden_layers=1)
    assert_refused(source, r"has model\.layers\.1\..* and 8 more")


def test_a_shape_that_contradicts_the_config_is_refused(source):
    edit_config(source, vocab_size=201)
    assert_refused(source, r"embed_tokens.weight has shape \[200, 128\].*\[201, 128\]")


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_theta": 500, "rope_scaling": {"rope_type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {
            "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
            "rope_scaling": {"type": "linear", "factor": 4},
        },
    ],
)
def test_every_spelling_of_rope_survives_convert_and_quantize(spelling, tmp_path):
    scaling = {"rope_type": "linear", "factor": 4.0}
    original = save_tiny_model("llama", tmp_path / "original", rope_theta=500.0, rope_scaling=scaling)
    source = save_tiny_model("llama", tmp_path / "model")
    edit_config(source, remove=["rope_theta", "rope_scaling", "rope_parameters"], **spelling)

    converted = convert(source, tmp_path / "float")
    quantized = quantize(converted, tmp_path / "int8")

    for checkpoint in (converted, quantized):
        assert_matches(checkpoint, reference_model(original, checkpoint), TOKENS * 4)
        config = json.loads((checkpoint / "config.json").read_text())
        assert (config["rotary_base"], config["rotary_scaling"]) == (500, {"type": "linear", "factor": 4})


def test_only_indexed_shards_are_read(sharded, source, tmp_path):
    (sharded / "consolidated.safetensors").write_bytes(b"not a tensor file")
    assert stored_weights(convert(sharded, tmp_path / "a")) == stored_weights(convert(source, tmp_path / "b"))


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_bin_shards_are_read_and_training_arguments_are_not(name, zipped, tmp_path, monkeypatch):
    monkeypatch.setattr(pickles, "_RESIDENT_BYTES", 100_000)
    source = save_tiny_model(name, tmp_path / "model")
    expected = stored_weights(convert(source, tmp_path / "expected"))
    as_pickles(source, _use_new_zipfile_serialization=zipped)
    (source / "training_args.bin").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))

    assert stored_weights(convert(source, tmp_path / "out")) == expected
    assert not (tmp_path / "ran").exists()


def test_a_bin_shard_that_holds_code_is_refused_unrun(source):
    as_pickles(source)
    torch.save({UP: Touches(source / "ran")}, source / "pytorch_model-1.bin")
    assert_refused(source, "pytorch_model-1.bin .*never runs pickled code")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: LFS_POINTER, "is a Git LFS pointer"),
        (lambda data: data[:-1], "is cut short"),
        (lambda data: data[:20], "is cut short"),
        (lambda data: b"", "is cut short"),
        (lambda data: data[:10] + b"\xff" * 20 + data[30:], "has a damaged header"),
        (lambda data: b"<!DOCTYPE html><title>Not found</title>", "has a damaged header"),
        (None, "is missing"),
    ],
)
def test_a_damaged_shard_is_named(damage, message, sharded):
    shard = sorted(sharded.glob("*.safetensors"))[1]
    shard.write_bytes(damage(shard.read_bytes())) if damage else shard.unlink()
    assert_refused(sharded, f"{shard.name} {message}")


@pytest.mark.parametrize("damage", [lambda data: LFS_POINTER, lambda data: data[: len(data) // 2]])
def test_a_damaged_bin_shard_is_named(damage, source):
    as_pickles(source)
    shard = source / "pytorch_model-1.bin"
    shard.write_bytes(damage(shard.read_bytes()))
    assert_refused(source, f"{shard.name} is (a Git LFS pointer|damaged)")


def test_an_index_cannot_point_outside_its_folder(sharded, source):
    (sharded / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../model/model.safetensors"}}')
    assert_refused(sharded, "names files in its own folder")


def test_a_folder_without_weights_is_refused(source):
    (source / "model.safetensors").unlink()
    assert_refused(source, "has no weights")


@pytest.mark.parametrize("method", ["bitsandbytes", "hqq", "quanto"])
def test_a_source_in_an_unknown_quantized_format_is_refused(method, source):
    edit_config(source, quantization_config={"quant_method": method})
    assert_refused(source, f"already quantized \\({method}")


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.float8_e4m3fn])
def test_codes_are_never_read_as_weights(dtype, source):
    with edit_tensors(source) as tensors:
        tensors[UP] = tensors[UP].to(dtype)
    assert_refused(source, f"{UP} .* is not float32, float16 or bfloat16")


def test_no_code_from_the_model_runs(source, tmp_path, capsys):
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (source / "tokenizer.model").write_bytes(b"for the custom class")
    tokenizer = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (source / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    edit_config(source, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})

    output = convert(source, tmp_path / "out")

    assert not (tmp_path / "ran").exists() and not (output / "custom.py").exists()
    assert "only token ids" in capsys.readouterr().err
    edit_config(source, architectures=["CustomForCausalLM"])
    assert_refused(source, "needs its own code, which trtkit never runs")


def test_weights_beyond_float16_are_named(source, tmp_path):
    name = "model.layers.1.self_attn.v_proj.weight"
    with edit_tensors(source) as tensors:
        tensors[name][3, 5] = -1e6
    assert_refused(source, f"{name} holds 999424, which is beyond the range of float16", dtype="float16")
    assert Checkpoint(convert(source, tmp_path / "out")).manifest.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("saved", "asked", "stored"),
    [
        (torch.float32, "auto", torch.float16),
        (torch.float16, "auto", torch.float16),
        (torch.float32, "bfloat16", torch.bfloat16),
        (torch.bfloat16, "float16", torch.float16),
        (torch.bfloat16, "float32", torch.float32),
    ],
)
def test_casts_round_as_torch_does(saved, asked, stored, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model", saved)
    with edit_tensors(source) as tensors:
        tensors[UP] /= 3
    found = load_file(convert(source, tmp_path / "out", dtype=asked) / "rank0.safetensors")
    assert {tensor.dtype for tensor in found.values()} == {stored}
    assert torch.equal(found["transformer.layers.1.mlp.gate.weight"], tensors[UP].to(stored))


def test_a_base_model_saved_without_its_prefix_and_with_masks(tmp_path):
    source = save_tiny_model("gpt2", tmp_path / "model")
    expected = stored_weights(convert(source, tmp_path / "expected"))
    with edit_tensors(source) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool)
    assert stored_weights(convert(source, tmp_path / "out")) == expected


@pytest.mark.parametrize("name", ["falcon_grouped", "gpt2", "deepseek_v3", "granitemoe"])
@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_the_block_size_changes_nothing(name, quant, tmp_path, monkeypatch):
    source = save_tiny_model(name, tmp_path / "model")
    whole = quantize(source, tmp_path / "whole", quant=quant, layers="all", tp=2)
    monkeypatch.setattr("trtkit.model.row_runs.RUN_ELEMENTS", 21 * 128)  # leaves runs of one row
    blocks = quantize(source, tmp_path / "blocks", quant=quant, layers="all", tp=2)
    for file in ("rank0.safetensors", "rank1.safetensors"):
        assert (blocks / file).read_bytes() == (whole / file).read_bytes()


@pytest.mark.parametrize(("generation", "expected"), [(None, 2), ({"top_k": 5}, 2), ({"eos_token_id": [7, 9]}, [7, 9])])
def test_the_end_tokens_travel_with_the_checkpoint(generation, expected, source, tmp_path):
    path = source / "generation_config.json"
    path.write_text(json.dumps(generation)) if generation else path.unlink()
    output = quantize(convert(source, tmp_path / "float"), tmp_path / "int8")
    assert json.loads((output / path.name).read_text())["eos_token_id"] == expected


def test_a_tokenizer_in_the_older_form_gains_a_tokenizer_json(tmp_path):
    source, text = save_tiny_model("gpt2", tmp_path / "model"), "the cat sat on the mat"
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["<|endoftext|>"], show_progress=False))
    trained.model.save(str(source))

    made = Tokenizer.from_file(str(convert(source, tmp_path / "out") / "tokenizer.json"))

    assert made.encode(text).ids == transformers.AutoTokenizer.from_pretrained(source).encode(text)


def test_a_config_saved_by_a_windows_editor(source, tmp_path):
    expected = Checkpoint(convert(source, tmp_path / "expected")).spec
    path = source / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert Checkpoint(convert(source, tmp_path / "out")).spec == expected


def test_yarn_settings_that_only_vllm_reads_are_ignored_as_in_transformers(source, tmp_path):
    only_for_vllm = {"attn_factor": 0.5, "extrapolation_factor": 0.5, "apply_yarn_scaling": False}
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128} | only_for_vllm
    edit_config(source, remove=["rope_parameters"], rope_theta=10000.0, rope_scaling=scaling)
    assert_matches(convert(source, tmp_path / "checkpoint"), reference_model(source))


def test_tensorrt_llm_is_told_the_original_length_that_yarn_left_implicit(source, tmp_path):
    edit_config(source, rope_scaling={"rope_type": "yarn", "factor": 2})
    config = json.loads((convert(source, tmp_path / "out") / "config.json").read_text())
    assert config["rotary_scaling"] == {"type": "yarn", "factor": 2, "original_max_position_embeddings": 512}
