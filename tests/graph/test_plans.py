"""Real plans, from the real TensorRT-RTX. Only the last test runs one, where there is a GPU."""

import ast
import ctypes
import inspect
import json
import re
import shutil

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from support.fake_cuda import fake_cuda
from support.graphs import COVERED, LIMITS, assert_fused, mean_kl, scheduled_logits
from support.tiny_chat import save_chat_model
from support.tiny_models import TINY_MODELS, TOKENS, save_tiny_model
from trtkit import LLM, TrtkitError, doctor, machine
from trtkit.build import build
from trtkit.build.tensorrt import plan, target
from trtkit.build.tensorrt import writer as engine
from trtkit.build.tensorrt.target import RTX, STANDARD, PlanTarget, choose_target
from trtkit.cli import app
from trtkit.quantize import quantize
from trtkit.runtime.executors import tensorrt_session
from trtkit.serve import export_triton

api = pytest.importorskip(RTX)
RTX4090 = {"backend": "tensorrt", "gpu": "rtx4090", **LIMITS}


@pytest.fixture
def gpus(monkeypatch):
    ask = machine.driver

    def set_gpus(*found):
        with monkeypatch.context() as patch:
            patch.setattr(ctypes, "CDLL", lambda _: fake_cuda(gpus=found))
            driver = ask()
        monkeypatch.setattr(machine, "driver", lambda: driver)

    set_gpus()
    return set_gpus


@pytest.fixture
def installed(monkeypatch):
    versions, real = {}, target.library_version
    monkeypatch.setattr(target, "library_version", lambda name: versions.get(name, real(name)))
    return versions


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    return build(save_chat_model(folder / "model"), folder / "engine", **RTX4090).folder


@pytest.mark.parametrize("name", COVERED)
def test_each_family_has_its_gemms_and_attention_fused(name, checkpoint_of, gpus, tmp_path):
    checkpoint = checkpoint_of(name)
    is_fp8 = json.loads((checkpoint / "trtkit.json").read_text())["recipe"]["quant"] == "fp8"
    cards = ["rtx4090", "rtx5090"] if is_fp8 else ["a100", "rtx3090", "sm121"]
    result = build(checkpoint, tmp_path / "engine", **RTX4090 | {"gpu": cards[len(name) % len(cards)]})
    assert_fused(result, checkpoint)


def test_a_long_context_builds(gpus, tmp_path):
    model = save_tiny_model("llama", tmp_path / "model", num_hidden_layers=1, max_position_embeddings=2**17)
    result = build(model, tmp_path / "engine", backend="tensorrt", gpu="rtx4090", max_seq_len=2**17)
    assert len(result.profiles) == 3 and "attention as one kernel" in result.fusions


@pytest.mark.parametrize(("heads", "size"), [(2, 32), (4, 100)])
def test_heads_that_the_kernel_for_decoding_does_not_take(heads, size, gpus, tmp_path):
    model = save_tiny_model("llama", tmp_path / "model", num_hidden_layers=1, num_attention_heads=heads, head_dim=size)
    assert "attention as one kernel" in build(model, tmp_path / "engine", backend="tensorrt", gpu="rtx4090").fusions


def test_the_command_prints_the_target_and_the_fusions(checkpoint_of, gpus, tmp_path):
    words = ["build", str(checkpoint_of("llama")), "-o", str(tmp_path / "engine"), "--backend", "tensorrt"]
    planned = CliRunner().invoke(app, [*words, "--gpu", "rtx4090", "--dry-run"]).stdout
    assert "SM89, by TensorRT-RTX" in planned and "256 x 1 new tokens" in planned and not any(tmp_path.iterdir())
    assert "dequantize + GEMM" in CliRunner().invoke(app, [*words, "--gpu", "rtx4090"]).stdout
    assert {path.name for path in (tmp_path / "engine").iterdir()} == {
        "model.plan",
        "generation_config.json",
        "trtkit.json",
    }


@pytest.fixture
def edit_graph(monkeypatch):
    def install(edit):
        def edited(graph, *arguments):
            model = onnx.load(graph, load_external_data=False)
            edit(model.graph)
            graph.write_bytes(model.SerializeToString())
            return plan.write_plan(graph, *arguments)

        monkeypatch.setattr(engine, "write_plan", edited)

    return install


def add_an_unused_input(graph):
    graph.input.append(onnx.helper.make_tensor_value_info("spare", onnx.TensorProto.FLOAT, [1]))


def make_attention_causal(graph):
    next(node for node in graph.node if node.op_type == "Attention").attribute.append(
        onnx.helper.make_attribute("is_causal", 1)
    )


@pytest.mark.parametrize(("edit", "message"), [(add_an_unused_input, "spare"), (make_attention_causal, "mask")])
def test_a_fault_in_the_log_fails_the_build(edit, message, edit_graph, checkpoint_of, gpus, tmp_path):
    edit_graph(edit)
    with pytest.raises(TrtkitError, match=f"(?is)TensorRT could not.*{message}"):
        build(checkpoint_of("llama"), tmp_path / "engine", **RTX4090)
    assert not any(tmp_path.iterdir())


def test_a_fusion_that_tensorrt_did_not_make_is_not_listed(gpus, tmp_path):
    odd = quantize(save_tiny_model("llama", tmp_path / "model", intermediate_size=201), tmp_path / "checkpoint")
    result = build(odd, tmp_path / "engine", **RTX4090)
    assert "dequantize + GEMM" not in result.fusions and "of 6 places" in result.fusions_off["dequantize + GEMM"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": None}, "no NVIDIA GPU was found.*--gpu rtx4090"),
        ({"gpu": "h100"}, "no SM90 target.*only on the GPU itself"),
        ({"gpu": "t4"}, "SM80 or later"),
        ({"gpu": "rtx3090"}, "FP8 weights from SM89"),
        ({"gpu": "rtx9"}, "Unknown GPU"),
        ({"flags": ["--workers", "2"]}, "the backend is tensorrt"),
    ],
)
def test_an_impossible_build_is_refused(options, message, checkpoint_of, gpus, tmp_path):
    with pytest.raises(TrtkitError, match=message):
        build(checkpoint_of("llama"), tmp_path / "engine", **RTX4090 | options)
    assert not any(tmp_path.iterdir())


def test_standard_tensorrt_is_chosen_only_on_the_gpu_itself(gpus, installed):
    gpus(("RTX 4090", 8, 9))
    installed |= {STANDARD: "10.15.1", RTX: "1.7.1"}
    assert choose_target(None) == choose_target("l4") == PlanTarget(STANDARD, "10.15.1", 89, "RTX 4090")
    assert choose_target("rtx5090") == PlanTarget(RTX, "1.7.1", 120)
    installed[STANDARD] = "10.14.1"
    assert choose_target(None) == PlanTarget(RTX, "1.7.1", 89)


def test_doctor_says_that_tensorrt_llm_needs_another_environment(trtllm, installed, monkeypatch):
    monkeypatch.setattr(doctor, "_import_failure", lambda module, remedy: None)
    trtllm.set_gpus("NVIDIA H100", 90)
    installed[STANDARD] = "10.14.1"
    backends = doctor.diagnose().backends
    assert backends["tensorrt, built for a named GPU"] is None
    assert re.search(r"10\.15 or later.*environment of its own", backends["tensorrt, built and run here"])


def test_a_plan_is_refused_before_loading_where_it_cannot_run(built, gpus, installed, checkpoint_of):
    with pytest.raises(TrtkitError, match=r"plan for SM89.*no NVIDIA GPU was found.*export onnx"):
        LLM(built)
    with pytest.raises(TrtkitError, match="runs on a GPU, and no NVIDIA GPU"):
        LLM(checkpoint_of("llama"), backend="tensorrt")
    with pytest.raises(TrtkitError, match="is a tensorrt engine"):
        LLM(built, device="cpu")
    gpus(("RTX 5090", 12, 0))
    with pytest.raises(TrtkitError, match=r"this machine has a RTX 5090 \(SM120\)"):
        LLM(built)
    gpus(("L4", 8, 9))
    installed[RTX] = "1.8.0"
    with pytest.raises(TrtkitError, match=f"has 1.8.0; pip install tensorrt-rtx=={api.__version__}"):
        LLM(built)


def test_a_triton_repository_installs_the_release_that_built_the_plan(built, tmp_path):
    repository = export_triton(built, tmp_path / "models", prompt_lookup=False)
    assert f"tensorrt-rtx=={api.__version__}" in (repository.folder / "Dockerfile").read_text()
    assert "--gpus all" in repository.start[-1] and (repository.folder / "ensemble/1/engine/model.plan").exists()


def test_the_calls_that_need_a_gpu_fit_the_real_bindings():
    classes = {"context": api.IExecutionContext, "self._engine": api.ICudaEngine, "self._runtime": api.Runtime}
    classes |= {"api": api, "engine": api.ICudaEngine, "runtime": api.Runtime}
    classes |= {"self._config": api.IRuntimeConfig, "cache": api.IRuntimeCache}
    classes |= {"api.CudaGraphStrategy": api.CudaGraphStrategy}
    nodes = [node for module in (tensorrt_session, plan) for node in ast.walk(ast.parse(inspect.getsource(module)))]
    counts = {node.func: len(node.args) for node in nodes if isinstance(node, ast.Call)}
    used = [node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in classes]
    assert len(used) > 15
    for node in used:
        member = getattr(classes[ast.unparse(node.value)], node.attr)
        if node in counts and not inspect.isclass(member):
            signatures = re.findall(rf"{node.attr}\((self: .*)\) ->", member.__doc__)
            assert counts[node] in [len(re.findall(r", \w+: ", signature)) for signature in signatures], node.attr


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("name", [name for name in COVERED if name in TINY_MODELS])
def test_a_plan_matches_the_native_backend(name, checkpoint_of):
    prompts = [TOKENS, TOKENS[:30:-1], TOKENS[5:6]]
    try:
        llm = LLM(checkpoint_of(name), backend="tensorrt", **LIMITS)
    except TrtkitError as error:
        if re.search("not installed|FP8 weights from", str(error)):
            pytest.skip(str(error))
        raise
    with llm, LLM(checkpoint_of(name), device="cpu", **LIMITS) as native:
        found = np.concatenate(scheduled_logits(llm, prompts))
        assert mean_kl(found, np.concatenate([native.logits(prompt) for prompt in prompts])) < 1e-4
