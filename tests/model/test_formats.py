import json
from dataclasses import asdict, replace

import numpy as np
import pytest

from support.plain_ops import nearest_fp4, nearest_nvfp4
from support.specs import BASE, GROUPED_SPECS, coded
from trtkit.errors import TrtkitError
from trtkit.model.formats import (
    BF16,
    FLOAT4,
    FP8_BLOCK,
    FP8_CHANNEL,
    FP8_W8A8,
    INT4,
    INT4_G64,
    INT8,
    INTEGER4,
    MXFP4,
    NVFP4,
    WeightFormat,
    pack_nibbles,
    to_float32,
    unpack_nibbles,
)
from trtkit.model.layers import Experts
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, inventory

GPTQ = replace(INT4, group_size=32, has_zero_points=True, has_group_index=True)
WIDE = GROUPED_SPECS["grouped"]


def fitted(recipe, spec, **layout):
    return recipe.fitted(inventory(spec).values(), Layout(**layout))


@pytest.mark.parametrize(
    ("weight_format", "name", "bits"),
    [
        (INT4, "int4", 4.125),
        (INT4_G64, "int4-g64", 4.25),
        (NVFP4, "nvfp4", 4.5 + 32 / 1024),
        (MXFP4, "mxfp4", 4.25),
        (FP8_CHANNEL, "fp8-channel", 8 + 32 / 1024),
        (FP8_BLOCK, "fp8-block128x128", 8.25),
        (GPTQ, "int4-g32-asym-actorder", 4 + 20 / 32 + 32 / 256),
    ],
)
def test_names_and_sizes(weight_format, name, bits):
    assert (weight_format.name, weight_format.nbytes((3, 256, 1024)) * 8 / (3 * 256 * 1024)) == (name, bits)


@pytest.mark.parametrize(
    "fields",
    [
        {"element": "int3", "granularity": "channel"},
        {"element": "int4"},
        {"element": "float16", "group_size": 32},
        {"element": "int8", "granularity": "channel", "has_zero_points": True},
        {"element": "int4", "group_size": -1},
    ],
)
def test_a_structure_that_means_nothing_is_refused(fields):
    with pytest.raises(ValueError, match="is not a format"):
        WeightFormat(**fields)


def test_nibbles():
    integers = np.array([[1, -8, 7, 0], [-1, 2, -7, 3]], np.int8).astype(INTEGER4)
    floats = np.array([[0.5, -6, 3, -0.0]], np.float32).astype(FLOAT4)
    assert pack_nibbles(integers, 0).tolist() == [[0xF1, 0x28, 0x97, 0x30]]
    assert pack_nibbles(floats, -1).tolist() == [[0xF1, 0x85]]
    assert to_float32(unpack_nibbles(pack_nibbles(integers, 0), INTEGER4, 0)).tolist() == integers.astype(int).tolist()
    assert to_float32(unpack_nibbles(pack_nibbles(floats, -1), FLOAT4, -1)).tolist() == [[0.5, -6, 3, 0]]


def test_every_factor_of_a_value():
    own = WeightFormat("int4", "channel", group_size=2, has_zero_points=True, has_input_factors=True)
    codes, floats = np.array([[1, -8, 7]], np.int8).astype(INTEGER4), np.float32
    factors = {
        "group_scales": floats([[2, -3]]),
        "zero_points": floats([[1, -1]]),
        "input_factors": floats([1, 0.5, 2]),
    }
    weight = Weight(codes, own, floats([10]), **factors)
    reordered = replace(weight, format=replace(own, has_group_index=True), group_index=np.int32([1, 0, 0]))
    assert weight.dequantized().tolist() == [[0, -90, -480]]
    assert reordered.dequantized().tolist() == [[-60, -90, 240]]
    assert weight.select(columns=range(2, 3)).dequantized().tolist() == [[-480]]
    assert reordered.select(columns=range(1, 3)).dequantized().tolist() == [[-90, 240]]
    with pytest.raises(ValueError, match="cuts a group"):
        weight.select(columns=range(1, 3))


@pytest.mark.parametrize("weight_format", [INT4, INT4_G64, NVFP4, MXFP4, FP8_BLOCK], ids=str)
def test_the_error_bound_holds_for_rounding_and_not_for_misplaced_scales(weight_format):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((8, 512), np.float32) * np.float32([1, 3, 1, 9]).repeat(128)
    weight = coded(values, weight_format)
    shifted = replace(weight, group_scales=weight.group_scales[:, ::-1])
    errors, wrong = (np.linalg.norm(x.dequantized() - values, axis=1) for x in (weight, shifted))
    bound = weight_format.error_bound(values, weight.scales)
    assert (errors < bound).all() and (bound < 4 * errors).all() and (wrong > 2 * bound).all()


def test_the_reference_rounds_inputs_as_ml_dtypes_does():
    values = np.arange(-6, 6, 1 / 16)
    assert np.array_equal(nearest_fp4(values), values.astype(FLOAT4).astype(float))
    rows = np.random.default_rng(0).standard_normal((4, 64)).astype(np.float32)
    weight = coded(rows, NVFP4)
    np.testing.assert_allclose(nearest_nvfp4(rows, weight.scales[0]), weight.dequantized(), rtol=1e-6)


@pytest.mark.parametrize(
    ("spec", "layers", "tp", "size"),
    [(WIDE, "all", 1, 128), (WIDE, "ffn", 3, 128), (WIDE, "ffn", 2, 64), (replace(WIDE, ffn_width=192), "ffn", 1, 64)],
)
def test_int4_takes_groups_of_128_where_every_rank_can(spec, layers, tp, size):
    recipe = fitted(Recipe("int4", layers), spec, tp=tp)
    assert (recipe.format.group_size, recipe.exceptions) == (size, {})
    assert recipe.mean_bits(inventory(spec).values(), "float16") == 4 + 16 / size
    assert fitted(recipe, spec, tp=tp) == recipe


@pytest.mark.parametrize(("quant", "wider"), [("int4", INT8), ("nvfp4", INT8), ("nvfp4-w4a4", FP8_W8A8)])
def test_a_part_without_whole_groups_gets_8_bits_and_so_does_the_head(quant, wider):
    spec = replace(WIDE, ffn_width=72).overriding([1], experts=Experts(4, 2, 72))
    recipe = fitted(Recipe(quant, "all"), spec)
    formats = recipe.formats_of(inventory(spec).values(), "bfloat16")
    assert recipe.exceptions == {"layers.0.ffn.down": wider, "layers.1.experts": wider}
    assert (formats["layers.1.experts.up"], formats["layers.0.ffn.up"].bits, formats["head"]) == (wider, 4, INT8)
    assert f"2 of their parts in {wider}" in str(recipe) and fitted(recipe, spec) == recipe


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "int4"}, "No part of this model can be int4.* 168 x 96. Use --quant int8"),
        ({"quant": "int4", "group_size": 32}, "must be 64 or 128"),
        ({"quant": "nvfp4", "group_size": 64}, "--group-size is for int4"),
    ],
)
def test_what_cannot_be_fitted_is_refused(options, message):
    with pytest.raises(TrtkitError, match=message):
        fitted(Recipe(**options), BASE)


def test_a_recipe_describes_and_stores_any_imported_mix():
    weights = inventory(WIDE)
    formats = {name: GPTQ if weight.role in ("ffn", "attention") else BF16 for name, weight in weights.items()}
    formats |= {"layers.0.qkv": BF16, "layers.1.ffn.down": FP8_BLOCK}

    recipe = Recipe.imported({weights[name]: own for name, own in formats.items()})
    stored = Recipe(**json.loads(json.dumps(asdict(recipe))))

    assert stored == recipe and hash(stored) == hash(recipe)
    assert (stored.format, stored.kept) == (GPTQ, ("layers.0.qkv", "head"))
    assert stored.formats_of(weights.values(), "bfloat16") == formats
    with pytest.raises(TrtkitError, match=r"layers\.0\.ffn\.up is int8 and layers\.0\.ffn\.gate is int4"):
        recipe.with_formats({weights["layers.0.ffn.gate"]: INT4, weights["layers.0.ffn.up"]: INT8})
