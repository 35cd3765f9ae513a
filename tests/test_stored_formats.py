"""What earlier releases stored must go on opening. Add to `data`, and never remake what is there.

They come from tiny random models. Beside each are its logits after the tokens 0 to 19: from float32 transformers
with the stored weights or, for the calibrated checkpoint, from the float64 operations of the release that wrote it.
Split checkpoints, the native engine, the ONNX graph and the Triton repository are opened beside their own code's tests.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from support import quantized_sources
from support.checkpoints import whole_weight
from support.plain_ops import plain_logits
from trtkit import LLM
from trtkit.build import build
from trtkit.convert.model import open_model
from trtkit.convert.module_tree.paged import PagedNetwork
from trtkit.errors import TrtkitError
from trtkit.model.families import describe
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.manifest import FORMAT_VERSION, read_fields, read_manifest
from trtkit.storage.output import check_output
from trtkit.storage.source import locate
from trtkit.storage.stored_files import files_in, has_changed, has_checksum, is_binary

DATA = Path(__file__).parent / "data"
TOKENS = list(range(20))
FOLDERS = sorted(manifest.parent for manifest in DATA.rglob("trtkit.json"))


def errors(logits, name):
    """For each position, as a share of the stored logits' size."""
    expected = np.load(DATA / f"{name}.npy")
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


def logits_of(folder, **options):
    with LLM(folder, **options) as llm:
        return llm.logits(TOKENS)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.name)
def test_each_is_as_it_was_written(folder):
    records = read_fields(folder, unedited=True)["files"]
    assert sorted(records) == files_in(folder)
    assert all(has_checksum(record) and not has_changed(folder / name, record) for name, record in records.items())


@pytest.mark.parametrize("folder", [x for x in FOLDERS if "repository" not in x.name], ids=lambda path: path.name)
def test_each_is_known_as_an_earlier_output_until_its_weights_change(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "out")
    check_output(copy)
    weights = max(filter(is_binary, copy.iterdir()), key=lambda file: file.stat().st_size)
    weights.write_bytes(weights.read_bytes()[:-8] + b"my edit!")
    with pytest.raises(TrtkitError, match=f"holds {weights.name}"):
        check_output(copy)


def test_the_adapter_of_format_1_is_still_named(tmp_path):
    path = shutil.copytree(DATA / "float_checkpoint_format_1", tmp_path / "out") / "trtkit.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora": "owner/adapter"}))
    assert read_manifest(path.parent).adapters == ["owner/adapter"]


@pytest.mark.parametrize(
    "name", ["float_checkpoint_format_1", "float_checkpoint_format_2", "repository_format_2/writer/1/engine"]
)
def test_float_weights_and_their_tokenizer(name):
    with LLM(DATA / name, device="cpu") as llm:
        logits = llm.logits(" ".join(f"w{token}" for token in TOKENS))
    assert errors(logits, "float_checkpoint_format_1").max() < 1e-3


@pytest.mark.parametrize(
    "name", ["windows_checkpoint_format_1", "mla_checkpoint_format_1", "mixed_checkpoint_format_3"]
)
def test_layers_that_differ(name):
    manifest = read_manifest(DATA / name)
    assert manifest.spec.overrides and manifest.spec == describe(manifest.source_config, name).spec
    assert errors(logits_of(DATA / name, device="cpu"), name).max() < 1e-3


def test_a_tuned_checkpoint_with_calibrated_scales(tmp_path):
    name = "calibrated_checkpoint_format_1"
    checkpoint = Checkpoint(DATA / name)
    recipe, weights = (
        checkpoint.manifest.recipe,
        {name: whole_weight(checkpoint, name) for name in checkpoint.inventory},
    )
    assert recipe.tuned and len(recipe.kv_cache.scales) == 2 and len(checkpoint.input_scales) == 6
    assert errors(plain_logits(checkpoint.spec, weights, TOKENS, kv_format=recipe.kv_cache), name).max() < 1e-6

    engine = build(checkpoint.folder, tmp_path / "out", backend="native").folder
    assert json.loads((engine / "trtkit.json").read_text())["format_version"] == FORMAT_VERSION
    # The kernels' own rounding tips a few activations to the next 8-bit code. Quantizing moves every row by over 0.02.
    found = errors(logits_of(engine, device="cpu"), name)
    assert found.max() < 0.015 and np.count_nonzero(found > 1e-3) <= 6


def test_a_checkpoint_without_a_family():
    """It holds the codes of a file of ModelOpt's, and so has that file's logits."""
    expected = quantized_sources.expected("modelopt_nvfp4_stacks")["logits"].squeeze()
    network = PagedNetwork(open_model(locate(DATA / "tree_checkpoint_format_3")).tree_weights()).network
    with torch.no_grad():
        logits = network(input_ids=torch.tensor([quantized_sources.TOKENS])).logits[0]
    np.testing.assert_allclose(logits, expected, rtol=0, atol=0.02 * expected.std())


def test_an_export_for_the_pytorch_backend(trtllm, monkeypatch):
    monkeypatch.setattr("tensorrt_llm.exported.INT8_TILE", 32)  # this model is smaller than the real loader's tiles
    name = "hf_export_format_1"
    assert errors(logits_of(DATA / name, logits=True), name).max() < 1e-4
