"""Models whose layers differ, through every stage."""

import pytest

from support.tiny_models import TOKENS, assert_close, reference_logits, reference_model, save_tiny_model
from trtkit import LLM, TrtkitError
from trtkit.build import build
from trtkit.convert import convert
from trtkit.export import export_hf
from trtkit.quantize import quantize
from trtkit.report import report

MIXED = [
    ("qwen3_moe", {"num_hidden_layers": 4, "mlp_only_layers": [1, 3]}, [True, False, True, False]),
    (
        "qwen2_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        [False, True, False, False],
    ),
]


@pytest.mark.parametrize(("name", "settings", "has_experts"), MIXED, ids=[name for name, *_ in MIXED])
def test_dense_layers_among_expert_layers(name, settings, has_experts, tmp_path):
    source = save_tiny_model(name, tmp_path / "source", **settings)
    with LLM(convert(source, tmp_path / "split", tp=2, pp=2, ep=2), device="cpu") as llm:
        assert [bool(layer.ffn.experts) for layer in llm.spec.layer_specs] == has_experts
        tokens = TOKENS[::2]  # with no near tie in a router, which 16-bit rounding may tip
        assert_close(llm.logits(tokens), reference_logits(reference_model(source), tokens))

    # TensorRT-LLM has not been shown to honour the pattern.
    with pytest.raises(TrtkitError, match="layers that differ in experts"):
        build(source, tmp_path / "engine", backend="trtllm", dry_run=True)
    with pytest.raises(TrtkitError, match="layers that differ in experts"):
        export_hf(source, tmp_path / "export")


def test_they_are_quantized_and_reported(tmp_path):
    name, settings, _ = MIXED[0]
    checkpoint = quantize(save_tiny_model(name, tmp_path / "source", **settings), tmp_path / "int8")
    [candidate] = report(checkpoint, tmp_path / "report", windows=1, window_len=32, quick=True).candidates
    assert 1e-6 < candidate.kl_mean < 0.02
