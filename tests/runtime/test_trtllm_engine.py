"""LLM on the stand-in's runtime, against the native backend."""

import asyncio
import gc
import inspect
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from typer.testing import CliRunner

from support.tiny_chat import save_chat_model
from support.tiny_models import TOKENS, WINDOW, assert_close, save_tiny_model
from trtkit import LLM, SamplingParams
from trtkit.bench.hardware import Hardware
from trtkit.build import build
from trtkit.cli import app
from trtkit.convert import convert
from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.export import export_hf
from trtkit.measure import bench
from trtkit.model.recipe import Recipe
from trtkit.quantize import quantize
from trtkit.storage.manifest import read_manifest, write_manifest

GREEDY = SamplingParams(temperature=0, max_tokens=6)
PROMPTS = ["Hello", "The quick brown fox", [5, 6, 7]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def native(model):
    with LLM(model, quant="none", device="cpu") as llm:
        yield llm


@pytest.fixture(autouse=True)
def own_cache(trtllm, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))


@pytest.fixture(params=["trtllm", "trtllm-pytorch"])
def backend(request, trtllm):
    if request.param == "trtllm-pytorch":
        trtllm.remove_engine_backend()
    return request.param


def opened(model, **options):
    return LLM(model, **{"quant": "none", "backend": "trtllm"} | options)


def test_batches_and_streams_are_those_of_the_native_backend(backend, model, native, trtllm, capfd):
    with opened(model) as llm:
        assert (llm.backend, llm.device) == (backend, "cuda")
        assert llm.generate(PROMPTS, GREEDY) == native.generate(PROMPTS, GREEDY)
        assert list(llm.generate("Hi", GREEDY, stream=True)) == list(native.generate("Hi", GREEDY, stream=True))
    assert [result.streaming for result in trtllm.llm.results] == [False, False, False, True]
    assert trtllm.llm.kv_cache.enable_block_reuse and trtllm.llm.options["enable_chunked_prefill"]
    assert trtllm.llm.kv_cache.max_attention_window is None and not trtllm.llm.reports_usage
    assert trtllm.llm.is_shut_down and "trtkit-trtllm" not in [thread.name for thread in threading.enumerate()]
    assert not capfd.readouterr().out


def test_any_end_token_ends_a_reply_and_stays_in_it(model, native, tmp_path):
    reply = native.generate("Hello", GREEDY)[0].outputs[0].token_ids
    engine = build(model, tmp_path / "engine").folder
    (engine / "generation_config.json").write_text(json.dumps({"eos_token_id": [10**12, 1, reply[2]]}))
    with LLM(engine) as llm:
        [ended], [unended] = (llm.generate("Hello", replace(GREEDY, ignore_eos=x))[0].outputs for x in (False, True))
    assert (ended.token_ids, ended.finish_reason) == (reply[: reply.index(reply[2]) + 1], "stop")
    assert (unended.token_ids, unended.finish_reason) == (reply, "length")


def test_a_stop_string_or_a_closed_stream_aborts_the_request(model, native, trtllm):
    pieces = [piece.outputs[0].text for piece in native.generate("Hello", replace(GREEDY, max_tokens=20), stream=True)]
    stopping = replace(GREEDY, max_tokens=400, ignore_eos=True, stop=next(filter(str.isascii, filter(None, pieces))))
    with opened(model) as llm:
        assert llm.generate("Hello", stopping) == native.generate("Hello", stopping)
        stream = llm.generate("Hello", replace(stopping, stop=()), stream=True)
        next(stream)
        stream.close()
        results = trtllm.llm.results
        while not (results[1].aborted or results[1].finished):  # with no further call to LLM
            time.sleep(0.01)
        assert [(result.aborted, result.finished) for result in results] == [(True, False)] * 2


def test_threads_and_event_loops_can_share_an_engine(model, native):
    async def in_a_loop():
        return llm.generate(PROMPTS[0], GREEDY)

    expected = [native.generate(prompt, GREEDY) for prompt in PROMPTS]
    with opened(model) as llm, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, GREEDY), PROMPTS)) == expected
        assert asyncio.run(in_a_loop()) == expected[0]


def test_an_llm_that_is_dropped_shuts_down(model, trtllm):
    opened(model).generate("Hello", GREEDY)
    gc.collect()
    assert trtllm.llm.is_shut_down


def test_sampling_is_random_unless_it_is_seeded(model):
    def replies(**settings):
        results = llm.generate("Hello", SamplingParams(max_tokens=6, n=2, **settings))
        return [output.token_ids for output in results[0].outputs]

    with opened(model) as llm:
        first, second = replies()
        assert first != second
        assert replies(seed=-2) == replies(seed=-2, top_k=10**6) != replies(seed=5)


def test_penalties_leave_out_the_prompt_or_are_refused(model, trtllm, monkeypatch):
    params = replace(GREEDY, presence_penalty=0.5, repetition_penalty=1.2)
    with opened(model) as llm:
        llm.generate([5, 6, 7], params)
    sent = trtllm.llm.results[0].params
    assert (sent.presence_penalty, sent.repetition_penalty, sent.prompt_ignore_length) == (0.5, 1.2, 3)

    older = [x for x in type(sent).__signature__.parameters.values() if x.name != "prompt_ignore_length"]
    monkeypatch.setattr(type(sent), "__signature__", inspect.Signature(older))
    with opened(model) as llm, pytest.raises(TrtkitError, match="would count the prompt"):
        llm.generate([5, 6, 7], params)


def test_a_top_k_that_it_would_lower_is_refused(tmp_path):
    with opened(save_tiny_model("llama", tmp_path / "model", vocab_size=2000)) as llm:
        good, bad = llm.generate([[1], [1]], [SamplingParams(max_tokens=1, top_k=k) for k in (1024, 1025)])
    assert good.error is None and "at most 1024" in bad.error


@pytest.mark.parametrize("setting", [{"min_p": 0.1}, {"repetition_penalty": 1.1}, {"seed": 0}])
def test_what_the_pytorch_backend_would_ignore_is_refused(setting, model, trtllm):
    trtllm.remove_engine_backend()
    with opened(model) as llm, pytest.raises(TrtkitError, match=f"would ignore {min(setting)}"):
        llm.generate("Hello", SamplingParams(**setting))
    trtllm.set_version("1.4.0rc1")
    with opened(model) as llm:
        llm.generate("Hello", SamplingParams(max_tokens=1, **setting))
    assert setting.items() <= vars(trtllm.llm.results[0].params).items()


def test_a_prompt_is_scored_with_or_without_a_reply(backend, model, native):
    def scored(llm, params, streams):
        request = llm.engine.prepare(TOKENS[:9], params)
        request.listener = (lambda *_: False) if streams else None
        with llm.shared.running([request]):
            llm.shared.run_until(lambda: request.finish_reason)
        assert len(request.reply) == params.max_tokens and request.finish_reason == "length"
        return request.prompt_logprobs

    with opened(model, logits=True) as llm:
        for max_tokens, streams in (0, False), (3, True):
            params = replace(GREEDY, max_tokens=max_tokens, prompt_logprobs=2, ignore_eos=True)
            found, expected = scored(llm, params, streams), scored(native, params, streams)
            assert [x.chosen for x in found] == pytest.approx([x.chosen for x in expected], abs=0.02)
            assert [list(x.top) for x in found] == [list(x.top) for x in expected]
    with opened(model) as llm, pytest.raises(TrtkitError, match="neither logits nor"):
        llm.generate("Hello", params)


def test_logit_bias_is_passed_on_and_min_tokens_only_where_it_cannot_fail(backend, model):
    with opened(model, logits=True) as llm:
        params = replace(GREEDY, logit_bias={7: 100}, min_tokens=2, ignore_eos=True)
        assert llm.generate("Hello", params)[0].outputs[0].token_ids == [7] * 6
        for change, cause in ({"ignore_eos": False}, "min_tokens"), ({"logprobs": 0}, "count logit_bias"):
            with pytest.raises(TrtkitError, match=cause):
                llm.generate("Hello", replace(params, **change))


def test_logits_must_be_asked_for_and_cost_block_reuse(backend, trtllm, tmp_path):
    """Among so few tokens, the zero logit that pads them would take a large share of the probability."""
    trtllm.set_gpus(count=2)
    checkpoint = convert(save_tiny_model("llama", tmp_path / "model", vocab_size=11), tmp_path / "split", tp=2)
    tokens = [token % 11 for token in TOKENS]
    with opened(checkpoint) as llm:
        for call in (lambda: llm.logits(tokens), lambda: llm.generate([1], replace(GREEDY, logprobs=0))):
            with pytest.raises(TrtkitError, match="--logits" if backend == "trtllm" else "logits=True"):
                call()

    with opened(checkpoint, logits=True) as llm, LLM(checkpoint, device="cpu") as native:
        assert llm.logits(tokens).dtype == np.float32 and not trtllm.llm.kv_cache.enable_block_reuse
        assert_close(llm.logits(tokens), native.logits(tokens))
        for count in (0, 3):
            found, expected = (x.generate([9], replace(GREEDY, logprobs=count))[0].outputs[0] for x in (llm, native))
            for ours, theirs in zip(found.logprobs, expected.logprobs, strict=True):
                assert ours.chosen == pytest.approx(theirs.chosen, abs=1e-2) and list(ours.top) == list(theirs.top)
            pieces = llm.generate([9], replace(GREEDY, logprobs=count), stream=True)
            assert [piece.outputs[0].logprobs[0] for piece in pieces] == found.logprobs


@pytest.mark.parametrize(("name", "windows"), [("mistral", [WINDOW]), ("gemma3", [WINDOW, WINDOW, 512])])
def test_sliding_windows_are_set_at_run_time(name, windows, trtllm, tmp_path):
    source = save_tiny_model(name, tmp_path / "model")
    with opened(source) as llm, LLM(source, quant="none", device="cpu") as native:
        assert llm.generate(TOKENS, GREEDY) == native.generate(TOKENS, GREEDY)
    assert trtllm.llm.kv_cache.max_attention_window == windows


@pytest.mark.parametrize(
    ("name", "release", "longest"),
    [
        ("mistral", "1.2.1", WINDOW),
        ("mistral", "1.4.0rc1", 512),
        ("phi3", "1.4.0rc1", WINDOW),
        ("gemma3", "1.2.1", 512),
    ],
)
def test_the_pytorch_backend_stops_at_a_window_that_it_would_not_apply(name, release, longest, trtllm, tmp_path):
    trtllm.remove_engine_backend()
    trtllm.set_version(release)
    source, prompt = save_tiny_model(name, tmp_path / "model"), TOKENS[: longest - 6]
    with opened(source) as llm, LLM(source, quant="none", device="cpu") as native:
        assert llm.generate(prompt, GREEDY) == native.generate(prompt, GREEDY)
        with pytest.raises(ContextLengthError, match=f"limit is {longest}"):
            llm.generate([1] * longest, GREEDY)


def test_a_small_step_still_holds_a_chunk_of_a_long_prompt(backend, trtllm, tmp_path):
    name = "mistral" if backend == "trtllm" else "gemma3"
    with opened(save_tiny_model(name, tmp_path / "model"), max_num_tokens=64, max_batch_size=4) as llm:
        assert llm.generate([1] * 300, replace(GREEDY, max_tokens=1))[0].outputs[0].token_ids
    assert (trtllm.llm.chunk, trtllm.llm.max_num_tokens) == (256, 259)


def test_an_engine_whose_step_holds_no_chunk_refuses_a_longer_prompt(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("trtkit.build.trtllm.building.step_tokens", lambda limits: 0)
        engine = build(save_tiny_model("mistral", tmp_path / "model"), tmp_path / "engine", max_num_tokens=64).folder
    with LLM(engine) as llm, pytest.raises(ContextLengthError, match=r"65 tokens.*take 64"):
        llm.generate([1] * 65, GREEDY)


def test_a_folder_of_the_first_revision_is_refused_only_where_it_was_wrong(trtllm, tmp_path):
    trtllm.set_gpus(count=2)
    checkpoint = convert(save_tiny_model("falcon_grouped", tmp_path / "model", bias=True), tmp_path / "whole")
    for tp in (1, 2):
        engine = build(convert(checkpoint, tmp_path / "split", tp=tp), tmp_path / "engine").folder
        manifest = read_manifest(engine)
        write_manifest(
            engine, replace(manifest, details={k: x for k, x in manifest.details.items() if k != "revision"})
        )
        with pytest.raises(TrtkitError, match="earlier trtkit") if tp == 2 else nullcontext():
            LLM(engine).close()


def test_the_pytorch_backend_takes_int8_where_its_release_and_gpu_can(model, trtllm, tmp_path):
    trtllm.remove_engine_backend()
    exported = export_hf(model, tmp_path / "exported")
    trtllm.set_gpus("NVIDIA B200", 100)
    opened(model, quant="int8").close()
    trtllm.set_gpus("NVIDIA GeForce RTX 5090", 120)
    for source in (model, exported):
        with pytest.raises(TrtkitError, match="orders INT8 weights wrongly"):
            opened(source, quant="int8")
    trtllm.set_version("1.4.0rc1")
    LLM(exported).close()


def test_a_kept_gate_and_up_turn_off_the_fusion_that_needs_their_scale(model, trtllm, tmp_path, monkeypatch):
    trtllm.set_gpus(count=2)
    monkeypatch.setattr("trtkit.quantize.Recipe", partial(Recipe, kept=("layers.1.ffn.gate_up",)))
    monkeypatch.setattr("trtkit.quantize.calibration.calibration_windows", lambda *_: [TOKENS])
    with LLM(export_hf(quantize(model, tmp_path / "fp8", quant="fp8-w8a8", tp=2), tmp_path / "exported")) as llm:
        assert llm.generate([1], GREEDY)[0].outputs[0].token_ids


def test_a_cache_salt_reaches_tensorrt_llm_and_the_users_choice_of_telemetry_stands(model, trtllm, monkeypatch):
    monkeypatch.setenv("TRTLLM_NO_USAGE_STATS", "0")
    with opened(model) as llm:
        request = llm.engine.prepare([5, 6], GREEDY)
        request.cache_salt = "a caller"
        llm.engine.add(request)
        while llm.engine.busy:
            llm.engine.step()
    assert trtllm.llm.results[0].cache_salt == "a caller" and trtllm.llm.reports_usage


@pytest.mark.parametrize(
    ("options", "tokens", "longest"),
    [
        ({}, 256, 128),
        ({"max_batch_size": 1}, 128, 128),
        ({"max_seq_len": 64}, 160, 64),
        ({"kv_cache_tokens": 50}, 82, 50),
    ],
)
def test_the_kv_pool_is_no_larger_than_the_limits_can_use(options, tokens, longest, model, trtllm, tmp_path):
    """But for the one block more that TensorRT-LLM demands below an engine's own length."""
    with LLM(build(model, tmp_path / "engine", max_batch_size=2, max_seq_len=128).folder, **options) as llm:
        fitting, too_long = llm.generate([[1] * (longest - 2), [1] * longest], GREEDY)
    assert trtllm.llm.kv_cache.max_tokens == tokens and trtllm.llm.options["fail_fast_on_attention_window_too_large"]
    assert len(fitting.outputs[0].token_ids) == 2 and f"{longest} tokens" in too_long.error


def test_without_paged_context_a_prompt_must_fit_one_step(model, trtllm, tmp_path):
    flags = ["--use_paged_context_fmha", "disable"]
    with LLM(build(model, tmp_path / "engine", max_num_tokens=64, flags=flags).folder) as llm:
        fitting, too_long = llm.generate([[1] * 64, [1] * 65], replace(GREEDY, max_tokens=1))
    assert fitting.error is None and "65 tokens" in too_long.error and not trtllm.llm.kv_cache.enable_block_reuse


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.set_version("1.2.2"), r"TensorRT-LLM 1\.2\.1, and this machine has 1\.2\.2"),
        (lambda x: x.set_gpus("NVIDIA L4", 89, 2), r"H100 \(SM90\), and this machine has NVIDIA L4 \(SM89\)"),
        (lambda x: x.set_gpus(count=1), "split over 2 GPUs, and this machine shows 1"),
        (lambda x: x.set_gpus(count=0), "no NVIDIA GPU"),
        (lambda x: x.remove_engine_backend(), "only its PyTorch backend"),
        (lambda x: (x.break_import("no libmpi"), x.forget()), r"could not start: no libmpi\n`trtkit doctor`"),
    ],
)
def test_an_engine_for_another_machine_is_refused(change, message, model, trtllm, tmp_path):
    engine = build(convert(model, tmp_path / "split", tp=2), tmp_path / "engine").folder
    trtllm.set_gpus(count=2)
    with LLM(shutil.move(engine, tmp_path / "moved")) as llm:
        llm.generate("Hello", GREEDY)
    change(trtllm)
    with pytest.raises(TrtkitError, match=message):
        LLM(tmp_path / "moved")


def test_a_request_that_it_refuses_or_trims_harms_no_other(backend, model, native, trtllm):
    with opened(model) as llm:
        trtllm.llm.lowered_max_seq_len = 7
        refused, trimmed = llm.generate([[5] * 7, [5, 6, 7]], GREEDY)
        pieces = list(llm.generate([5, 6, 7], GREEDY, stream=True))
    four = replace(GREEDY, max_tokens=4)
    assert "must be greater than 0" in refused.error and trimmed.outputs == native.generate([5, 6, 7], four)[0].outputs
    assert pieces == list(native.generate([5, 6, 7], four, stream=True))


def test_a_failure_reaches_every_caller(model, trtllm):
    with opened(model) as llm:
        trtllm.llm.failure = "CUDA out of memory"
        stream = llm.generate("Hello", GREEDY, stream=True)
        for call in (lambda: llm.generate("Hello", GREEDY), lambda: next(stream)):
            with pytest.raises(TrtkitError, match="TensorRT-LLM failed: CUDA out of memory"):
                call()


def test_auto_builds_once_for_each_machine_and_takes_only_what_can_run(model, trtllm, tmp_path, capsys):
    def chosen(source=model, **options):
        with LLM(source, **options) as llm:
            return llm.backend, llm.folder

    first = chosen()
    assert first[0] == "trtllm" and "Why trtllm" in capsys.readouterr().err and chosen() == first
    trtllm.set_gpus("NVIDIA L4", 89)
    assert chosen()[1] != first[1]
    split = convert(model, tmp_path / "split", tp=2)
    assert chosen(split)[0] == chosen(quant="fp8")[0] == chosen(device="cpu")[0] == "native"
    trtllm.set_gpus("NVIDIA A100", 80)
    assert chosen(kv_cache="fp8")[0] == "native"
    for source, options, message in (
        (split, {"backend": "trtllm"}, "split over 2 GPUs"),
        (model, {"backend": "trtllm", "device": "cpu"}, "only on a GPU"),
        (first[1], {"backend": "native"}, "is a trtllm engine"),
    ):
        with pytest.raises(TrtkitError, match=message):
            LLM(source, **options)


def test_an_export_runs_on_the_pytorch_backend_with_its_split(trtllm, tmp_path):
    trtllm.set_gpus(count=4)
    checkpoint = convert(save_tiny_model("mixtral", tmp_path / "model"), tmp_path / "split", tp=2, ep=2, pp=2)
    with LLM(export_hf(checkpoint, tmp_path / "exported"), max_batch_size=300) as llm:
        assert llm.backend == "trtllm-pytorch" and llm.generate([1], GREEDY)[0].outputs[0].token_ids
    kinds = ("tensor", "pipeline", "moe_tensor", "moe_expert")
    assert [trtllm.llm.options[f"{kind}_parallel_size"] for kind in kinds] == [2, 2, 1, 2]


def test_bench_times_the_same_way(model, trtllm, monkeypatch):
    monkeypatch.setattr(Hardware, "of", lambda device, threads: Hardware(device, lambda: 1e9, lambda: 0))
    measured = bench(model, concurrency=2, input_len=4, output_len=3, runs=1)
    assert (measured.backend, measured.device) == ("trtllm", "cuda") and measured.decode_tokens_per_s > 0
    assert [len(result.outputs[0].token_ids) for result in trtllm.llm.results] == [3] * 4


def test_the_commands(model, trtllm, tmp_path):
    def succeeded(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    checkpoint, engine, text = tmp_path / "checkpoint", tmp_path / "engine", tmp_path / "text"
    text.write_text("Some text to calibrate on.")
    succeeded("quantize", model, "-o", checkpoint, "--quant", "fp8-w8a8", "--text", text)
    plan = succeeded("build", checkpoint, "-o", engine, "--dry-run", "--logits", "--", "--workers", "2")
    assert plan.rstrip().endswith("--gather_context_logits --workers 2") and not engine.exists()
    succeeded("build", checkpoint, "-o", engine, "--backend", "trtllm", "--logits")
    assert "trtllm" in succeeded("inspect", engine)
    succeeded("export", "hf", checkpoint, "-o", tmp_path / "exported")
    for folder in (engine, tmp_path / "exported"):
        line = succeeded("run", folder, "Hi", "--max-tokens", 2, "--ignore-eos", "--json", "--logprobs", 1)
        assert len(json.loads(line.splitlines()[-1])["logprobs"]) == 2
        assert "fp8" in succeeded("inspect", folder)
