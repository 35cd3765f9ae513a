"""What reaches TensorRT-LLM's model classes, against the golden cases and against the checkpoint's own values."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from support.checkpoints import whole_weight
from support.golden import GOLDEN, save_golden_model
from support.plain_ops import plain_logits
from support.specs import coded
from support.tiny_models import (
    ORIGINAL_LENGTH,
    TINY_MODELS,
    TOKENS,
    assert_close,
    reference_logits,
    reference_model,
    save_tiny_model,
)
from trtkit.build import build
from trtkit.convert import convert
from trtkit.convert.model import open_model
from trtkit.convert.write import write_checkpoint
from trtkit.errors import TrtkitError
from trtkit.model.formats import FP8_BLOCK, FP8_CHANNEL, FP16, INT4, INT4_G64, INT8
from trtkit.model.recipe import Recipe
from trtkit.model.weights import Weight, inventory
from trtkit.quantize import calibration, quantize
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.source import locate

QUANTIZED = json.loads((Path(__file__).parent / "golden_quantized.json").read_text())
RECORDED = json.loads((Path(__file__).parent / "recorded_parameters.json").read_text())["cases"]
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": ORIGINAL_LENGTH}
UNBUILDABLE = ("glm4", "deepseek_v2", "deepseek_v2_lite", "deepseek_v3")

pytestmark = pytest.mark.usefixtures("trtllm")


@pytest.fixture(autouse=True)
def made_up_input_scales(monkeypatch):
    """Calibration has tests of its own. Each kind of matrix gets another value, so that a mix-up shows."""

    def find(model, recipe, text, output):
        known = inventory(model.manifest.spec).values()
        weights = [weight for weight in known if recipe.format_of(weight, "float16").quantizes_activations]
        return recipe, {weight.name: len(weight.name.replace("gate", "up")) / 512 for weight in weights}

    monkeypatch.setattr(calibration, "calibrate_on_text", find)


def built(checkpoint, max_seq_len=128):
    return build(checkpoint, checkpoint.parent / "engine", backend="trtllm", max_seq_len=max_seq_len).folder


def rank_config(engine, rank):
    with safe_open(engine / f"rank{rank}.engine", "pt") as file:
        return json.loads(file.metadata()["config"])


def assert_computes_the_same(checkpoint, engine):
    """But for what TensorRT-LLM can hold only in 16 bits: integers' scales, dequantized weights and Gemma's norms."""
    from tensorrt_llm.engine import engine_model

    checkpoint, expected = Checkpoint(checkpoint), {}

    def narrowed(values):
        return torch.tensor(values).to(getattr(torch, checkpoint.manifest.dtype)).float().numpy()

    for name in checkpoint.inventory:
        weight = whole_weight(checkpoint, name)
        if weight.values.dtype == np.int8 and name != "head":
            weight = replace(weight, scales=narrowed(weight.scales))
        elif weight.format.element == "int4":
            weight = Weight.floats(replace(weight, group_scales=narrowed(weight.group_scales)).dequantized())
        else:
            weight = Weight.floats(
                narrowed(weight.dequantized()) if weight.input_scale is None else weight.dequantized()
            )
        expected[name] = weight
    spec = checkpoint.spec
    found = engine_model(engine, [cache.window or len(TOKENS) for cache in spec.caches])(TOKENS)
    assert_close(found[:, : spec.vocab_size], plain_logits(spec, expected, TOKENS), 1e-3)


@pytest.mark.parametrize("case", QUANTIZED)
def test_tensors_and_exclusions_are_those_that_tensorrt_llm_loaded(case, tmp_path):
    family, layout = case.split("/")[0], case.partition("_ffn_")[2]
    sizes = {kind: int(size) for kind, size in re.findall(r"(.p)(\d)", layout)}
    quant = "int8" if "w8a16" in case else "fp8-w8a8"
    checkpoint = quantize(save_golden_model(family, tmp_path / "model"), tmp_path / "quantized", quant=quant, **sizes)
    engine = built(checkpoint, max_seq_len=None)

    changed = {f"transformer.layers.{name}": entry for name, entry in QUANTIZED[case]["changed"].items()}
    for rank, floats in enumerate(GOLDEN[family]["cases"][layout]["ranks"]):
        tensors = load_file(engine / f"rank{rank}.engine")
        found = {name: [list(x.shape), str(x.dtype).removeprefix("torch.")] for name, x in tensors.items()}
        assert found == {name: entry[:2] for name, entry in floats.items()} | changed
        assert rank_config(engine, rank)["quantization"] == QUANTIZED[case]["quantization"]


@pytest.mark.parametrize("name", [name for name in TINY_MODELS if name not in UNBUILDABLE])
def test_every_family_computes_the_same(name, tmp_path):
    checkpoint = quantize(save_tiny_model(name, tmp_path / "model"), tmp_path / "quantized", tp=2)
    assert_computes_the_same(checkpoint, built(checkpoint))


@pytest.mark.parametrize("quant", ["none", "int8", "fp8", "fp8-w8a8"])
@pytest.mark.parametrize(
    ("name", "settings", "split"),
    [
        ("llama_biases", {"intermediate_size": 198}, {"tp": 2, "pp": 2}),
        ("phi3", {"intermediate_size": 99}, {}),
        ("gpt2", {"n_inner": 198}, {"tp": 2}),
        ("mixtral", {"intermediate_size": 99}, {"tp": 2, "ep": 2}),
        ("qwen2_moe", {"moe_intermediate_size": 50, "shared_expert_intermediate_size": 134}, {"tp": 2}),
    ],
)
def test_padding_an_ffn_changes_nothing(quant, name, settings, split, tmp_path):
    model, output = save_tiny_model(name, tmp_path / "model", **settings), tmp_path / "checkpoint"
    if quant == "none":
        checkpoint = convert(model, output, **split)
    else:
        checkpoint = quantize(model, output, quant=quant, layers="all", **split)
    assert_computes_the_same(checkpoint, built(checkpoint))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {"rope_scaling": YARN | {"attention_factor": 1.5}}),
        ("llama", {"rope_scaling": YARN | {"mscale": 0.5}}),
        ("llama", {"rope_scaling": YARN | {"mscale": 0.5, "mscale_all_dim": 0.8, "attention_factor": 0.9}}),
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.878}, "rms_norm_eps": 0.1}),
        ("falcon_alibi", {"layer_norm_epsilon": 0.1}),
        ("falcon_grouped", {"bias": True}),
        ("gemma2", {"attention_bias": True, "sliding_window": 512}),
    ],
)
def test_what_the_model_classes_would_misread_matches_transformers(name, settings, tmp_path):
    from tensorrt_llm.engine import engine_model

    source = save_tiny_model(name, tmp_path / "model", **settings)
    engine = built(convert(source, tmp_path / "checkpoint", dtype="float16", tp=2))
    assert_close(engine_model(engine)(TOKENS), reference_logits(reference_model(source), TOKENS))


@pytest.mark.parametrize("max_seq_len", [ORIGINAL_LENGTH, len(TOKENS)])
def test_longrope_takes_its_factors_from_the_engines_length_and_not_from_the_batch(max_seq_len, tmp_path):
    from tensorrt_llm.engine import engine_model

    source = save_tiny_model("phi3_longrope", tmp_path / "model")
    engine = built(convert(source, tmp_path / "checkpoint"), max_seq_len)
    assert_close(engine_model(engine)(TOKENS[:9]), reference_logits(reference_model(source), TOKENS[:max_seq_len])[:9])


def test_each_matrix_keeps_its_own_input_scale(tmp_path):
    checkpoint = quantize(save_tiny_model("qwen2_moe", tmp_path / "model"), tmp_path / "fp8", quant="fp8-w8a8", tp=2)
    loaded = load_file(built(checkpoint) / "rank1.engine")
    theirs = {"fc": "experts.up", "proj": "experts.down", "shared_expert.fc": "shared.up"}
    for module, name in theirs.items():
        assert loaded[f"transformer.layers.1.mlp.{module}.activation_scaling_factor"] == len(f"layers.1.{name}") / 512


def test_the_engine_holds_the_checkpoints_own_integers_shuffled(tmp_path):
    from tensorrt_llm.models import unshuffle

    checkpoint = quantize(save_tiny_model("llama", tmp_path / "model", intermediate_size=192), tmp_path / "int8", tp=2)
    engine, name = built(checkpoint), "transformer.layers.1.mlp.gate.weight"
    codes, loaded = load_file(checkpoint / "rank1.safetensors")[name], load_file(engine / "rank1.engine")[name]
    assert (codes.shape, loaded.shape) == ((96, 128), (128, 128))
    assert torch.equal(unshuffle(loaded).T[:96], codes) and not unshuffle(loaded).T[96:].any()


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_the_stock_loader_refuses_a_weight_only_checkpoint(quant, trtllm, tmp_path):
    """Even where the matrices are square, so that unshuffled codes would have the right shape."""
    model = save_tiny_model("llama", tmp_path / "model", intermediate_size=128)
    checkpoint = quantize(model, tmp_path / "checkpoint", quant=quant)
    with pytest.raises((RuntimeError, AssertionError), match=r"Missing|would quantize"):
        trtllm.trtllm_build(["--checkpoint_dir", checkpoint, "--output_dir", tmp_path / "engine"])


@pytest.mark.parametrize("quant", ["int8", "fp8-w8a8"])
@pytest.mark.parametrize(
    ("name", "floats", "patterns"),
    [
        (
            "llama",
            ("layers.0.ffn.down", "layers.1.ffn.gate_up"),
            [["0.mlp.proj*"], ["0.mlp.fc*", "0.mlp.gate*"]],
        ),
        ("qwen2_moe", ("layers.1.experts",), [[], ["0.mlp.fc*", "0.mlp.proj*", "0.mlp"]]),
        ("mixtral", ("layers.0.experts",), [["0.mlp.fc*", "0.mlp.proj*", "0.mlp"], []]),
    ],
)
def test_each_stage_excludes_its_own_float_parts(quant, name, floats, patterns, tmp_path, monkeypatch):
    monkeypatch.setattr("trtkit.quantize.Recipe", partial(Recipe, kept=floats))
    checkpoint = quantize(save_tiny_model(name, tmp_path / "model"), tmp_path / "mixed", quant=quant, pp=2)
    engine = built(checkpoint)
    for rank, expected in enumerate(patterns):
        excluded = rank_config(engine, rank)["quantization"]["exclude_modules"]
        assert [x.removeprefix("transformer.layers.") for x in excluded if not x.startswith("*")] == expected
    assert_computes_the_same(checkpoint, engine)


@pytest.mark.parametrize("case", RECORDED.values(), ids=RECORDED)
def test_the_stand_in_declares_the_parameters_that_tensorrt_llm_did(case):
    from tensorrt_llm.models import Model, PretrainedConfig

    config = PretrainedConfig(case["config"])
    config.set_rank(case["rank"])
    declared = Model(config).named_parameters().items()
    assert {name: [list(shape), str(x).removeprefix("torch.")] for name, (shape, x) in declared} == case["parameters"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: tensors.pop("lm_head.weight"),
        lambda tensors: tensors.update(extra=torch.ones(1)),
        lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"][1:]}),
        lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].float()}),
    ],
)
def test_the_stand_in_notices_a_wrong_tensor(damage, tmp_path):
    from tensorrt_llm.models import Model, PretrainedConfig

    checkpoint = convert(save_tiny_model("llama", tmp_path / "model"), tmp_path / "checkpoint")
    config = PretrainedConfig.from_json_file(checkpoint / "config.json")
    Model.from_checkpoint(checkpoint, config=config)
    with pytest.raises(RuntimeError, match="tensors"):
        Model.from_checkpoint(checkpoint, config=config, preprocess_weights_hook=lambda x: (damage(x), x)[1])


def imported(model, output, format_of, **split):
    """A checkpoint in which each matrix has the format that `format_of` gives it, as another tool might have chosen."""
    opened = open_model(locate(model))
    formats = {x: (x.role in ("ffn", "attention") and format_of(x)) or FP16 for x in opened.weights.values()}

    def block(name, rows, matrix):
        weight = opened.weights[name]
        if not formats[weight].quantized:
            return opened.block(name, rows, matrix)
        values = opened.block(name, range(weight.stack_shape[1]), matrix).dequantized()
        return coded(values, formats[weight]).select(slice(rows.start, rows.stop))

    manifest = replace(opened.manifest, recipe=Recipe.imported(formats), dtype="float16")
    return write_checkpoint(replace(opened, manifest=manifest, block=block), output, opened.split(**split), "auto")


WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
AWQ_WITH_ZEROS = replace(INT4_G64, has_zero_points=True, has_input_factors=True)


@pytest.mark.parametrize(
    ("name", "settings", "quant", "sm"),
    [
        ("llama_biases", WIDE, "int4", 120),
        ("qwen2_moe", WIDE_EXPERTS, "int4", 90),
        ("llama_biases", WIDE | {"intermediate_size": 160}, "nvfp4-w4a4", 100),
        ("qwen2_moe", WIDE_EXPERTS, "nvfp4-w4a4", 100),
        ("mixtral", WIDE, "nvfp4", 90),
    ],
)
def test_4_bits_compute_the_same(name, settings, quant, sm, trtllm, tmp_path):
    trtllm.set_gpus(sm=sm)
    model = save_tiny_model(name, tmp_path / "model", **settings)
    checkpoint = quantize(model, tmp_path / "checkpoint", quant=quant, layers="all", tp=2)
    assert_computes_the_same(checkpoint, built(checkpoint))


@pytest.mark.parametrize(
    ("name", "settings", "format_of", "split"),
    [
        ("qwen2_moe", WIDE_EXPERTS, lambda x: (INT4_G64, INT8, None)[(x.layer + x.routed) % 3], (2, 2, 1)),
        ("llama", WIDE, lambda _: FP8_BLOCK, (1, 1, 1)),
        ("llama", WIDE | {"intermediate_size": 320}, lambda x: AWQ_WITH_ZEROS if x.role == "ffn" else INT4, (1, 1, 1)),
    ],
)
def test_mixed_and_imported_formats_compute_the_same(name, settings, format_of, split, tmp_path):
    model, sizes = (
        save_tiny_model(name, tmp_path / "model", **settings),
        dict(zip(("tp", "pp", "ep"), split, strict=True)),
    )
    checkpoint = imported(model, tmp_path / "checkpoint", format_of, **sizes)
    assert_computes_the_same(checkpoint, built(checkpoint))


@pytest.mark.parametrize(
    ("weight_format", "sm", "cause"),
    [
        (replace(INT4_G64, has_group_index=True), 90, "no kernel for int4-g64-actorder"),
        (FP8_CHANNEL, 90, "engines have no kernel for fp8-channel"),
        (INT4, 100, "no INT4 weight-only engines"),
    ],
)
def test_a_format_without_a_kernel_is_refused_by_name(weight_format, sm, cause, trtllm, tmp_path):
    trtllm.set_gpus(sm=sm)
    model = save_tiny_model("llama", tmp_path / "model", **WIDE)
    with pytest.raises(TrtkitError, match=cause):
        built(imported(model, tmp_path / "checkpoint", lambda _: weight_format, tp=1, pp=1, ep=1))
