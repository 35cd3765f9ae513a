"""Adapters handed to TensorRT-LLM's PyTorch backend, on the stand-in, against PEFT."""

from pathlib import Path

import pytest

from support.adapters import save_adapter
from support.tiny_models import TOKENS, assert_close, reference_logits, save_tiny_model
from trtkit import LLM, SamplingParams, TrtkitError
from trtkit.cache import engine_for
from trtkit.export import export_hf
from trtkit.quantize import quantize

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def own_cache(trtllm, tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_HOME", str(tmp_path / "home"))


def test_adapters_match_peft_on_an_export_with_a_padded_ffn_and_copied_kv_heads(trtllm, tmp_path):
    trtllm.set_gpus(count=4)
    source = save_tiny_model("llama", tmp_path / "model", intermediate_size=200)
    checkpoint = quantize(source, tmp_path / "checkpoint")
    settings = {
        "patterns": {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}, "use_rslora": True},
        "few": {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1]},
    }
    references = {
        name: save_adapter(source, tmp_path / name, checkpoint=checkpoint, **settings[name]) for name in settings
    }

    with LLM(checkpoint, tp=4, logits=True, loras={name: tmp_path / name for name in settings}) as llm:
        assert (trtllm.llm.saved["intermediate_size"], trtllm.llm.saved["num_key_value_heads"]) == (256, 4)
        for name, reference in references.items():
            assert_close(llm.logits(TOKENS, lora=name), reference_logits(reference, TOKENS))
        llm.generate([5, 6], SamplingParams(temperature=0, max_tokens=1))
        first, second, base = (result.lora_request for result in trtllm.llm.results)
        assert (first.lora_int_id, second.lora_int_id, base) == (1, 2, None)
    assert not Path(first.lora_path).exists()


@pytest.mark.parametrize(
    ("family", "targets", "options", "cause"),
    [
        ("mistral", ["q_proj", "up_proj"], {}, "this model's up_proj"),
        ("llama3", ["q_proj", "o_proj"], {}, "this model's o_proj"),
        ("mixtral", ["q_proj"], {}, "only to llama, phi3"),
        ("llama", ["q_proj"], {"prompt_lookup": True}, "beside draft tokens"),
    ],
)
def test_what_it_would_drop_is_refused_and_auto_goes_elsewhere(family, targets, options, cause, trtllm, tmp_path):
    source = save_tiny_model(family, tmp_path / "model", **({"sliding_window": None} if family.endswith("ral") else {}))
    save_adapter(source, tmp_path / "adapter", target_modules=targets)
    options = options | {"loras": {"a": tmp_path / "adapter"}, "quant": "none"}
    with pytest.raises(TrtkitError, match=cause):
        engine_for(source, backend="trtllm", **options)
    with pytest.raises(TrtkitError, match=cause):
        LLM(export_hf(source, tmp_path / "export", quant="none"), **options)
    with LLM(source, **options) as llm:
        assert (llm.backend, llm.device) == ("native", "cpu")


def test_an_engine_declines_and_auto_takes_the_pytorch_backend(trtllm, tmp_path):
    source = save_tiny_model("llama", tmp_path / "model")
    save_adapter(source, tmp_path / "adapter")
    with pytest.raises(TrtkitError, match="is a trtllm engine, and trtkit has no LoRA at run time"):
        LLM(engine_for(source, quant="none"), loras={"a": tmp_path / "adapter"})
    with LLM(source, quant="none", loras={"a": tmp_path / "adapter"}) as llm:
        assert llm.backend == "trtllm-pytorch"
