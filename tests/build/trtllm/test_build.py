import json
import re
import shlex
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import psutil
import pytest

from support.tiny_models import edit_config, edit_tensors, save_tiny_model, skip_if_transformers_fails
from trtkit import machine
from trtkit.build import build
from trtkit.build.trtllm import writer as engine
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.inspection import inspect
from trtkit.quantize import quantize
from trtkit.storage.engine_folder import EngineFolder

REDUCE = "all-reduce + bias + residual + RMSNorm"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Checkpoints of the tiny Llama by format, and the model itself."""
    folder = tmp_path_factory.mktemp("llama")
    model = save_tiny_model("llama", folder / "model")
    return {
        "model": model,
        "none": convert(model, folder / "none"),
        "float32": convert(model, folder / "float32", dtype="float32"),
        "fp8 tp2": quantize(model, folder / "fp8-tp2", quant="fp8", tp=2),
        **{quant: quantize(model, folder / quant, quant=quant) for quant in ("int8", "fp8", "fp8-w8a8")},
    }


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())["build_config"]


def test_a_build_in_its_own_process_makes_a_whole_engine_and_nothing_else(trtllm, stored, tmp_path, monkeypatch, capfd):
    trtllm.build_in_a_subprocess()
    monkeypatch.chdir(tmp_path)
    Path("safetensors.py").write_text("raise SystemExit('code from the current folder ran')")
    result = build(stored["fp8 tp2"], "an engine; $(x)", max_batch_size=4, max_seq_len=100)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["an engine; $(x)", "safetensors.py"]
    files = {"rank0.engine", "rank1.engine", "config.json", "generation_config.json", "build.log", "timing.cache"}
    assert set(EngineFolder(result.folder).manifest.files) == files
    assert "rank 1" in (result.folder / "build.log").read_text() and not capfd.readouterr().out
    assert EngineFolder(result.folder).manifest.details["target"]["GPU"] == "NVIDIA H100 (SM90)"
    assert "saves no GPU memory" in result.notes[0] and "fp8-w8a8" in result.notes[0]
    built = saved_config(result.folder)
    assert (built["max_batch_size"], built["max_seq_len"], built["kv_cache_type"]) == (4, 100, "paged")
    assert all(built["plugin_config"][name] for name in ("use_paged_context_fmha", "remove_input_padding"))


@pytest.mark.parametrize(("quant", "kv_cache"), [("int8", "int8"), ("fp8", "fp8")])
def test_an_8_bit_kv_cache_is_built_without_paged_context(trtllm, stored, quant, kv_cache, tmp_path, monkeypatch):
    monkeypatch.setattr("trtkit.quantize.calibration.WINDOWS", 2)
    checkpoint = quantize(stored["model"], tmp_path / "checkpoint", quant=quant, kv_cache=kv_cache, pp=2)
    result = build(checkpoint, tmp_path / "engine", backend="trtllm")
    config = json.loads((result.folder / "config.json").read_text())
    assert config["pretrained_config"]["quantization"]["kv_cache_quant_algo"] == kv_cache.upper()
    assert not saved_config(result.folder)["plugin_config"]["use_paged_context_fmha"]
    assert "8-bit KV cache" in result.fusions_off["paged context attention"]


def test_a_kv_cache_that_one_scale_would_ruin_goes_to_the_native_backend(trtllm, tmp_path, monkeypatch):
    monkeypatch.setattr("trtkit.quantize.calibration.WINDOWS", 2)
    with edit_tensors(model := save_tiny_model("qwen2", tmp_path / "model")) as tensors:
        for layer in range(2):
            tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][[14, 15, 31]] = 400
    checkpoint = quantize(model, tmp_path / "checkpoint", kv_cache="int8")
    plan = build(checkpoint, tmp_path / "engine", dry_run=True)
    assert plan.backend == "native" and "would ruin" in plan.reason
    with pytest.raises(TrtkitError, match=r"would ruin.*layers 0, 1"):
        build(checkpoint, tmp_path / "engine", backend="trtllm", dry_run=True)


def test_a_failed_build_shows_and_keeps_its_log_and_spares_the_earlier_engine(trtllm, stored, tmp_path):
    earlier = build(stored["int8"], tmp_path / "engine", max_batch_size=3).folder
    trtllm.build_in_a_subprocess()
    trtllm.break_import("libmpi.so.40: cannot open shared object file")
    with pytest.raises(TrtkitError, match=r"(?s)status 1.*libmpi.*trtkit doctor") as failure:
        build(stored["int8"], earlier)
    log = Path(str(failure.value).partition("The whole log is ")[2].partition(". `")[0])
    assert "Traceback" in log.read_text()
    assert list(tmp_path.iterdir()) == [earlier] and EngineFolder(earlier).limits.max_batch_size == 3


def test_an_interrupted_build_ends_its_process(trtllm, stored, tmp_path, monkeypatch):
    trtllm.build_in_a_subprocess()
    monkeypatch.setattr(engine, "_TRTLLM_BUILD", "import time; time.sleep(100)")
    before, during = set(psutil.Process().children()), set()

    def interrupt(_, pattern):
        if pattern != "rank*.engine":
            return []
        during.update(set(psutil.Process().children()) - before)
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "glob", interrupt)
    with pytest.raises(KeyboardInterrupt):
        build(stored["int8"], tmp_path / "engine")
    assert during and not any(process.is_running() for process in during)
    assert not list(tmp_path.iterdir())


def test_the_command_of_a_dry_run_builds_the_same_engine(trtllm, stored, tmp_path):
    checkpoint = convert(stored["int8"], tmp_path / "my model.json", tp=2)
    options = {"backend": "trtllm", "logits": True, "flags": ["--workers", "2", "--gemm_plugin=disable"]}
    plan = build(checkpoint, tmp_path / "by hand", dry_run=True, **options)
    assert not plan.folder.exists()
    program, *words = shlex.split(plan.command)
    trtllm.trtllm_build(words)
    result = build(checkpoint, tmp_path / "engine", **options)

    assert program == "trtllm-build" and (plan.fusions, plan.fusions_off) == (result.fusions, result.fusions_off)
    assert saved_config(plan.folder)["plugin_config"] == saved_config(result.folder)["plugin_config"]
    assert saved_config(result.folder)["gather_context_logits"]
    assert saved_config(result.folder)["plugin_config"]["gemm_plugin"] is None


def test_a_dry_run_needs_no_tensorrt_llm_and_a_build_says_how_to_get_it(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "trtllm", lambda: None)
    plan = build(stored["model"], tmp_path / "engine", backend="trtllm", dry_run=True)
    assert (
        plan.backend == "trtllm" and "--checkpoint_dir CHECKPOINT" in plan.command and "not installed" in plan.notes[0]
    )
    with pytest.raises(TrtkitError, match=r"not installed.*tensorrt-llm==1\.2\.1"):
        build(stored["model"], tmp_path / "engine", backend="trtllm")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("checkpoint", "gpu", "refusal"),
    [
        ("int8", "H20", None),
        ("int8", "NVIDIA RTX PRO 6000 Blackwell Server Edition", None),
        ("int8", "NVIDIA B300 SXM6 AC", r"no INT8 weight-only engines for the B300 \(SM103\)"),
        ("fp8-w8a8", "GB200", None),
        ("fp8-w8a8", "a100", "SM89 or later"),
        ("model", "T4", "SM80 or later"),
        ("model", "H300", "Unknown GPU"),
    ],
)
def test_a_dry_run_judges_a_named_gpu_as_inspect_does(checkpoint, gpu, refusal, stored, tmp_path):
    with pytest.raises(TrtkitError, match=refusal) if refusal else nullcontext():
        plan = build(stored[checkpoint], tmp_path / "engine", backend="trtllm", dry_run=True, gpu=gpu)
        assert "pass the checks for 1 x" in plan.notes[0]
    if gpu != "H300":
        verdict = inspect(stored[checkpoint], gpu=gpu).gpu_obstacles[checkpoint.replace("model", "none")]["trtllm"]
        assert re.search(refusal, verdict) if refusal else verdict is None
    with pytest.raises(TrtkitError, match="add --backend trtllm --dry-run"):
        build(stored[checkpoint], tmp_path / "engine", backend="trtllm", gpu=gpu)


def test_a_dry_run_judges_a_folder_that_has_only_a_config(tmp_path):
    model = save_tiny_model("llama", tmp_path / "model")
    (model / "model.safetensors").unlink()
    plan = partial(build, model, tmp_path / "engine", backend="trtllm", dry_run=True, gpu="H20")
    assert "Only the model's config was checked: the folder has no weights." in plan().notes
    edit_config(model, transformers_weights="other.safetensors")
    with pytest.raises(TrtkitError, match="transformers_weights"):
        plan()


def test_a_dry_run_refuses_a_gpu_that_cannot_hold_one_request(tmp_path):
    model = save_tiny_model("llama", tmp_path / "model", max_position_embeddings=2**24, head_dim=256)
    plan = partial(build, model, tmp_path / "engine", backend="trtllm", dry_run=True, max_seq_len=2**23)
    assert plan(gpu="L40").backend == "trtllm"
    with pytest.raises(TrtkitError, match=r"take 32\.0 GiB of a GPU, and the L4 has 21\.6 GiB"):
        plan(gpu="L4")


@pytest.mark.parametrize(
    "damage",
    [
        lambda model: edit_config(model, quantization_config={"quant_method": "awq"}),
        lambda model: edit_config(model, num_hidden_layers=3),
        lambda model: (model / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
    ],
)
def test_a_dry_run_refuses_what_convert_would(damage, tmp_path):
    damage(model := save_tiny_model("llama", tmp_path / "model"))
    with pytest.raises(TrtkitError) as converting:
        convert(model, tmp_path / "checkpoint")
    with pytest.raises(TrtkitError, match=re.escape(str(converting.value))):
        build(model, tmp_path / "engine", backend="trtllm", dry_run=True)


@pytest.mark.parametrize(
    ("name", "quant", "tp", "flags", "off"),
    [
        ("llama", "none", 2, [], {}),
        ("llama", "fp8", 1, [], {REDUCE: "one rank"}),
        ("llama", "int8", 2, [], {"gate + up": "INT8"}),
        ("mistral", "none", 2, [], {REDUCE: "only for Llama and Gemma 2"}),
        ("gemma2", "none", 2, [], {"gate + up": "gelu_pytorch_tanh"}),
        ("phi3", "int8", 1, [], {REDUCE: "one rank"}),
        ("mixtral", "int8", 1, ["--moe_plugin", "disable"], {REDUCE: "", "experts as one grouped GEMM": "moe"}),
        (
            "llama",
            "none",
            2,
            ["--context_fmha", "disable", "--use_fused_mlp=disable", "--reduce_fusion", "disable"],
            {"paged context attention": "--context_fmha", REDUCE: "--reduce_fusion", "gate + up": "--use_fused_mlp"},
        ),
    ],
)
def test_fusions_are_those_that_the_engine_has(name, quant, tp, flags, off, trtllm, tmp_path):
    model, output = save_tiny_model(name, tmp_path / "model"), tmp_path / "checkpoint"
    checkpoint = convert(model, output, tp=tp) if quant == "none" else quantize(model, output, quant=quant, tp=tp)
    plan, result = (build(checkpoint, tmp_path / "engine", backend="trtllm", flags=flags, dry_run=x) for x in (1, 0))
    assert plan == result and EngineFolder(result.folder).fusions == result.fusions
    assert result.fusions_off.keys() == off.keys() and all(off[key] in result.fusions_off[key] for key in off)
    assert {"QKV as one GEMM", "gate + up", REDUCE} - off.keys() <= set(result.fusions)


def test_fp8_w8a8_leaves_off_what_would_need_other_scales(trtllm, stored, tmp_path):
    plugins = saved_config(build(stored["fp8-w8a8"], tmp_path / "engine").folder)["plugin_config"]
    assert not plugins["use_fp8_context_fmha"] and not plugins["gemm_plugin"]


@pytest.mark.parametrize(
    ("checkpoint", "gpu", "backend", "reason"),
    [
        ("model", {}, "trtllm", "is installed"),
        ("int8", {"sm": 120}, "trtllm", "is installed"),
        ("fp8-w8a8", {"sm": 89}, "trtllm", "is installed"),
        ("fp8 tp2", {"sm": 80}, "trtllm", "is installed"),
        ("fp8", {}, "native", "no weight-only FP8"),
        ("int8", {"name": "NVIDIA B200", "sm": 100}, "native", "INT8.*B200"),
        ("fp8-w8a8", {"sm": 86}, "native", "SM89"),
        ("none", {"sm": 75}, "native", "SM80"),
        ("none", {"count": 0}, "native", "no NVIDIA GPU"),
        ("float32", {}, "native", "16 bits"),
    ],
)
def test_auto_says_what_it_chose_and_a_name_never_falls_back(
    checkpoint, gpu, backend, reason, trtllm, stored, tmp_path
):
    trtllm.set_gpus(**gpu)
    plan = build(stored[checkpoint], tmp_path / "engine", dry_run=True)
    assert plan.backend == backend and re.search(reason, plan.reason)
    if backend == "native" and checkpoint != "fp8":
        with pytest.raises(TrtkitError, match=reason):
            build(stored[checkpoint], tmp_path / "engine", backend="trtllm")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "settings", "options", "message"),
    [
        ("deepseek_v2", {}, {}, "latent attention layer is broken"),
        ("deepseek_v3", {}, {}, "lacks this architecture"),
        ("qwen3", {"num_key_value_heads": 4}, {}, "as many KV heads"),
        ("gemma2", {}, {"pp": 2}, "windows at this pp"),
        ("phi3", {"head_dim": 48}, {}, "would ignore head_size = 48"),
        ("gemma3", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0}}, {}, "would ignore rope.scaling = yarn"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 1.0, "attention_factor": 1.5}}, {}, "factor = 1.5"),
        ("llama", {"vocab_size": 201}, {"pp": 2}, "vocabulary of 201 at tp 1 and pp 2"),
        ("llama", {"head_dim": 40}, {}, "heads of size 40"),
        ("llama", {"hidden_size": 96, "head_dim": 32}, {}, "hidden size to be a multiple of 64"),
        ("llama", {"hidden_size": 192, "head_dim": 32}, {"tp": 2}, "multiple of 128 at tp 2, and it is 192"),
        ("llama3", {}, {"tp": 2, "layers": "all"}, "query width to be a multiple of 64"),
    ],
)
def test_what_no_machine_could_build_is_refused_even_in_a_dry_run(name, settings, options, message, trtllm, tmp_path):
    skip_if_transformers_fails(name, **settings)
    checkpoint = quantize(save_tiny_model(name, tmp_path / "model", **settings), tmp_path / "checkpoint", **options)
    with pytest.raises(TrtkitError, match=message):
        build(checkpoint, tmp_path / "engine", backend="trtllm", dry_run=True)
    assert build(checkpoint, tmp_path / "engine", dry_run=True).backend == "native"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flags": ["--output_dir", "x"]}, "use --output"),
        ({"flags": ["--workers", "2", "--max_seq=9"]}, "use --max-seq-len"),
        ({"flags": ["--build_config", "x.json"]}, "lose its own plugin settings"),
        ({"flags": ["--kv_cache_type", "continuous"]}, "paged"),
        ({"flags": ["second-model"]}, "not a flag"),
        ({"flags": ["--workers", "2"], "backend": "native"}, "the backend is native"),
    ],
)
def test_flags_that_would_undo_the_plan_are_refused(options, message, trtllm, stored, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        build(stored["int8"], tmp_path / "engine", **options)
    assert not list(tmp_path.iterdir())


def test_a_full_disk_is_found_before_the_build(trtllm, stored, tmp_path, monkeypatch):
    """The checkpoint would just fit, and its weights once dequantized do not."""
    usage = psutil.disk_usage(str(tmp_path))._replace(free=(stored["fp8"] / "rank0.safetensors").stat().st_size)
    monkeypatch.setattr("shutil.disk_usage", lambda _: usage)
    with pytest.raises(TrtkitError, match="MB free"):
        build(stored["fp8"], tmp_path / "engine", backend="trtllm")


def test_engines_are_detected_by_their_module_and_not_by_the_version(trtllm, stored, tmp_path):
    trtllm.set_version("1.3.0rc3")
    assert build(stored["int8"], tmp_path / "engine", dry_run=True).backend == "trtllm"
    trtllm.remove_engine_backend()
    assert build(stored["int8"], tmp_path / "engine", dry_run=True).backend == "native"
    with pytest.raises(TrtkitError, match=r"only its PyTorch backend.*run --backend trtllm.*export hf"):
        build(stored["int8"], tmp_path / "engine", backend="trtllm")
