"""A tuned checkpoint, in which one half of an FFN may be quantized and the other not."""

from functools import partial

import pytest

from support.gpu import DEVICE, TOLERANCE, relative_error, run_steps
from support.tiny_models import TOKENS, reference_logits, reference_model, save_tiny_model
from trtkit.build import build
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.cuda.weights import upload
from trtkit.model.recipe import Recipe
from trtkit.quantize import quantize
from trtkit.storage.engine_folder import EngineFolder


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_parts_kept_as_floats_beside_quantized_ones(quant, tmp_path, monkeypatch):
    pytest.importorskip("modelopt")
    monkeypatch.setattr("trtkit.quantize.Recipe", partial(Recipe, kept=("layers.0.ffn.down", "layers.1.ffn.gate_up")))
    source = save_tiny_model("llama", tmp_path / "source")
    checkpoint = quantize(source, tmp_path / "checkpoint", quant=quant, dtype="float16")
    engine = EngineFolder(build(checkpoint, tmp_path / "engine", backend="native", max_seq_len=64).folder)
    assert [engine.weights[f"layers.0.ffn.{name}"].format.name for name in ("down", "up")] == ["float16", quant]
    state = DeviceState(engine.spec, upload(engine.spec, engine.weights, DEVICE, lambda _: None), engine.limits, 2)
    decoder = CudaDecoder(state, engine.limits)

    [logits] = run_steps(lambda batch: decoder.run(batch).cpu().numpy(), [TOKENS[:9]], [(8,), (1,)], 2)
    expected = reference_logits(reference_model(source, checkpoint), TOKENS[:9])
    assert relative_error(logits, expected, axis=1).max() < 2 * TOLERANCE["float16"]
