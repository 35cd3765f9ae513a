"""Holds the transformers backend's replies against transformers' own forward pass, without a cache."""

import json

import numpy as np
import torch

from support.any_model_checks import logits_of
from support.any_models import from_pretrained, sample_windows
from trtkit.convert.model import open_tree
from trtkit.model.limits import Limits
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.transformers.loading import open_transformers_engine
from trtkit.storage.source import locate

LIMITS = Limits(max_batch_size=4, max_seq_len=128, max_num_tokens=24)


def open_engine(folder, limits=LIMITS, **options):
    return open_transformers_engine(open_tree(locate(folder)), limits, **options)


def reference_network(folder):
    config = json.loads((folder / "config.json").read_text())
    capped = config.get("text_config", config).get("attn_logit_softcapping")
    return from_pretrained(folder, **({"attn_implementation": "eager"} if capped else {}))


def run(engine, prompts, reply_lengths):
    requests = [
        engine.prepare(prompt, SamplingParams(max_tokens=length, temperature=0, ignore_eos=True, logprobs=3))
        for prompt, length in zip(prompts, reply_lengths, strict=True)
    ]
    for request in requests:
        engine.add(request)
    while engine.busy:
        engine.step()
    return requests


def check_replies(network, requests, tolerance=2e-4):
    """The likeliest tokens of every step, and their log-probabilities."""
    for request in requests:
        logits = logits_of(network, torch.tensor([request.tokens[:-1]]))[0, request.prompt_length - 1 :]
        expected = torch.from_numpy(logits).log_softmax(-1).numpy()
        spread = logits[logits > -1e30].std()
        for row, token, found in zip(expected, request.reply, request.logprobs, strict=True):
            wanted = [row.max(), row[token], *row[list(found.top)]]
            np.testing.assert_allclose(
                [found.chosen, found.chosen, *found.top.values()], wanted, atol=tolerance * spread
            )


def check_engine(engine, network):
    """Prompts of many lengths, of which one takes two steps, and replies that end at different times."""
    windows = sample_windows(5, 30).tolist()
    prompts = [window[:length] for window, length in zip(windows, (3, 7, 30, 1, 12), strict=True)]
    check_replies(network, run(engine, prompts, (7, 3, 4, 5, 3)))
