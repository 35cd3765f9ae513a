"""Whole models of every family against transformers."""

import numpy as np
import pytest

from support.checkpoints import whole_weights
from support.gpu import DEVICE, INTERPRETED, TOLERANCE, relative_error, run_steps, tied_rows
from support.tiny_models import TINY_MODELS, reference_logits, reference_model, save_tiny_model
from trtkit.build import build
from trtkit.convert import convert
from trtkit.kernels.cuda.decoder import CudaDecoder
from trtkit.kernels.cuda.state import DeviceState
from trtkit.kernels.cuda.weights import upload
from trtkit.storage.checkpoint import Checkpoint
from trtkit.storage.engine_folder import EngineFolder

# The interpreter is slow, and the others differ from these only in what conversion does.
INTERPRETED_FAMILIES = ["llama3", "gpt2", "gemma2", "falcon_alibi", "granitemoe", "deepseek_v2_lite"]


def tokens_without_ties(checkpoint, count):
    """So that rounding sends none to another expert, and no row needs an excuse."""
    weights = whole_weights(checkpoint)
    rng = np.random.default_rng(0)
    tokens = rng.integers(200, size=count)
    for _ in range(10 * count):
        tied = tied_rows(checkpoint.spec, weights, tokens, 2 * TOLERANCE["float16"])
        if not tied.any():
            return tokens.tolist()
        tokens[tied] = rng.integers(200, size=tied.sum())
    pytest.fail("the router is always near a tie")


@pytest.mark.parametrize("name", INTERPRETED_FAMILIES if INTERPRETED else TINY_MODELS)
def test_logits_match_transformers(name, tmp_path):
    source = save_tiny_model(name, tmp_path / "source")
    checkpoint = convert(source, tmp_path / "checkpoint", dtype="float16")
    engine = EngineFolder(build(checkpoint, tmp_path / "engine", backend="native", max_seq_len=64).folder)
    state = DeviceState(engine.spec, upload(engine.spec, engine.weights, DEVICE, lambda _: None), engine.limits, 2)
    decoder = CudaDecoder(state, engine.limits)

    tokens = tokens_without_ties(Checkpoint(checkpoint), 42)
    [logits] = run_steps(lambda batch: decoder.run(batch).cpu().numpy(), [tokens], [(41,), (1,)], 2)
    errors = relative_error(logits, reference_logits(reference_model(source), tokens), axis=1)
    assert errors.max() < 2 * TOLERANCE["float16"]
