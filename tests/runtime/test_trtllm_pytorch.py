"""What only TensorRT-LLM's PyTorch backend does, on the stand-in."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from support import any_models
from support.checkpoints import whole_weights
from support.plain_ops import plain_logits
from support.tiny_chat import save_chat_model
from support.tiny_models import TOKENS, assert_close, edit_config, save_tiny_model
from support.tiny_tokenizers import TEMPLATE
from trtkit import LLM, SamplingParams
from trtkit.build.trtllm.pytorch.serving import serve_command
from trtkit.cache import engine_for
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.export import export_hf
from trtkit.model.weights import Weight
from trtkit.quantize import quantize
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.tensorfile import TensorFile

GREEDY = SamplingParams(temperature=0, max_tokens=4)
PYTORCH = "trtllm-pytorch"


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Models that are stored in the Hugging Face layout, by type."""
    root = tmp_path_factory.mktemp("any")
    return lambda kind: root / kind if (root / kind).exists() else any_models.save_tiny_model(kind, root / kind)


@pytest.fixture(autouse=True)
def own_cache(trtllm, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))


def edited(model, tmp_path, **settings):
    edit_config(folder := shutil.copytree(model, tmp_path / "edited"), **settings)
    return folder


def codes_in(folder):
    tensors = TensorFile(folder / "model.safetensors").tensors
    return {name for name, info in tensors.items() if name.endswith("weight") and info.dtype.itemsize == 1}


@pytest.mark.parametrize("kind", ["exaone4", "qwen3_next", "hunyuan_v1_dense"])
def test_auto_runs_a_model_without_a_family_and_checks_it_once(kind, tiny, trtllm):
    replies = []
    for requests in (2, 1):
        with LLM(tiny(kind)) as llm:
            assert llm.backend == PYTORCH and codes_in(llm.folder)
            replies.append(llm.generate([5, 6, 7], GREEDY)[0].outputs[0].token_ids)
        assert len(trtllm.llm.results) == requests
    with LLM(tiny(kind), backend="transformers", device="cpu") as llm:
        assert replies == [llm.generate([5, 6, 7], GREEDY)[0].outputs[0].token_ids] * 2


def test_a_window_that_tensorrt_llm_leaves_out_fails_the_check_every_time(tiny, trtllm, tmp_path, monkeypatch):
    from tensorrt_llm import exported

    monkeypatch.setattr(exported, "_APPLY_WINDOWS", ())
    model = edited(tiny("starcoder2"), tmp_path, sliding_window=48)  # longer than the check's own text
    for _ in range(2):
        with pytest.raises(TrtkitError, match="from those of transformers"):
            LLM(model, quant="none")
        assert trtllm.llm.is_shut_down


@pytest.mark.parametrize(
    ("kind", "settings", "options", "cause"),
    [
        ("persimmon", {}, {}, "has no PersimmonForCausalLM"),
        ("seed_oss", {"hidden_act": "gelu"}, {}, "hidden_act = gelu"),
        ("exaone4", {"layer_types": ["full_attention", "sliding_attention"] * 2}, {}, "layer_types"),
        ("qwen3_next", {}, {"quant": "int4"}, "routed experts"),
        ("gpt_oss", {}, {"pp": 2}, "2 pipeline stages"),
        ("seed_oss", {}, {"tp": 4}, "num_key_value_heads of 2.*choose a --tp of 1, 2"),
    ],
)
def test_what_its_class_would_get_wrong_is_refused(kind, settings, options, cause, tiny, trtllm, tmp_path):
    trtllm.set_gpus(count=4)
    with pytest.raises(TrtkitError, match=cause):
        LLM(edited(tiny(kind), tmp_path, **settings), backend="trtllm", **options)
    assert not list(tmp_path.glob("home/engines/*"))


def test_a_model_that_it_lacks_is_exported_for_other_runtimes(tiny, tmp_path, capsys):
    for name, model in (("persimmon", tiny("persimmon")), ("gpt2", save_tiny_model("gpt2", tmp_path / "model"))):
        folder = export_hf(model, tmp_path / name)
        assert codes_in(folder) and serve_command(folder) is None and "other runtimes" in capsys.readouterr().err
        with pytest.raises(TrtkitError, match="has no"):
            LLM(folder)


def test_parts_whose_codes_its_class_cannot_load_are_dequantized(tiny, tmp_path, capsys):
    folder = export_hf(tiny("qwen3_next"), tmp_path / "hybrid", layers="all")
    assert {name.split(".")[3] for name in codes_in(folder)} == {"mlp", "self_attn"}
    assert "linear_attn" in capsys.readouterr().err
    assert json.loads((folder / "config.json").read_text())["full_attention_interval"] == 4
    assert not codes_in(export_hf(tiny("starcoder2"), tmp_path / "biased"))  # before 1.4 it drops an INT8 layer's bias


def test_the_serve_command_carries_the_split_and_the_cache_settings(tiny, tmp_path):
    checkpoint = convert(tiny("qwen3_next"), tmp_path / "checkpoint", tp=2, ep=2)
    folder = export_hf(checkpoint, tmp_path / "it's $HERE")
    program = tmp_path / "trtllm-serve"
    shown = "print(json.dumps([sys.argv[1:], json.load(sys.stdin), os.environ['TRTLLM_NO_USAGE_STATS']]))"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -S -c {shlex.quote(f"import json, os, sys; {shown}")} "$@"')
    program.chmod(0o755)
    output = subprocess.check_output(serve_command(folder), shell=True, env={"PATH": str(tmp_path)})
    arguments = [str(folder), "--tp_size=2", "--ep_size=2", "--extra_llm_api_options=/dev/stdin"]
    assert json.loads(output) == [arguments, {"kv_cache_config": {"enable_block_reuse": False}}, "1"]


def test_auto_takes_it_where_engines_are_missing_or_lack_the_model(chat, trtllm, tmp_path):
    def chosen(model, **options):
        return EngineFolder(engine_for(model, quant="none", **options)).backend

    deepseek = save_tiny_model("deepseek_v3", tmp_path / "deepseek", kv_lora_rank=512, qk_rope_head_dim=64)
    assert (chosen(chat), chosen(deepseek), chosen(deepseek, backend="trtllm")) == ("trtllm", PYTORCH, PYTORCH)
    trtllm.remove_engine_backend()
    assert chosen(chat) == PYTORCH
    assert chosen(save_tiny_model("mistral", tmp_path / "windowed", head_dim=32)) == "native"


def test_a_reply_follows_its_schema(chat, tmp_path):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    params = SamplingParams(temperature=0, max_tokens=30, json_schema=schema)
    with LLM(export_hf(chat, tmp_path / "exported", quant="none")) as llm:
        output = llm.generate("Hi", params)[0].outputs[0]
        assert output.text in ('{"a": 1}', '{"a": 2}') and output.finish_reason == "stop"
        for guide in {"regex": "ab|ba"}, {"choices": ["ab", "ba"]}:
            assert llm.generate("Hi", SamplingParams(temperature=0, **guide))[0].outputs[0].text in ("ab", "ba")
        with pytest.raises(TrtkitError, match="cannot be enforced"):
            llm.generate("Hi", SamplingParams(json_schema={"type": "array", "uniqueItems": True}))
    with LLM(chat, quant="none") as llm:
        for guided in params, SamplingParams(regex="a"):
            with pytest.raises(TrtkitError, match="export hf"):
                llm.generate("Hi", guided)


def test_a_required_tool_call_is_held_to_its_schema(chat, tmp_path):
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    options = {"tool_choice": "required", "parallel_tool_calls": False}
    options["tools"] = [{"type": "function", "function": {"name": "f", "description": "A", "parameters": schema}}]
    with LLM(export_hf(chat, tmp_path / "exported", quant="none")) as llm:
        llm.tokenizer.set_chat_template(
            "Respond with <|tool_call|> followed by a JSON list of tools used.{{ tools | tojson }}" + TEMPLATE
        )
        output = llm.chat([{"role": "user", "content": "Hi"}], replace(GREEDY, max_tokens=99), **options)[0].outputs[0]
    assert [(call.name, json.loads(call.arguments)) for call in output.tool_calls] == [("f", {"a": 1})]
    assert output.finish_reason == "tool_calls"


@pytest.mark.parametrize(("version", "method"), [("1.2.1", "NGramDecodingConfig"), ("1.4.0", "SADecodingConfig")])
def test_prompt_lookup_is_the_method_that_the_release_has(version, method, chat, trtllm):
    trtllm.set_version(version)
    with LLM(chat, quant="none", prompt_lookup=True, logits=True) as llm:
        drafts = trtllm.llm.options["speculative_config"]
        assert type(drafts).__name__ == method and not getattr(drafts, "is_public_pool", False)
        assert llm.generate("Hi", GREEDY)[0].outputs[0].token_ids
        with pytest.raises(TrtkitError, match="may ignore logprobs"):
            llm.generate("Hi", SamplingParams(logprobs=1))


def test_a_draft_model_is_exported_for_it(chat, trtllm, tmp_path):
    with LLM(chat, draft=chat):
        drafts = trtllm.llm.options["speculative_config"]
        assert EngineFolder(drafts.speculative_model).backend == PYTORCH and drafts.allow_advanced_sampling
    with pytest.raises(TrtkitError, match="vocabulary of the same size"):
        LLM(chat, draft=save_tiny_model("llama", tmp_path / "other", vocab_size=201))


def test_an_fp8_cache_is_passed_on_and_checked(chat, trtllm):
    trtllm.remove_engine_backend()
    with LLM(chat, kv_cache="fp8") as llm:
        assert (llm.backend, trtllm.llm.kv_cache.dtype, len(trtllm.llm.results)) == (PYTORCH, "fp8", 1)
    with pytest.raises(TrtkitError, match="int8 KV cache"):
        LLM(chat, kv_cache="int8", backend="trtllm")


def test_a_split_is_chosen_at_run_time(trtllm, tmp_path):
    trtllm.set_gpus(count=4)
    model = save_tiny_model("mixtral", tmp_path / "model", head_dim=32, intermediate_size=192)
    with LLM(model, ep=2, pp=2) as llm:
        kinds = ("tensor", "pipeline", "moe_tensor", "moe_expert")
        assert [trtllm.llm.options[f"{kind}_parallel_size"] for kind in kinds] == [2, 2, 1, 2]
    with pytest.raises(TrtkitError, match="do not suit this split"):  # a rank's 96 columns are no whole tiles
        LLM(llm.folder, tp=2)
    with LLM(model, tp=2) as other:
        assert other.folder != llm.folder
    with pytest.raises(TrtkitError, match="splitting"):
        LLM(model, tp=2, backend="native")


@pytest.mark.parametrize(("quant", "sm", "wrong_sm"), [("int4", 90, 120), ("nvfp4-w4a4", 100, 90), ("nvfp4", 90, 75)])
def test_a_4_bit_export_computes_the_same(quant, sm, wrong_sm, chat, trtllm, tmp_path):
    text = tmp_path / "text"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 400)
    checkpoint = quantize(
        chat, tmp_path / "checkpoint", quant=quant, layers="all", text=text if "a4" in quant else None
    )
    folder = export_hf(checkpoint, tmp_path / "exported")
    assert bool(codes_in(folder)) == (quant != "nvfp4")
    trtllm.set_gpus(sm=sm)
    stored = Checkpoint(checkpoint)
    weights = {name: Weight.floats(weight.dequantized()) for name, weight in whole_weights(stored).items()}
    with LLM(folder, logits=True) as llm:
        assert_close(llm.logits(TOKENS[:20]), plain_logits(stored.spec, weights, TOKENS[:20]), 0.03)
    trtllm.set_gpus(sm=wrong_sm)
    with pytest.raises(TrtkitError, match=f"SM{wrong_sm}"):
        LLM(folder)
