"""What is particular to INT4 and NVFP4, and to weights that come with their codes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.checkpoints import matrix_of, whole_weight
from support.specs import coded
from support.stock_modelopt import nvfp4_tensor
from support.tiny_models import edit_tensors, save_tiny_model
from trtkit.convert import convert
from trtkit.convert.model import open_model
from trtkit.convert.write import write_checkpoint
from trtkit.errors import TrtkitError
from trtkit.model.formats import FP8_CHANNEL, INT4, INT8, NVFP4, pack_nibbles
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.quantize import quantize
from trtkit.quantize.modelopt import quantizer_for
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.source import locate

pytestmark = pytest.mark.filterwarnings("ignore")

DOWN = "model.layers.1.mlp.down_proj.weight"
formats = pytest.mark.parametrize("quant", ["int4", "nvfp4"])


@formats
@pytest.mark.parametrize(("name", "split"), [("gpt2", {"tp": 2}), ("deepseek_v3", {"ep": 2, "pp": 2})])
def test_each_row_is_within_the_formats_bound_of_the_original(name, split, quant, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    exact = Checkpoint(convert(source, tmp_path / "float"))
    rounded = Checkpoint(quantize(source, tmp_path / "out", quant=quant, layers="all", **split))
    widened = {"layers.0.query", "layers.1.query"} if (name, quant) == ("deepseek_v3", "int4") else set()
    assert rounded.manifest.recipe.exceptions.keys() == widened
    for key, info in exact.inventory.items():
        if info.role in ("ffn", "attention", "head"):
            assert rounded.formats[key].bits == (8 if key == "head" or key in widened else 4)
            for matrix in range(info.stack_shape[0]):
                original, weight = exact.block(key, None, matrix).dequantized(), rounded.block(key, None, matrix)
                errors = np.linalg.norm(weight.dequantized() - original, axis=1)
                assert (errors <= weight.format.error_bound(original, weight.scales)).all(), key


@formats
@pytest.mark.parametrize("outlier", [0, 3e38])
def test_zeros_and_outliers_get_finite_positive_scales(quant, outlier, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    with edit_tensors(source) as tensors:
        tensors[DOWN].zero_()[7, 9] = outlier

    weight = Checkpoint(quantize(source, tmp_path / "out", quant=quant)).block("layers.1.ffn.down")

    assert all(x is None or (np.isfinite(x) & (x > 0)).all() for x in (weight.scales, weight.group_scales))
    np.testing.assert_allclose(weight.dequantized(), tensors[DOWN].float(), rtol=1e-6)


def test_ties_of_fp4_go_where_modelopts_do():
    ties = np.float32([0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    values = np.concatenate([ties, np.nextafter(ties, np.float32(9)), np.nextafter(ties, np.float32(-9))])
    values = np.insert(np.concatenate([values, -values]).reshape(-1, 12), [0] * 4, 6, axis=1)  # so each scale is 1
    with quantizer_for(Recipe(), {}) as quantizer:
        weight = quantizer.quantize(NVFP4, values, np.ones(1, np.float32))
    expected, *_ = nvfp4_tensor.NVFP4QTensor.quantize(torch.tensor(values), 16, None, torch.tensor(1.0))
    assert np.array_equal(pack_nibbles(weight.values, 1), expected._quantized_data.numpy())


def test_a_split_that_cuts_a_group_is_refused_with_those_that_work(tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    checkpoint = quantize(source, tmp_path / "int4", quant="int4")
    with pytest.raises(TrtkitError, match=r"64 columns of layers\.0\.ffn\.down are not whole groups of 128.* 1, 2\."):
        convert(checkpoint, tmp_path / "out", tp=4)
    assert not (tmp_path / "out").exists()


def test_stages_that_differ_in_format_list_every_module_that_holds_codes(tmp_path):
    model = open_model(locate(save_tiny_model("llama", tmp_path / "model")))
    recipe = Recipe("int4", kept=("layers.0.ffn.gate_up",), exceptions={"layers.0.ffn.down": INT8})
    with quantizer_for(recipe, {}) as quantizer:
        output = write_checkpoint(model, tmp_path / "out", Layout(pp=2), "auto", quantizer)
    layers = json.loads((output / "quant_cfg.json").read_text())["quantized_layers"]
    algorithms = {name.removeprefix("transformer.layers.0.mlp."): x["quant_algo"] for name, x in layers.items()}
    assert algorithms == {"fc": "W4A16_AWQ", "gate": "W4A16_AWQ", "proj": "W8A16"}


def with_codes(source, formats):
    """The model, as if another tool had quantized the weights that `formats` names."""
    model = open_model(locate(source))
    exact = Checkpoint(convert(source, source.parent / "float"))
    weights = {name: coded(whole_weight(exact, name).dequantized(), own) for name, own in formats.items()}

    def block(name, rows, matrix):
        if name not in weights:
            return model.block(name, rows, matrix)
        return matrix_of(weights[name], matrix).select(slice(rows.start, rows.stop))

    recipe = Recipe.imported({x: formats.get(name, exact.formats[name]) for name, x in model.weights.items()})
    return replace(model, block=block, manifest=replace(model.manifest, recipe=recipe)), weights


def test_imported_codes_survive_writing_and_a_new_split(tmp_path):
    gptq = replace(INT4, group_size=32, has_zero_points=True)
    formats = {f"layers.0.experts.{kind}": gptq for kind in ("gate", "up", "down")}
    formats |= {"layers.1.out": replace(gptq, has_group_index=True), "layers.1.qkv": FP8_CHANNEL}
    model, weights = with_codes(save_tiny_model("mixtral", tmp_path / "model"), formats)

    written = write_checkpoint(model, tmp_path / "out", model.layout, "auto")
    split = Checkpoint(convert(written, tmp_path / "split", tp=4, ep=2))

    for name, weight in weights.items():
        found = whole_weight(split, name)
        assert found.format == weight.format and np.array_equal(found.dequantized(), weight.dequantized()), name


def test_a_quantizer_leaves_codes_that_were_chosen_before(tmp_path):
    model, weights = with_codes(save_tiny_model("llama", tmp_path / "model"), {"layers.0.ffn.down": NVFP4})
    chosen = weights["layers.0.ffn.down"]
    chosen.group_scales[0, 0] = 2**-9
    scales = dict.fromkeys(model.weights, 0.25)
    with quantizer_for(Recipe("nvfp4-w4a4"), scales) as quantizer:
        stored = Checkpoint(write_checkpoint(model, tmp_path / "out", model.layout, "auto", quantizer))
    found = stored.block("layers.0.ffn.down")
    assert found.input_scale == 0.25 and np.array_equal(found.dequantized(), chosen.dequantized())


def test_an_imported_scale_that_is_not_finite_is_named(tmp_path):
    model, weights = with_codes(save_tiny_model("llama", tmp_path / "model"), {"layers.1.ffn.down": INT4})
    weights["layers.1.ffn.down"].group_scales[5, 1] = np.nan
    with pytest.raises(TrtkitError, match=f"{DOWN} holds NaN"):
        write_checkpoint(model, tmp_path / "out", model.layout, "auto")


@pytest.mark.parametrize(
    ("quant", "tensor"), [("int4", "weights_scaling_factor"), ("nvfp4", "weights_scaling_factor_2")]
)
def test_a_damaged_checkpoint_is_refused_by_name(quant, tensor, tmp_path):
    folder = quantize(save_tiny_model("llama", tmp_path / "model"), tmp_path / "out", quant=quant)
    file, name = folder / "rank0.safetensors", f"transformer.layers.1.mlp.proj.{tensor}"
    file.write_bytes(file.read_bytes().replace(f'{name}"'.encode(), f'{name[:-1]}x"'.encode()))
    with pytest.raises(TrtkitError, match=r"rank0\.safetensors has changed"):
        Checkpoint(folder)
    with pytest.raises(TrtkitError, match=f"does not hold {name} .* it is missing"):
        Checkpoint(folder, verify=False)
