"""Families that keep the Hugging Face layout, from their checkpoints to trtkit's own backends.

tests/test_any_model.py holds their plain formats against transformers, with the reports on them.
"""

import json
import shutil
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from support import any_models, quantized_sources
from support.rounded_twins import stored_tensors
from support.tiny_models import TOKENS, assert_close, edit_tensors, save_tiny_model
from trtkit import LLM, machine
from trtkit.build import build
from trtkit.build.choice import BackendChooser, Demands, runs_natively
from trtkit.convert import convert
from trtkit.convert.decoder_weights import open_for_decoder
from trtkit.convert.model import open_model
from trtkit.convert.module_tree.paged import PagedNetwork
from trtkit.convert.write import write_checkpoint
from trtkit.errors import TrtkitError
from trtkit.export import export_hf, export_onnx
from trtkit.measure.own_text import text_writer
from trtkit.model import row_runs
from trtkit.model.formats import FP8, INT4, INT8, MXFP4, NVFP4
from trtkit.model.recipe import Recipe
from trtkit.quantize import quantize
from trtkit.quantize.modelopt import quantizer_for
from trtkit.runtime.device import device_for
from trtkit.runtime.executors.cpu import CpuExecutor
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.source import locate

pytestmark = pytest.mark.filterwarnings("ignore")
GPT_OSS = quantized_sources.FOLDER / "mxfp4"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: save_tiny_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))


def by_transformers(checkpoint, tokens=TOKENS):
    with torch.no_grad():
        network = PagedNetwork(open_model(locate(checkpoint)).tree_weights()).network
        return network(input_ids=torch.tensor([list(tokens)]), use_cache=False).logits[0].numpy()


def run(model, tokens=TOKENS, **options):
    """The logits, and the engine that gave them."""
    with LLM(model, device="cpu", **options) as llm:
        return llm.logits(tokens), EngineFolder(llm.folder)


def formats_in(engine):
    return {name: weight.format for name, weight in engine.mapped_weights.items() if weight.format.quantized}


def count_codes(checkpoint):
    opened = open_model(locate(checkpoint))
    return sum(np.prod(x.shape) for x in opened.weights.values() if opened.manifest.recipe.covers(x))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "granite4", "nemotron_h_moe", "glm4_moe_lite"])
def test_a_mix_of_formats_keeps_every_code(name, saved, tmp_path, monkeypatch):
    if name == "nemotron_h_moe" and transformers.__version__.startswith("5.5."):
        pytest.skip("this transformers goes wrong after the first chunk of Nemotron-H's Mamba layers")
    monkeypatch.setattr(row_runs, "RUN_ELEMENTS", 128 * 80)  # several runs a matrix
    model, recipe = open_model(locate(saved(name))), Recipe("int8", "all", tuned=True)
    covered = [weight for weight in model.weights.values() if recipe.covers(weight)]
    parts, choices = list(dict.fromkeys(x.part_name for x in covered)), (NVFP4, FP8, INT4, INT8)
    formats = {x: choices[parts.index(x.part_name) % 4] for x in covered}
    misfits = {x.part_name for x, own in formats.items() if not own.fits(*x.shape[-2:])}
    recipe = recipe.with_formats({x: own for x, own in formats.items() if x.part_name not in misfits})
    with quantizer_for(recipe, {}) as quantizer:
        checkpoint = write_checkpoint(model, tmp_path / "mixed", model.layout, "auto", quantizer)

    decoder = open_for_decoder(checkpoint)
    coded = [decoder.inventory[name] for name, own in decoder.formats.items() if own.quantized]
    assert sum(np.prod(x.shape) for x in coded) == count_codes(checkpoint)
    logits, engine = run(checkpoint)
    assert engine.backend == "native" and {x.element for x in formats_in(engine).values()} >= {"fp4", "fp8", "int8"}
    assert_close(logits, by_transformers(checkpoint), 0.02)


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5", "nemotron_h"])
def test_all_layers_take_in_the_recurrent_mixers_and_the_head(name, saved, tmp_path):
    decoder = open_for_decoder(checkpoint := quantize(saved(name), tmp_path / "checkpoint", layers="all"))
    large = {x.name for x in decoder.inventory.values() if x.role in ("attention", "ffn", "head")}
    assert {name for name, own in decoder.formats.items() if own == INT8} == large
    assert any(name.endswith(("delta.qkvz", "mamba.in")) for name in large) and not decoder.spec.tied_head

    tensors = stored_tensors(checkpoint)
    stored = "lm_head.weight" if "lm_head.weight" in tensors else next(x for x in tensors if "embed_tokens" in x)
    head = tensors[stored].float().numpy()
    assert (np.abs(decoder.block("head").dequantized() - head).max(1) <= np.abs(head).max(1) / 253.9).all()


def test_a_tied_head_is_held_once(saved):
    _, engine = run(saved("smollm3"))
    assert engine.spec.tied_head and engine.mapped_weights["head"] is engine.mapped_weights["embedding"]


def test_scales_of_activations_reach_the_engine(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("trtkit.quantize.calibration.calibration_windows", lambda *_, **__: [TOKENS])
    checkpoint = quantize(saved("ernie4_5_moe"), tmp_path / "checkpoint", quant="fp8-w8a8")
    weights, stored = EngineFolder(build(checkpoint, tmp_path / "engine").folder).weights, stored_tensors(checkpoint)
    for ours, theirs in ("0.ffn.down", "0.mlp.down_proj"), ("1.experts.up", "1.mlp.experts.2.up_proj"):
        assert weights[f"layers.{ours}"].input_scale == stored[f"model.layers.{theirs}.input_scale"].item()


@pytest.mark.parametrize("layers", [None, "all"])
def test_mxfp4_experts_stay_in_4_bits(layers):
    logits, engine = run(GPT_OSS, quantized_sources.TOKENS, layers=layers)
    by_kind = {name.split(".", 2)[-1]: own for name, own in formats_in(engine).items()}
    rest = dict.fromkeys(("qkv", "out", "head") if layers else (), INT8)
    assert by_kind == dict.fromkeys(("experts.gate", "experts.up", "experts.down"), MXFP4) | rest
    assert engine.mapped_weights["layers.0.experts.down"].values.dtype == np.uint8
    assert_close(logits, quantized_sources.expected("mxfp4")["logits"], 0.1 if layers else 0.02)


def test_only_int8_is_added_to_another_tools_codes(tmp_path):
    completed = quantize(GPT_OSS, tmp_path / "completed", layers="all")
    ours, theirs = stored_tensors(completed), stored_tensors(GPT_OSS)
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs if ".experts." in name)
    assert ours["model.layers.0.self_attn.q_proj.weight"].dtype == torch.int8
    for options in {"quant": "int4"}, {"tune": True}:
        with pytest.raises(TrtkitError, match="rounding twice"):
            quantize(GPT_OSS, tmp_path / "twice", layers="all", **options)


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_an_export_of_gpt_oss_says_why_its_experts_are_floats(quant, tmp_path, capsys):
    source = any_models.save_tiny_model("gpt_oss", tmp_path / "model")
    tensors = stored_tensors(export_hf(source, tmp_path / "out", quant=quant))
    assert {x.dtype for x in tensors.values()} == {torch.bfloat16}
    assert f"{quant} weights are dequantized to 16 bits" in capsys.readouterr().err


def test_a_checkpoint_from_before_its_family_builds():
    logits, engine = run(Path(__file__).parents[1] / "data/tree_checkpoint_format_3", quantized_sources.TOKENS)
    assert engine.backend == "native"
    assert_close(logits, quantized_sources.expected("modelopt_nvfp4_stacks")["logits"], 0.02)


def test_the_graph_is_built_from_it_too(saved, tmp_path):
    pytest.importorskip("onnxruntime")
    checkpoint = quantize(saved("ernie4_5"), tmp_path / "checkpoint")
    assert_close(run(export_onnx(checkpoint, tmp_path / "graph"))[0], by_transformers(checkpoint), 0.02)
    with pytest.raises(TrtkitError, match="its graph"):
        export_onnx(saved("qwen3_next"), tmp_path / "hybrid")


def test_packing_holds_a_few_runs_at_a_time(tmp_path, monkeypatch):
    source = save_tiny_model("olmo2", tmp_path / "model", intermediate_size=8192, num_hidden_layers=4)
    checkpoint = quantize(source, tmp_path / "checkpoint")
    monkeypatch.setattr(row_runs, "RUN_ELEMENTS", 1 << 14)
    decoder = open_for_decoder(checkpoint, verify=False)
    tracemalloc.start()
    try:
        for weight in decoder.inventory.values():
            for rows in weight.row_runs():
                decoder.block(weight.name, rows)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8192 * 128 / 2  # half of one matrix's codes


def test_files_that_only_transformers_reads_run_there(saved, tmp_path, capsys):
    source = shutil.copytree(saved("smollm3"), tmp_path / "model")
    with edit_tensors(source) as tensors:
        tensors["audio_tower.weight"] = torch.ones(2, 2)
    assert run(source)[1].backend == "transformers" and "audio_tower.weight" in capsys.readouterr().err
    with pytest.raises(TrtkitError, match=r"audio_tower\.weight.*--backend transformers runs it"):
        run(source, backend="native")


def test_a_gpu_whose_kernels_lack_a_kind_of_layer_gets_transformers(saved, tmp_path, monkeypatch, capsys):
    engine = EngineFolder(build(saved("nemotron_h"), tmp_path / "engine").folder)
    gpus = machine.Driver("13.0", (machine.Gpu("NVIDIA H100", 90, 80 << 30),), None)
    monkeypatch.setattr(machine, "driver", lambda: gpus)
    monkeypatch.setattr("trtkit.build.choice.find_spec", lambda _: True)

    def chosen(name, **demands):
        return BackendChooser(locate(saved(name)), Recipe("int8"), Demands(**demands), "run").choose()

    backend, reason = chosen("nemotron_h")
    assert backend.name == "transformers" and "the GPU's kernels do not support" in reason
    assert chosen("nemotron_h", device="cpu").backend.name == chosen("ernie4_5").backend.name == "native"
    assert build(saved("nemotron_h"), tmp_path / "other", dry_run=True).backend == "transformers"
    assert [runs_natively(locate(saved("nemotron_h")), Recipe(), x) for x in ("cpu", "cuda")] == [True, False]
    assert device_for(engine, "auto") == "cpu" and "Running on the CPU: the GPU's kernels" in capsys.readouterr().err


def test_it_writes_its_own_text_on_the_kernels(saved, tmp_path):
    with text_writer(open_model(locate(saved("qwen3_next"))), tmp_path, 2, 16, device="cpu") as (engine, _):
        assert isinstance(engine.executor, CpuExecutor)


def test_a_split_that_cuts_a_recurrent_layer_is_refused_with_those_that_work(tmp_path):
    source = save_tiny_model("qwen3_next", tmp_path / "model", num_key_value_heads=4, linear_num_key_heads=2)
    with pytest.raises(TrtkitError, match=r"2 groups of heads do not divide evenly\. Sizes of tp that work: 1, 2\."):
        convert(source, tmp_path / "out", tp=4)
    checkpoint = convert(source, tmp_path / "out", tp=2)
    assert json.loads((checkpoint / "trtkit.json").read_text())["details"]["layout"]["tp"] == 2
    assert_close(run(checkpoint)[0], by_transformers(source), 0.02)
