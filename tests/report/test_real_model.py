import pytest
import torch

from support.real_text import TEXT
from support.tiny_models import reference_model
from trtkit.report import report
from trtkit.runtime.text.tokenizer import Tokenizer
from trtkit.storage.source import locate

GPT2 = "openai-community/gpt2"


@pytest.mark.real_models
def test_real_weights_with_their_outliers_show_rounding_and_no_fault(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    found = report(GPT2, tmp_path / "out", text=tmp_path / "text", quant="int8", windows=1, window_len=128)
    [candidate] = found.candidates
    tokens = torch.tensor([Tokenizer(locate(GPT2).folder).encode(TEXT, add_special_tokens=False)[:128]])
    with torch.no_grad():
        loss = reference_model(GPT2)(tokens, labels=tokens).loss
    assert found.reference.perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    assert 1e-4 < candidate.kl_mean < 3e-3 and not candidate.faults and len(candidate.weights) == 24
    assert sum(layer.kl for layer in candidate.layers) == pytest.approx(candidate.kl_mean, rel=0.5)
