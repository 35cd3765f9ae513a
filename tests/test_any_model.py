"""A varied twenty of the types that `python -m support.model_sweep` checks, all stored in the Hugging Face layout."""

import inspect

import pytest
import transformers

from support.any_models import decoder_types, save_tiny_model
from support.model_sweep import check_type

pytestmark = pytest.mark.filterwarnings("ignore")

TYPES = {
    "aya_vision": "int8",  # a tower, sliding windows and scaled logits
    "bloom": "int8",  # ALiBi
    "codegen": "nvfp4",  # parallel blocks, and attention of its own
    "deepseek_v32": "int4",  # MLA with an indexer
    "ergo": "int8",  # matrices that are no module's weight
    "falcon_h1": "int8",  # attention and Mamba side by side
    "gemma3n_text": "fp8",  # shared KV and several residual streams
    "gemma4_text": "int4",  # stacked experts
    "glm4_moe": "nvfp4",  # shared experts
    "gpt_oss": "nvfp4",  # transposed, interleaved stacks and attention sinks
    "gptj": "int8",
    "jamba": "int8",
    "lfm2": "int4",  # convolutions
    "llama4_text": "fp8",  # experts as one batch, and chunked attention
    "mamba2": "int8",  # no attention at all
    "minimax": "nvfp4",  # a cache of its own
    "nemotron_h": "fp8",  # layers with only a mixer or only an FFN
    "openai-gpt": "int4",  # Conv1D, and no cache
    "qwen3_next": "int8",  # DeltaNet
    "rwkv": "fp8",  # a state that is no cache
}
# These are held against transformers on both backends.
WITH_A_FAMILY = ("aya_vision", "gemma4_text", "glm4_moe", "gpt_oss", "nemotron_h", "qwen3_next")


@pytest.mark.parametrize(("kind", "quant"), TYPES.items())
def test_it_is_quantized_run_and_reported_as_transformers_computes_it(kind, quant, tmp_path):
    if kind not in decoder_types():
        pytest.skip(f"this transformers has no {kind}")
    if kind == "aya_vision" and "logit_scale" not in inspect.getsource(transformers.AyaVisionForConditionalGeneration):
        pytest.skip("this transformers leaves out Aya Vision's logit_scale, which later releases and its family apply")
    found = check_type(save_tiny_model(kind, tmp_path / kind), tmp_path, quant)
    assert found["backend"] == ("native" if kind in WITH_A_FAMILY else "transformers")
