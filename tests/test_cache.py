import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.tiny_models import edit_config, save_tiny_model
from support.tiny_tokenizers import save_tokenizer
from trtkit.build import native
from trtkit.cache import engine_for
from trtkit.convert import convert
from trtkit.errors import TrtkitError
from trtkit.model.recipe import Recipe
from trtkit.quantize import quantize
from trtkit.storage.engine_folder import EngineFolder
from trtkit.storage.source import Source


@pytest.fixture
def engines(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))
    return tmp_path / "home" / "engines"


@pytest.fixture
def model(tmp_path, engines):
    return save_tiny_model("llama", tmp_path / "my model [1]")


@pytest.fixture
def builds(monkeypatch):
    made, write_engine = [], native.write_engine

    def slow_write(checkpoint, output, *rest):
        made.append(output)
        time.sleep(0.1)
        write_engine(checkpoint, output, *rest)

    monkeypatch.setattr(native, "write_engine", slow_write)
    return made


def recipe_of(folder):
    return EngineFolder(folder).manifest.recipe


def test_an_engine_is_built_once_and_nothing_else_is_kept(model, engines, builds):
    with ThreadPoolExecutor(3) as pool:
        [folder] = set(pool.map(engine_for, [model] * 3))
    assert engine_for(model, quant="int8", layers="ffn") == engine_for(folder) == folder
    assert builds == list(engines.iterdir()) == [folder]
    assert recipe_of(folder) == Recipe("int8", "ffn")


def test_each_recipe_and_limit_has_its_own_engine(model, engines):
    choices = [{}, {"quant": "none"}, {"quant": "fp8"}, {"layers": "all"}, {"max_seq_len": 64}, {"max_batch_size": 64}]
    folders = [engine_for(model, **options) for options in choices]
    assert sorted(folders) == sorted(engines.iterdir())
    assert recipe_of(folders[1]) == Recipe()
    assert EngineFolder(folders[4]).limits.max_seq_len == 64


def test_a_changed_model_replaces_its_engine(model, engines):
    engine_for(model)
    edit_config(model, rms_norm_eps=0.25)
    folder = engine_for(model)
    assert EngineFolder(folder).spec.norm_eps == 0.25
    assert list(engines.iterdir()) == [folder]


def test_another_release_builds_its_own(model, engines, monkeypatch):
    earlier = engine_for(model)
    monkeypatch.setattr("trtkit.cache.__version__", "99")
    assert list(engines.iterdir()) == [earlier] != [engine_for(model)] == list(engines.iterdir())


def test_an_engine_with_a_flipped_bit_is_rebuilt(model):
    file = engine_for(model) / "weights.safetensors"
    whole = file.read_bytes()
    file.write_bytes(whole[:-2] + bytes([whole[-2] ^ 1]) + whole[-1:])
    assert engine_for(model) == file.parent and file.read_bytes() == whole


def test_a_cut_short_engine_is_rebuilt_and_leftovers_are_cleared(model, engines):
    folder = engine_for(model)
    (folder / "weights.safetensors").write_bytes(b"cut")
    (engines / f"{folder.name}.checkpoint").mkdir()
    (engines / f"{folder.name}.checkpoint" / "rank0.safetensors").touch()
    assert EngineFolder(engine_for(model)).weights
    assert list(engines.iterdir()) == [folder]


def test_a_checkpoint_keeps_its_format(model, tmp_path):
    floats, codes = convert(model, tmp_path / "floats"), quantize(model, tmp_path / "codes", quant="fp8")
    assert recipe_of(engine_for(floats)) == Recipe()
    assert recipe_of(engine_for(floats, quant="int8")) == Recipe("int8")
    assert recipe_of(engine_for(codes)) == Recipe("fp8")
    assert (codes / "rank0.safetensors").exists()
    with pytest.raises(TrtkitError, match=r"keeps the format that it has \(fp8"):
        engine_for(codes, quant="int8")


def test_bad_limits_are_refused_before_quantizing(model, capsys):
    with pytest.raises(TrtkitError, match="512 positions"):
        engine_for(model, max_seq_len=1000)
    assert "ModelOpt" not in capsys.readouterr().err


def test_a_cache_that_cannot_be_written_is_explained(model, engines):
    engines.parent.write_text("a file")
    with pytest.raises(TrtkitError, match="TRTKIT_HOME"):
        engine_for(model)


def test_a_hub_models_engine_is_replaced_when_its_tokenizer_arrives_and_other_commits_stay(model, engines, monkeypatch):
    def engine_at(commit):
        source = Source("huggingface", model, "owner/name", commit)
        monkeypatch.setattr("trtkit.cache.locate", lambda *_, **__: source)
        return engine_for("owner/name", quant="none")

    other, without = engine_at("a" * 40), engine_at("b" * 40)
    save_tokenizer(model)
    completed = engine_at("b" * 40)
    assert completed != without and sorted(engines.iterdir()) == sorted([other, completed])
