"""Adapters at run time on the native kernels, against PEFT."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from support.adapters import save_adapter
from support.speculation import eager
from support.tiny_chat import save_chat_model
from support.tiny_models import TOKENS, assert_close, reference_logits, save_tiny_model
from trtkit import LLM, SamplingParams, TrtkitError, machine
from trtkit.cache import engine_for
from trtkit.cli import app
from trtkit.quantize import quantize
from trtkit.storage.manifest import read_manifest, write_manifest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
TOLERANCE = 1e-2
ADAPTERS = {
    "all": {},
    "attention": {"target_modules": ["q_proj", "v_proj"], "r": 19, "lora_alpha": 12, "use_rslora": True},
    "patterns": {"rank_pattern": {"k_proj": 1, "down_proj": 33}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}},
    "one up": {"target_modules": ["up_proj"], "layers_to_transform": [1], "safe_serialization": False},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def loras(tmp_path_factory):
    return {name: tmp_path_factory.mktemp("adapter") for name in ADAPTERS}


@pytest.fixture(scope="module")
def references(model, loras):
    return {name: save_adapter(model, loras[name], seed=i, **ADAPTERS[name]) for i, name in enumerate(ADAPTERS)}


@pytest.fixture(scope="module")
def llm(model, loras, references):
    with LLM(model, quant="none", loras=loras, prompt_lookup=False, threads=2) as llm:
        yield llm


def replies(results):
    return [result.outputs[0].token_ids for result in results]


def run(*words):
    result = CliRunner().invoke(app, ["run", *map(str, words), "--quant=none", "--json"], catch_exceptions=False)
    return [json.loads(line)["token_ids"] for line in result.stdout.splitlines()]


@pytest.mark.parametrize("name", ADAPTERS)
def test_logits_match_peft_more_closely_than_any_module_matters(name, llm, references):
    logits, reference = llm.logits(TOKENS, lora=name), references[name]
    assert_close(logits, reference_logits(reference, TOKENS), TOLERANCE)
    for key, factor in reference.named_parameters():
        if "lora_B" in key:
            kept, factor.data = factor.data, torch.zeros_like(factor)
            dropped, factor.data = reference_logits(reference, TOKENS), kept
            assert np.abs(logits - dropped).max() > 3 * TOLERANCE * dropped.std(), key


@pytest.mark.parametrize(
    ("family", "quant", "settings"),
    [
        ("llama_biases", "int8", {}),
        ("llama3", "int4", {}),
        ("gpt2", "int8", {"fan_in_fan_out": True}),
        ("phi3", "none", {}),
        ("falcon_grouped", "none", {}),
        ("gemma3_multimodal", "none", {"target_modules": ["q_proj", "v_proj", "gate_proj"]}),
        ("deepseek_v3", "none", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
    ],
)
def test_each_layout_and_format_matches_peft_on_the_same_base(family, quant, settings, tmp_path):
    source = save_tiny_model(family, tmp_path / "model")
    checkpoint = None if quant == "none" else quantize(source, tmp_path / "checkpoint", quant=quant, layers="all")
    reference = save_adapter(source, tmp_path / "adapter", checkpoint=checkpoint, **settings)
    with LLM(checkpoint or source, quant=quant, loras={"a": tmp_path / "adapter"}) as llm:
        expected = reference_logits(reference, TOKENS)
        # The INT4 kernels are as far as TOLERANCE from transformers without any adapter.
        assert_close(llm.logits(TOKENS, lora="a"), expected, TOLERANCE * (2 if quant == "int4" else 1))
        assert np.abs(llm.logits(TOKENS) - expected).max() > 10 * TOLERANCE * expected.std()


def test_a_step_that_wants_only_its_last_rows_matches_peft(llm, references):
    """Past the last attention the other rows are dropped, so the adapters' rows are numbered anew."""
    prompts = [{"prompt_token_ids": TOKENS[: 9 + index], "lora": name} for index, name in enumerate(ADAPTERS)]
    for prompt, result in zip(prompts, llm.generate(prompts, replace(GREEDY, max_tokens=1, logprobs=20)), strict=True):
        logits = reference_logits(references[prompt["lora"]], prompt["prompt_token_ids"])[-1]
        expected, found = torch.tensor(logits).log_softmax(0), result.outputs[0].logprobs[0].top
        assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=TOLERANCE)


def test_the_base_model_is_as_without_adapters(model, llm):
    with LLM(model, quant="none") as plain:
        assert np.array_equal(llm.logits(TOKENS), plain.logits(TOKENS))


def test_adapters_share_a_step_and_never_a_block(llm, monkeypatch):
    names, params = [None, *ADAPTERS, "all", None], replace(GREEDY, logprobs=0)
    alone = [
        llm.generate({"prompt_token_ids": TOKENS, "cache_salt": str(i)}, params, lora=x)[0] for i, x in enumerate(names)
    ]
    steps, submit = [], llm.engine.executor.submit
    monkeypatch.setattr(llm.engine.executor, "submit", lambda chunks: steps.append(len(chunks)) or submit(chunks))

    together = llm.generate([{"prompt_token_ids": TOKENS, "cache_salt": "all"}] * len(names), params, lora=names)

    assert max(steps) == len(names)
    assert [result.cached_tokens for result in together] == [0] * 5 + [64] * 2
    assert [result.outputs for result in together] == [result.outputs for result in alone]
    assert len(set(map(tuple, replies(together)))) == 5


def test_a_hybrid_matches_peft_and_shares_no_saved_state(tmp_path):
    source = save_tiny_model("qwen3_next", tmp_path / "model")
    targets = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "v_proj", "o_proj"]
    reference = save_adapter(source, tmp_path / "adapter", target_modules=targets)
    with LLM(source, quant="none", loras={"a": tmp_path / "adapter"}) as llm:
        base, first, again = (llm.generate(TOKENS, GREEDY, lora=name)[0] for name in (None, "a", "a"))
        assert (base.cached_tokens, first.cached_tokens) == (0, 0) and again.cached_tokens
        assert first.outputs == again.outputs != base.outputs
        assert_close(llm.logits(TOKENS, lora="a"), reference_logits(reference, TOKENS), TOLERANCE)


def test_speculation_changes_no_reply(model, loras, llm):
    prompts, names, params = [TOKENS[:9] * 3] * 3, ["all", None, "patterns"], replace(GREEDY, max_tokens=30)
    with LLM(model, quant="none", loras=loras, draft=model) as drafting:
        lengths, submit = [], eager(drafting).engine.executor.submit
        drafting.engine.executor.submit = lambda chunks: lengths.append(len(chunks[0].samples)) or submit(chunks)
        assert replies(drafting.generate(prompts, params, lora=names)) == replies(
            llm.generate(prompts, params, lora=names)
        )
    assert max(lengths) > 1


def test_each_way_to_choose_an_adapter(llm):
    messages = [{"role": "user", "content": "Hello"}]
    chosen, base = llm.chat([messages] * 2, GREEDY, lora=["all", None])
    tokens, expected = chosen.prompt_token_ids, replies([chosen])
    assert expected != replies([base])
    assert replies(llm.generate(tokens, GREEDY, lora="all")) == expected
    assert replies(llm.generate({"messages": messages, "lora": "all"}, GREEDY, lora="patterns")) == expected
    assert [token for (token,) in replies(llm.chat(messages, GREEDY, lora="all", stream=True))] == expected[0]

    with pytest.raises(TrtkitError, match=r"named 'al'. Choose from all, attention"):
        llm.generate(["a", "b"], GREEDY, lora="al")
    with pytest.raises(TrtkitError, match="one for each of the 2 prompts"):
        llm.generate(["a", "b"], GREEDY, lora=["all"])
    good, bad = llm.generate([tokens, tokens], GREEDY, lora=["all", "al"])
    assert replies([good]) == expected and "no LoRA adapter" in bad.error


def test_run_takes_one_adapter_or_lets_each_line_choose(model, loras, llm, tmp_path):
    params, names = SamplingParams(temperature=0, max_tokens=8), ["all", None, "patterns"]
    expected = replies(llm.generate(["Hello"] * 3, params, lora=names))
    lines, options = tmp_path / "lines.jsonl", [f"--lora={name}={loras[name]}" for name in ("all", "patterns")]
    lines.write_text("\n".join(json.dumps({"prompt": "Hello"} | ({"lora": x} if x else {})) for x in names))

    unnamed = shutil.copytree(loras["all"], tmp_path / "lr=1e-4")
    assert run(model, "Hello", "--raw", "--max-tokens=8", "--lora", unnamed) == expected[:1]
    assert run(model, "--input", lines, "--raw", "--max-tokens=8", *options) == expected
    with pytest.raises(TrtkitError, match="Give one --lora"):
        run(model, "Hello", *options)
    with pytest.raises(TrtkitError, match="Two adapters are named all"):
        run(model, "--input", lines, options[0], options[0])
    with pytest.raises(TrtkitError, match="is not NAME=ADAPTER"):
        CliRunner().invoke(app, ["serve", str(model), "--lora", str(unnamed)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "has DoRA's .*lora_magnitude_vector"),
        ({"modules_to_save": ["norm"]}, "replaces .*norm.* whole"),
        ({"target_modules": ["lm_head"]}, "lm_head.*cannot be done at run time"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.*cannot be done at run time"),
        ({"lora_bias": True}, "lora_bias is not supported"),
    ],
)
def test_what_only_merging_can_do_is_refused_by_name(settings, cause, model, tmp_path):
    save_adapter(model, tmp_path, **settings)
    with pytest.raises(TrtkitError, match=cause):
        LLM(model, quant="none", loras={"a": tmp_path})


def test_a_stack_of_matrices_is_refused_by_name(tmp_path):
    source = save_tiny_model("deepseek_v3", tmp_path / "model")
    save_adapter(source, tmp_path / "adapter", target_modules=["q_b_proj", "kv_b_proj"])
    with pytest.raises(TrtkitError, match=r"changes layers.0.self_attn.kv_b_proj"):
        LLM(source, quant="none", loras={"a": tmp_path / "adapter"})


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda key, tensor: (key.replace("layers.1", "layers.2"), tensor), "layers.2.* matches no matrix"),
        (lambda key, tensor: (key, tensor[:, :-1].clone() if "lora_A" in key else tensor), "does not fit"),
        (lambda key, tensor: (key, tensor / 0 if "1.mlp.up_proj.lora_B" in key else tensor), "up_proj.lora_B.* NaN"),
    ],
)
def test_an_adapter_of_another_model_or_a_diverged_one_is_refused(edit, cause, model, loras, references, tmp_path):
    file = shutil.copytree(loras["all"], tmp_path / "adapter") / "adapter_model.safetensors"
    save_file(dict(edit(*entry) for entry in load_file(loras["all"] / file.name).items()), file)
    with pytest.raises(TrtkitError, match=cause):
        LLM(model, quant="none", loras={"a": file.parent})


def test_a_rotated_base_is_refused(model, loras, references, tmp_path):
    engine = shutil.copytree(engine_for(model), tmp_path / "engine")
    manifest = read_manifest(engine)
    write_manifest(engine, replace(manifest, recipe=replace(manifest.recipe, tuned=True, rotated=True)))
    with pytest.raises(TrtkitError, match="Tuning rotated"):
        LLM(engine, loras=loras)


@pytest.mark.parametrize("options", [{"backend": "transformers"}, {"backend": "tensorrt"}, {"device": "cuda"}])
def test_other_backends_decline_before_they_build(options, model, loras, references, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path))
    with pytest.raises(TrtkitError, match="no LoRA at run time"):
        engine_for(model, loras=loras, **{"backend": "native"} | options)
    assert not list(tmp_path.glob("engines/*"))


def test_beside_a_gpu_auto_takes_the_cpu_and_says_so(model, loras, references, monkeypatch, capsys):
    monkeypatch.setattr(machine, "driver", lambda: machine.Driver("13.0", (machine.Gpu("H100", 90, 2**36),), None))
    with LLM(model, quant="none", loras=loras) as llm:
        assert (llm.backend, llm.device) == ("native", "cpu") and "no LoRA" in capsys.readouterr().err


def test_an_adapters_own_chat_template_is_pointed_out(model, loras, references, tmp_path, capsys):
    adapter = shutil.copytree(loras["all"], tmp_path / "adapter")
    for file in (*model.glob("tokenizer_config.json"), *model.glob("*.jinja")):
        shutil.copy(file, adapter)
    LLM(model, quant="none", loras={"a": adapter}).close()
    assert "another chat template" not in capsys.readouterr().err
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    LLM(model, quant="none", loras={"a": adapter}).close()
    assert "another chat template" in capsys.readouterr().err


@pytest.mark.parametrize("loras", ["folder", ["folder"], {"": "folder"}, {"a\n": "folder"}, {1: "folder"}, {"a": None}])
def test_malformed_loras_are_refused_at_once(loras):
    with pytest.raises(TrtkitError, match=r"must map names|cannot name an adapter"):
        LLM("no/such-model", loras=loras)
