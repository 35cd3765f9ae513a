"""What trtkit tells NVIDIA's `tensorrtllm` backend, and what it refuses to send there."""

import sys
from contextlib import closing
from types import ModuleType

import pytest

from support.tiny_chat import save_chat_model
from trtkit import SamplingParams
from trtkit.build import build
from trtkit.errors import ContextLengthError, TrtkitError
from trtkit.serve.triton.configs import backend_config
from trtkit.storage.engine_folder import EngineFolder

pytestmark = pytest.mark.usefixtures("trtllm")


def test_callers_share_no_blocks_and_a_model_without_a_window_gets_none(tmp_path):
    stored = EngineFolder(build(save_chat_model(tmp_path / "model"), tmp_path / "engine").folder)
    parameters = backend_config(stored, None).parameters
    assert parameters["enable_kv_cache_reuse"].string_value == "false"
    assert parameters["enable_chunked_context"].string_value == "true" and "max_attention_window_size" not in parameters


def test_what_the_backend_would_ignore_or_never_schedule_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", ModuleType("only the server has it"))
    from trtkit.serve.triton.backend_engine import BackendEngine

    flags = ["--use_paged_context_fmha", "disable"]
    folder = build(save_chat_model(tmp_path / "model"), tmp_path / "engine", max_num_tokens=64, flags=flags).folder
    with closing(BackendEngine(folder, {})) as engine:
        assert engine.prepare([1] * 64, SamplingParams(top_p=0.5, repetition_penalty=1.1, seed=1)).prompt_length == 64
        with pytest.raises(ContextLengthError, match="65 tokens"):
            engine.prepare([1] * 65, SamplingParams())
        with pytest.raises(TrtkitError, match="would ignore min_p"):
            engine.prepare([1], SamplingParams(min_p=0.1))
