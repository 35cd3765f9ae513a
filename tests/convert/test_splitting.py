"""Tensor, pipeline and expert parallelism, and the merge back."""

import json
from dataclasses import asdict, replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from support.checkpoints import matrix_of, whole_weight
from support.specs import SPECS, coded, random_weights
from support.tiny_models import assert_matches, edit_tensors, reference_model, save_tiny_model, stored_weights
from trtkit import LLM, SamplingParams
from trtkit.convert import convert
from trtkit.convert.ranks import RankFiles
from trtkit.errors import TrtkitError
from trtkit.model.formats import FP8_BLOCK, FP8_CHANNEL, FP32, INT4, INT8, MXFP4, NVFP4_W4A4
from trtkit.model.layers import Experts, Mla, Rope
from trtkit.model.parallelism import Layout
from trtkit.model.recipe import Recipe
from trtkit.model.weights import inventory
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.manifest import Manifest, write_manifest
from trtkit.storage.placement import Placement

# What a layer may have of its own.
MIXERS = [
    {},
    {"heads": 12, "kv_heads": 3, "head_size": 8, "rope": Rope(8), "mla": None, "qkv_bias": True},
    {"heads": 6, "kv_heads": 1, "head_size": 4, "rope": Rope(4), "mla": None, "qk_norm": True, "out_bias": True},
    {"heads": 6, "kv_heads": 6, "head_size": 12, "rope": Rope(4), "mla": Mla(0, 16, 8, 6)},
]
FFNS = [
    {},
    {"experts": None, "ffn_width": 36, "gated": False, "ffn_bias": True, "norm": "layer"},
    {"experts": None, "ffn_width": 12, "gated": True, "block": "sandwich"},
    {"experts": Experts(4, 2, 24, shared_width=12), "block": "parallel_two_norms"},
]


@st.composite
def splits(draw):
    spec = SPECS[draw(st.sampled_from(sorted(SPECS)))]
    spec = replace(spec, layers=draw(st.integers(2, 3)), vocab_size=draw(st.integers(1, 40))).with_windows(())
    if not spec.mla:
        spec = replace(spec, kv_heads=draw(st.sampled_from([1, 2, 3, 6])))
    for layer in range(spec.layers):
        spec = spec.overriding([layer], **draw(st.sampled_from(MIXERS)), **draw(st.sampled_from(FFNS)))
    has_experts = any(layer.ffn.experts for layer in spec.layer_specs)
    layout = Layout(
        pp=draw(st.integers(1, spec.layers)),
        ep=draw(st.sampled_from([1, 2])) if has_experts else 1,
        fused_gate_up=draw(st.booleans()),
        split_embedding=spec.vocab_size % 6 == 0,
    )
    return spec, replace(layout, tp=draw(st.sampled_from(layout.working_tp_sizes(spec) or [0])))


# With small groups, so that they fit these small models.
_INT4, _FP4 = replace(INT4, group_size=4), replace(NVFP4_W4A4, group_size=2)
CODE_FORMATS = [
    FP32, INT8, FP8_CHANNEL, _INT4, replace(_FP4, granularity="channel"), replace(MXFP4, group_size=6),
    replace(_INT4, has_zero_points=True, has_input_factors=True), replace(_INT4, has_group_index=True),
    replace(FP8_BLOCK, group_size=4, group_rows=16), replace(INT8, group_size=2, has_zero_points=True),
]  # fmt: skip


def splits_cleanly(pieces, weight_format):
    """Whether each rank gets whole groups and whole bytes."""
    size = 1 if weight_format.has_group_index else weight_format.group_size or 1
    pairs = [len({"int4": x.rows, "fp4": x.columns}.get(weight_format.element, ())) for x in pieces]
    return not any(x.columns.start % size for x in pieces) and not any(count % 2 for count in pairs)


@settings(max_examples=40)
@given(splits().filter(lambda split: split[1].tp), st.integers(15, 100), st.data())
def test_any_split_of_any_formats_merges_back_to_the_same_weights(tmp_path_factory, split, pairs, data):
    (spec, layout), folder = split, tmp_path_factory.mktemp("checkpoint")
    matrices = [info for info in inventory(spec).values() if info.role in ("ffn", "attention", "head")]
    drawn = {part: data.draw(st.sampled_from(CODE_FORMATS)) for part in sorted({x.part_name for x in matrices})}
    drawn["head"] = drawn["head"].weight_only
    pieces = Placement(spec, layout).pieces
    if cut := {x.part_name for x in matrices if not splits_cleanly(pieces[x.name], drawn[x.part_name])}:
        with pytest.raises(TrtkitError, match=r"whole groups|two rows|in pairs"):
            RankFiles(spec, layout, "float32", Recipe.imported({x: drawn[x.part_name] for x in matrices}))
        drawn |= dict.fromkeys(cut, INT8)
    recipe = Recipe.imported({info: drawn[info.part_name] for info in matrices})
    weights = random_weights(spec, "float32")
    for info in filter(recipe.covers, matrices):
        weights[info.name] = coded(weights[info.name].values, drawn[info.part_name])
    files = RankFiles(spec, layout, "float32", recipe)
    files.create(folder)
    blocks = {}
    for name, info in inventory(spec).items():
        count, height, _ = info.stack_shape
        for matrix in range(count):
            for start in range(0, height, size := height if info.transposed else 2 * pairs):
                block = matrix_of(weights[name], matrix).select(slice(start, start + size))
                blocks[name, range(height)[start : start + size], matrix] = block
    for (name, rows, matrix), block in reversed(blocks.items()):
        files.store(name, matrix, rows, block)
    write_manifest(folder, Manifest("checkpoint", "random", None, spec, "float32", recipe, {"layout": asdict(layout)}))

    checkpoint = Checkpoint(folder)

    assert checkpoint.manifest.recipe == recipe
    for name, weight in weights.items():
        found = whole_weight(checkpoint, name)
        assert (found.format, found.input_scale) == (weight.format, weight.input_scale), name
        assert np.array_equal(found.dequantized(), weight.dequantized()), name
    for (name, rows, matrix), block in blocks.items():
        if len(rows) > 1:  # from an odd row, and so from the middle of a byte of INT4
            assert np.array_equal(checkpoint.block(name, rows[1:], matrix).dequantized(), block.dequantized()[1:]), name


def test_kv_heads_and_their_biases_are_replicated(tmp_path):
    source = save_tiny_model("qwen2", tmp_path / "model")
    tensors, output = load_file(source / "model.safetensors"), convert(source, tmp_path / "out", tp=4)
    for rank in range(4):
        for kind in ("weight", "bias"):
            query, key, value = (tensors[f"model.layers.1.self_attn.{x}_proj.{kind}"].split(32) for x in "qkv")
            stored = load_file(output / f"rank{rank}.safetensors")[f"transformer.layers.1.attention.qkv.{kind}"]
            assert torch.equal(stored, torch.cat([query[rank], key[rank // 2], value[rank // 2]]))
    assert_matches(output, reference_model(source))


@pytest.mark.parametrize(
    ("name", "model", "split", "message"),
    [
        (
            "llama",
            {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 3, "intermediate_size": 96},
            {"tp": 2},
            "3 KV heads do not divide evenly. Sizes of tp that work: 1, 3, 6, 12",
        ),
        ("llama", {}, {"tp": 8}, "4 attention heads .* 1, 2, 4"),
        ("llama", {"intermediate_size": 250}, {"tp": 4}, "250 FFN columns .* 1, 2"),
        ("gemma", {"vocab_size": 201}, {"tp": 2}, "201 embedding rows"),
        ("llama", {}, {"tp": 0}, "tp must be a whole number of at least 1"),
        ("llama", {}, {"pp": 3}, "more than the model's 2 layers"),
        ("llama", {}, {"tp": 2, "ep": 2}, "this model has none"),
        ("mixtral", {}, {"ep": 3}, "Sizes of ep that work: 1, 2, 4"),
        ("mixtral", {}, {"tp": 2, "ep": 4}, "ep 4 does not divide it. Sizes of tp that work: 4"),
        ("phi3", {}, {"pp": 2}, "cannot run a phi3 model in pipeline stages"),
    ],
)
def test_an_impossible_split_is_refused(name, model, split, message, tmp_path):
    source = save_tiny_model(name, tmp_path / "model", **model)
    with pytest.raises(TrtkitError, match=message):
        convert(source, tmp_path / "out", **split)
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize("stage", [convert, lambda *paths, tp: quantize(*paths, tp=tp, layers="all")])
def test_a_padding_row_is_never_sampled(stage, tmp_path):
    source = save_tiny_model("gpt2", tmp_path / "model", vocab_size=257, tie_word_embeddings=False)
    with edit_tensors(source) as tensors:
        tensors["transformer.ln_f.bias"] += 3
        tensors["lm_head.weight"] = -tensors["lm_head.weight"].abs()

    output = stage(source, tmp_path / "out", tp=2)

    head = load_file(output / "rank1.safetensors")["lm_head.weight"]
    assert head.shape == (129, 128) and not head[-1].any()
    with LLM(output, device="cpu") as llm:
        logits = llm.logits([1, 2, 3])
        (result,) = llm.generate([[1, 2, 3]], SamplingParams(max_tokens=8, temperature=0, ignore_eos=True))
    assert logits.shape == (3, 257) and logits.max() < 0
    assert max(result.outputs[0].token_ids) < 257


def test_the_first_pipeline_stages_take_the_extra_layers(tmp_path):
    source = save_tiny_model("llama", tmp_path / "model", num_hidden_layers=5)
    output = convert(source, tmp_path / "out", tp=2, pp=3)
    layers = [sum(".qkv." in name for name in load_file(output / f"rank{rank}.safetensors")) for rank in range(6)]
    assert layers == [2, 2, 2, 2, 1, 1]
    assert_matches(output, reference_model(source))


@pytest.mark.parametrize(
    ("name", "quant"), [*product(["qwen2_moe", "deepseek_v3"], ["int8", "fp8"]), ("deepseek_v3", "nvfp4")]
)
def test_codes_and_scales_do_not_depend_on_the_split_or_the_route(name, quant, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    recipe, split = {"quant": quant, "layers": "all"}, {"tp": 4, "pp": 2, "ep": 2}
    whole = quantize(source, tmp_path / "whole", **recipe)

    direct = quantize(source, tmp_path / "direct", **recipe, **split)
    from_split_floats = quantize(convert(source, tmp_path / "float", **split), tmp_path / "second", **recipe)
    split_afterwards = convert(whole, tmp_path / "third", **split)

    assert stored_weights(direct) == stored_weights(whole)
    assert json.loads((direct / "config.json").read_text())["mapping"]["world_size"] == 8
    for other in (from_split_floats, split_afterwards):
        for file in (*direct.glob("rank*"), direct / "config.json"):
            assert (other / file.name).read_bytes() == file.read_bytes()
