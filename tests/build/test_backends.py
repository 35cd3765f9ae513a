"""What no backend was told of is refused by all of them, through every way in."""

from dataclasses import dataclass, fields, replace
from functools import partial

import pytest

from support.tiny_models import save_tiny_model
from trtkit import LLM, TrtkitError
from trtkit.build import build
from trtkit.build.backends import BACKENDS, TRANSFORMERS
from trtkit.cache import engine_for
from trtkit.convert import convert
from trtkit.export import export_hf, export_onnx
from trtkit.inspection import inspect
from trtkit.model.families import FAMILIES
from trtkit.model.formats import FORMATS, WeightFormat
from trtkit.model.layers import Rope
from trtkit.model.recipe import Recipe
from trtkit.model.spec import LAYER_SETTINGS, ModelSpec
from trtkit.runtime.loading import OPENERS
from trtkit.storage.manifest import read_manifest, write_manifest

# transformers' own code needs to be told of nothing, so `auto` ends there.
OPTIONS = list(dict.fromkeys(x.option for x in BACKENDS.values() if x.option and x is not TRANSFORMERS))


@dataclass(frozen=True)
class LaterSpec(ModelSpec):
    sinks: bool = False


@dataclass(frozen=True)
class LaterRope(Rope):
    twist: float = 0.0


def later(value, kind, **added):
    return kind(**{field.name: getattr(value, field.name) for field in fields(value)}, **added)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))
    return save_tiny_model("llama", tmp_path / "model")


@pytest.fixture
def describe_with(monkeypatch):
    def install(change):
        llama = FAMILIES["llama"]
        monkeypatch.setitem(FAMILIES, "llama", replace(llama, describe=lambda config: change(llama.describe(config))))

    monkeypatch.setattr("trtkit.model.spec.LAYER_SETTINGS", LAYER_SETTINGS | {"sinks"})
    return install


def assert_refused_everywhere(model, trtllm, output, word, **recipe):
    """The machine has TensorRT-LLM and an H100, so that only the model can be the cause."""
    ways = [partial(export, model, output, **recipe) for export in (export_hf, export_onnx)]
    ways += [partial(LLM, model, backend=option, **recipe) for option in OPTIONS]
    if not recipe:
        ways += [partial(build, model, output, backend=option) for option in OPTIONS]
    for way in ways:
        with pytest.raises(TrtkitError, match=word):
            way()
    trtllm.remove_engine_backend()
    with pytest.raises(TrtkitError, match=f"trtllm-pytorch backend.*{word}"):
        LLM(model, backend="trtllm", **recipe)
    assert not output.exists() and not list(output.parent.glob("home/engines/*"))


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda spec: later(spec, LaterSpec, sinks=True), "sinks = True"),
        (lambda spec: replace(spec, rope=later(spec.rope, LaterRope, twist=1.0)), "rope.twist = 1.0"),
        (lambda spec: later(spec, LaterSpec).overriding([1], sinks=True), "layers that differ in sinks"),
        (lambda spec: spec.overriding([1], rope=later(spec.rope, LaterRope, twist=1.0)), "layers that differ in rope"),
    ],
)
def test_a_new_setting_is_refused(change, word, describe_with, model, trtllm, tmp_path):
    describe_with(change)
    found = inspect(model, gpu="H100")
    assert all(word in row[option] for row in (found.obstacles, *found.gpu_obstacles.values()) for option in OPTIONS)
    assert_refused_everywhere(model, trtllm, tmp_path / "output", word)
    planned = build(model, tmp_path / "output", dry_run=True)
    assert planned.backend == "transformers" and word in planned.reason


def test_a_new_setting_at_its_default_changes_nothing(describe_with, model):
    describe_with(lambda spec: replace(later(spec, LaterSpec), rope=later(spec.rope, LaterRope)))
    assert not any(inspect(model).obstacles.values())


@pytest.mark.parametrize("stored", [False, True])
def test_a_new_format_is_refused(stored, model, trtllm, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "int8-g4", WeightFormat("int8", group_size=4))
    if stored:
        model = convert(model, tmp_path / "checkpoint")
        write_manifest(model, replace(read_manifest(model), recipe=Recipe("int8-g4")))
    obstacles = inspect(model, gpu="H100").gpu_obstacles["int8-g4"]
    assert all("int8-g4" in obstacles[option] for option in OPTIONS)
    assert_refused_everywhere(model, trtllm, tmp_path / "output", "int8-g4", **({} if stored else {"quant": "int8-g4"}))


def test_every_backend_can_be_opened():
    assert set(OPENERS) == set(BACKENDS.values())


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"device": "cpu"}, "only on a GPU")],
)
def test_auto_passes_over_what_a_name_refuses_before_any_download(options, cause, model, trtllm, capsys):
    with pytest.raises(TrtkitError, match=cause):
        LLM("no such folder", backend="trtllm", **options)
    assert read_manifest(engine_for(model, quant="none", **options)).details["backend"] == "native"
    assert cause in capsys.readouterr().err
