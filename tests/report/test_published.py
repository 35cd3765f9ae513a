"""Reports on other tools' quantized models. Each source is what that tool's files dequantize to, or close to it."""

import re
import shutil

import pytest
import torch

from support.quantized_sources import copy_source
from support.tiny_models import edit_tensors, save_tiny_model
from trtkit.convert.hf_layout.writer import write_hf_folder
from trtkit.convert.model import open_model
from trtkit.errors import TrtkitError
from trtkit.export import export_hf
from trtkit.report import report
from trtkit.report.plain_text import summary
from trtkit.storage.source import locate

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"windows": 2, "window_len": 32}


def as_published(folder):
    (folder / "trtkit.json").unlink()
    return folder


def dequantized_copy(theirs, folder):
    model = open_model(locate(theirs)).dequantized()
    write_hf_folder(model, folder, model.manifest, source=theirs)
    return as_published(folder)


def published(source, folder, quant):
    return as_published(export_hf(source, folder, quant=quant, format="compressed-tensors"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_tiny_model("llama", tmp_path_factory.mktemp("source") / "model", num_hidden_layers=4)


@pytest.mark.parametrize("name", ["gptq_actorder", "ct_w4a16_asym", "mxfp4"])
def test_their_codes_are_measured_as_they_are(name, tmp_path):
    theirs = copy_source(name, tmp_path)
    found = report(theirs, tmp_path / "out", reference=dequantized_copy(theirs, tmp_path / "floats"), **SMALL)
    [candidate] = found.candidates
    assert candidate.name == name and candidate.imported and 4 < candidate.bits < 16 and not candidate.faults
    assert candidate.kl_mean < 1e-4 and candidate.bytes < found.reference.bytes
    with pytest.raises(TrtkitError, match=r"quantized already.*--reference"):
        report(theirs, tmp_path / "out")


def test_block_fp8_is_its_own_source(tmp_path):
    found = report(copy_source("block_fp8", tmp_path), tmp_path / "out", quant=["none", "int8"], quick=True, **SMALL)
    assert found.candidates[0].kl_mean < found.candidates[1].kl_mean < 1e-2


def test_the_report_says_which_is_best(source, tmp_path):
    good, worse = (published(source, tmp_path / quant, quant) for quant in ("int8", "fp8"))
    found = report([good, worse], tmp_path / "out", reference=source, windows=4, window_len=32)
    assert re.search(r"int8: .*closest to the source.*\nfp8: .*int8 is closer", summary(found))
    assert not any(candidate.faults for candidate in found.candidates)


def test_a_swap_in_their_files_is_found_although_their_codes_need_not_be_the_nearest(source, tmp_path):
    with edit_tensors(theirs := published(source, tmp_path / "theirs", "int4")) as tensors:
        for gate in [name for name in tensors if name.startswith("model.layers.1.mlp.gate_proj.")]:
            up = gate.replace("gate_proj", "up_proj")
            tensors[gate], tensors[up] = tensors[up], tensors[gate]
    [candidate] = report(theirs, tmp_path / "out", reference=source, **SMALL).candidates
    assert (
        candidate.layers[0].index == 1 and "layers.1.ffn.gate holds the values of layers.1.ffn.up" in candidate.faults
    )


def test_channels_that_were_rescaled_as_by_awq_are_no_fault(source, tmp_path):
    with edit_tensors(scaled := shutil.copytree(source, tmp_path / "scaled")) as tensors:
        factors = 2.0 ** (torch.arange(128) % 2)
        for layer in range(4):
            tensors[f"model.layers.{layer}.post_attention_layernorm.weight"] /= factors
            for name in ("gate", "up"):
                tensors[f"model.layers.{layer}.mlp.{name}_proj.weight"] *= factors
    found = report(published(scaled, tmp_path / "theirs", "int8"), tmp_path / "out", reference=source, **SMALL)
    [candidate] = found.candidates
    assert not candidate.faults and not candidate.weights and "only whole layers are compared" in summary(found)
    assert sum(layer.kl for layer in candidate.layers) == pytest.approx(candidate.kl_mean, rel=0.3)
    assert "Costliest layers" in (tmp_path / "out/report.html").read_text(encoding="utf-8")

    with edit_tensors(scaled) as tensors:
        tensors["model.embed_tokens.weight"].neg_()
    found = report(published(scaled, tmp_path / "rotated", "int8"), tmp_path / "out", reference=source, **SMALL)
    assert not found.candidates[0].layers and "Its embedding is not the source's" in summary(found)
