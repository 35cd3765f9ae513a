"""What earlier releases stored must go on opening. Add to `data`, and never remake what is there.

These all come from one random Llama, whose logits after the tokens 0 to 19 are from float32 transformers. Split
checkpoints, the native engine, the ONNX graph and the Triton repository are opened beside their own code's tests.
"""

from pathlib import Path

import numpy as np
import pytest

from trtkit import LLM
from trtkit.build import build
from trtkit.model.checkpoint import Checkpoint
from trtkit.model.manifest import check_contents, read_manifest

DATA = Path(__file__).parent / "data"
LOGITS = np.load(DATA / "float_checkpoint_format_1.npy")


def error_of(folder, **options):
    with LLM(folder, **options) as llm:
        return np.linalg.norm(llm.logits(list(range(20))) - LOGITS) / np.linalg.norm(LOGITS)


@pytest.mark.parametrize("manifest", sorted(DATA.rglob("trtkit.json")), ids=lambda path: path.parent.name)
def test_each_is_as_it_was_written(manifest):
    stored = read_manifest(manifest.parent)
    check_contents(manifest.parent, stored)
    assert stored.checksum and stored.files


def test_a_float_checkpoint():
    assert error_of(DATA / "float_checkpoint_format_1", device="cpu") < 1e-3


def test_a_tuned_checkpoint_with_calibrated_scales(tmp_path):
    checkpoint = Checkpoint(DATA / "calibrated_checkpoint_format_1")
    recipe = checkpoint.manifest.recipe
    assert recipe.tuned and len(recipe.kv_cache.scales) == 2 and len(checkpoint.input_scales) == 6
    assert 0.01 < error_of(build(checkpoint.folder, tmp_path / "out", backend="native").folder, device="cpu") < 0.15


def test_an_export_for_the_pytorch_backend(trtllm):
    assert error_of(DATA / "hf_export_format_1", logits=True) < 0.03
