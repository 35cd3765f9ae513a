"""The patterns are matched here as TensorRT-LLM does, by `fnmatch`, against the tensors that are really stored."""

from fnmatch import fnmatchcase

import pytest

from support.specs import SPECS
from trtkit.convert.exclusions import checkpoint_exclusions, engine_exclusions
from trtkit.convert.ranks import RankFiles
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.storage.tensorfile import TensorFile

SPEC = SPECS["mla"]  # a dense layer, then one with experts
KEPT = ("layers.0.ffn.down", "layers.1.experts", "layers.1.shared.gate_up")


def float_and_excluded(layout, recipe, rank, patterns, folder):
    RankFiles(SPEC, layout, "float16", recipe).create(folder)
    matrices = {name: x for name, x in TensorFile(folder / f"rank{rank}.safetensors").tensors.items() if x.row_shape}
    matrices = {name: x for name, x in matrices.items() if "scaling_factor" not in name}
    floats = {name for name, x in matrices.items() if x.dtype != "int8"}
    return floats, {name for name in matrices if any(fnmatchcase(name, pattern) for pattern in patterns)}


@pytest.mark.parametrize("layers", ["ffn", "all"])
@pytest.mark.parametrize("kept", [(), KEPT])
def test_a_checkpoints_config_excludes_just_its_float_matrices(layers, kept, tmp_path):
    layout, recipe = Layout(tp=2), Recipe("int8", layers, kept=kept)
    floats, excluded = float_and_excluded(layout, recipe, 1, checkpoint_exclusions(SPEC, layout, recipe), tmp_path)
    assert excluded == floats


@pytest.mark.parametrize("stage", [0, 1])
def test_each_pipeline_stage_has_its_own_and_the_config_excludes_no_codes(stage, tmp_path):
    layout, recipe = Layout(tp=2, pp=2), Recipe("int8", kept=KEPT)
    own = engine_exclusions(SPEC, layout, recipe, stage)
    floats, excluded = float_and_excluded(layout, recipe, 2 * stage, own, tmp_path)
    assert excluded == floats and set(checkpoint_exclusions(SPEC, layout, recipe)) <= set(own)
