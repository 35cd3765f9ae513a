"""Replies against transformers' uncached forward pass, and what the self-check lets each kind of cache do."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from support.any_model_checks import logits_of
from support.any_models import sample_windows
from support.plain_ops import rounded_inputs
from support.transformers_backend import check_engine, open_engine, reference_network
from trtkit import TrtkitError
from trtkit.convert.model import open_tree
from trtkit.convert.module_tree.paged import PagedNetwork
from trtkit.convert.module_tree.skeleton import IS_TRANSFORMERS_4
from trtkit.model.limits import Limits
from trtkit.quantize import quantize
from trtkit.runtime.transformers.packed import PackedTensor
from trtkit.storage.source import locate

EVERYTHING = {"chunks", "stacks", "pads", "pads_prompts", "rewinds"}


def abilities_of(engine):
    return {name for name in EVERYTHING if getattr(engine.executor.abilities, name)}


@pytest.mark.parametrize(
    ("kind", "at_least"),
    [
        ("bloom", EVERYTHING),  # ALiBi, and a tied head
        ("gpt2", EVERYTHING),  # transposed matrices
        ("qwen2_vl", EVERYTHING),
        ("gemma2", EVERYTHING - {"rewinds"}),
        ("lfm2", {"stacks", "pads"}),
        ("mamba", {"stacks", "pads"}),
        ("openai-gpt", set()),  # which has no cache
    ],
)
def test_replies_are_those_of_transformers(kind, at_least, tiny):
    engine = open_engine(tiny(kind))
    assert abilities_of(engine) >= at_least
    check_engine(engine, reference_network(tiny(kind)))


@pytest.mark.parametrize(("kind", "quant"), [("gpt_oss", "nvfp4"), ("olmoe", "int4"), ("llama4_text", "fp8")])
def test_experts_stay_packed(kind, quant, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(PackedTensor, "_as_floats", lambda _: pytest.fail("a matrix was dequantized whole"))
    checkpoint = quantize(tiny(kind), tmp_path / "checkpoint", quant=quant, layers="all")
    engine, model = open_engine(checkpoint), open_tree(locate(checkpoint))
    held = engine.executor._calls.network.state_dict(keep_vars=True)
    for name, matrix in model.tree.outline.matrices.items():
        assert matrix.role not in ("expert", "attention") or held[name].packed.quantized
    check_engine(engine, PagedNetwork(model.tree_weights()).network)


class RoundedInputs(TorchFunctionMode):
    def __init__(self, weights):
        super().__init__()
        self.weights = weights

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.linear and (weight := self.weights.get(id(args[1]))):
            args = (torch.from_numpy(rounded_inputs(args[0].numpy(), weight)).float(), *args[1:])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("quant", ["fp8-w8a8", "nvfp4-w4a4"])
def test_activations_are_rounded(quant, tiny, tmp_path):
    (text := tmp_path / "text.txt").write_text("The river rose in the night, and the mill stood still. " * 8)
    checkpoint = quantize(tiny("persimmon"), tmp_path / "checkpoint", quant=quant, text=text)
    model, window = open_tree(locate(checkpoint)), sample_windows(1, 8)
    paged = PagedNetwork(model.tree_weights())
    weights = {
        id(paged.tensor(stored.parameters[0])): model.block(name, range(stored.shape[0]), 0)
        for name, stored in model.tree.weights.items()
        if stored.role == "ffn"
    }
    unrounded = logits_of(paged.network, window)[0]
    with RoundedInputs(weights):
        expected = logits_of(paged.network, window)[0]
    [request] = open_engine(checkpoint).generate(window.tolist(), None)
    # A value on the edge may round the other way, which moves that token's row and those after it.
    errors = np.abs(request.logits - expected).max(1)
    assert errors.min() < 1e-4 and errors.mean() < 0.3 * np.abs(unrounded - expected).max(1).mean()


def with_forward(monkeypatch, change):
    """Gives Persimmon a fault, in the embeddings that go into its layers."""
    from transformers import PersimmonModel

    forward = PersimmonModel.forward

    def faulty(self, input_ids, inputs_embeds=None, **arguments):
        cache = arguments.get("cache", arguments.get("past_key_values"))
        rows = change(self, self.get_input_embeddings()(input_ids), cache.get_seq_length() if cache else 0)
        return forward(self, inputs_embeds=rows, **arguments)

    monkeypatch.setattr(PersimmonModel, "forward", faulty)


def scaled_past_a_threshold(model, rows, cached):
    """By the place in the cache, which padding moves."""
    threshold = getattr(model.config, "floor_scale", 28)  # some releases drop a setting that the class lacks
    return rows * (1 + 0.05 * (cached + torch.arange(rows.shape[1]) >= threshold))[:, None]


def wrong_in_later_chunks(model, rows, cached):
    return rows * 1.02 if cached and rows.shape[1] > 1 else rows


def wrong_after_a_short_prompt(model, rows, cached):
    return rows * 1.02 if 0 < cached < 3 else rows


def with_state_in_the_module(model, rows, cached):
    if not cached:
        model.first = rows[:, :1]
    return rows + 0.1 * model.first


@pytest.mark.parametrize(
    ("fault", "left"),
    [
        (scaled_past_a_threshold, {"chunks", "stacks", "rewinds"}),
        (wrong_in_later_chunks, {"stacks", "pads", "pads_prompts"}),
        (wrong_after_a_short_prompt, EVERYTHING - {"rewinds"}),
        (with_state_in_the_module, set()),
    ],
)
def test_a_faulty_cache_is_used_only_where_it_is_right(fault, left, tiny, monkeypatch):
    with_forward(monkeypatch, fault)
    folder = tiny("persimmon", floor_scale=28)  # which the self-check's own sequences do not reach
    engine = open_engine(folder)
    assert abilities_of(engine) == left
    check_engine(engine, reference_network(folder))


def test_a_model_that_looks_ahead_is_refused(tiny, monkeypatch):
    with_forward(monkeypatch, lambda model, rows, cached: rows + 0.1 * rows.mean(1, keepdim=True))
    with pytest.raises(TrtkitError, match="only causal models"):
        open_engine(tiny("persimmon"))


def test_longrope_is_held_to_its_original_length(tiny):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
    fields = {"rope_scaling": rope} if IS_TRANSFORMERS_4 else {"rope_parameters": rope | {"rope_theta": 1e4}}
    folder = tiny("arcee", original_max_position_embeddings=64, **fields)
    with pytest.raises(TrtkitError, match="--max-seq-len 64"):
        open_engine(folder, Limits(1, 65, 65))
