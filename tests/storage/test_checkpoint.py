"""Checkpoints that earlier releases stored must go on opening. Add to `stored_checkpoints`, and never remake one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load, save_file

from support.checkpoints import whole_weights
from support.plain_ops import plain_logits
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.storage.checkpoint import Checkpoint

STORED = Path(__file__).parent / "stored_checkpoints"
# What transformers gives after the tokens 0 to 16, holding each checkpoint's dequantized weights.
LOGITS = json.loads((STORED / "logits.json").read_text())


@pytest.mark.parametrize("name", LOGITS)
def test_a_stored_checkpoint_opens_and_can_be_split_anew(name, tmp_path):
    for folder in (STORED / name, convert(STORED / name, tmp_path / "out", tp=4)):
        checkpoint = Checkpoint(folder)
        weights = whole_weights(checkpoint)
        np.testing.assert_allclose(plain_logits(checkpoint.spec, weights, range(17))[-1], LOGITS[name], atol=1e-4)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "v1-int8-tp2-ep2", tmp_path / "checkpoint")


def edit_manifest(folder, edit):
    fields = json.loads((folder / "trtkit.json").read_text())
    edit(fields)
    (folder / "trtkit.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda fields: fields.update(format_version=99), "format 99.*Upgrade trtkit"),
        (lambda fields: fields.update(kind="engine"), "is a trtkit engine"),
        (lambda fields: fields.pop("spec"), "trtkit.json is damaged"),
        (lambda fields: fields["details"].clear(), "trtkit.json is damaged"),
        (lambda fields: fields["spec"].update(hidden_size=32), "does not hold transformer.vocab_embedding.weight"),
        (lambda fields: fields["recipe"].update(quant="fp8"), r"qkv.weight as .*: it is int8 .* instead of float8"),
        (lambda fields: fields["recipe"].update(layers="ffn"), r"qkv.weight as .*: it is int8 .* instead of b?float"),
        (lambda fields: fields.update(dtype="float32"), r"embedding.weight as .* instead of float32"),
        (lambda fields: fields.update(dtype="int8"), "trtkit.json is damaged"),
    ],
)
def test_a_manifest_that_does_not_describe_the_files_is_refused(edit, message, folder):
    edit_manifest(folder, edit)
    with pytest.raises(TrtkitError, match=message):
        Checkpoint(folder)


def test_an_unfinished_copy_is_refused(folder):
    rank = folder / "rank1.safetensors"
    rank.write_bytes(rank.read_bytes()[:-64])
    with pytest.raises(TrtkitError, match=r"rank1\.safetensors is cut short"):
        Checkpoint(folder)
    rank.unlink()
    with pytest.raises(TrtkitError, match=r"rank1\.safetensors is missing"):
        Checkpoint(folder)


def test_codes_without_their_scales_are_refused(folder):
    rank = folder / "rank0.safetensors"
    save_file({name: x for name, x in load(rank.read_bytes()).items() if "lm_head.weights_scaling" not in name}, rank)
    edit_manifest(folder, lambda fields: fields["files"][rank.name].update(size=rank.stat().st_size))
    with pytest.raises(TrtkitError, match=r"does not hold lm_head\.weight"):
        Checkpoint(folder)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("rank1.safetensors", lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
        ("config.json", lambda data: data.replace(b'"norm_epsilon": 1e-0', b'"norm_epsilon": 2e-0')),
        ("trtkit.json", lambda data: data.replace(b'"norm_eps": 1e-0', b'"norm_eps": 2e-0')),
    ],
)
def test_a_change_of_one_character_is_noticed(name, edit, folder, tmp_path):
    file = convert(folder, tmp_path / "out") / name
    file.write_bytes(edit(file.read_bytes()))
    with pytest.raises(TrtkitError, match=f"{name} has changed"):
        Checkpoint(file.parent)


def test_windows_line_ends_and_a_byte_order_mark_are_no_change(folder, tmp_path):
    for file in convert(folder, tmp_path / "out").glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert Checkpoint(tmp_path / "out").spec == Checkpoint(folder).spec


def test_the_generation_config_may_be_edited(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 5]}')
    assert Checkpoint(folder).spec.family == "qwen2_moe"
