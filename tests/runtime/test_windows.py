from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from support.plain_ops import plain_logits
from support.specs import BASE, random_weights
from trtkit.kernels.panels import pack_weight
from trtkit.model.limits import Limits
from trtkit.runtime.device import open_engine
from trtkit.runtime.params import SamplingParams
from trtkit.runtime.speculative.planner import Speculator

GREEDY = SamplingParams(max_tokens=70, temperature=0, logprobs=0)
SPEC = replace(BASE, layers=3)
WEIGHTS = random_weights(SPEC)


@pytest.mark.parametrize("windows", [(24, 40, 40), (40, 0, 24)], ids=["windowed", "mixed"])
def test_a_request_longer_than_the_kv_cache_follows_the_reference(windows):
    spec, tokens = SPEC.with_windows(windows), np.random.default_rng(0).integers(203, size=330).tolist()
    packed = {name: pack_weight(weight) for name, weight in WEIGHTS.items()}
    with closing(open_engine(spec, packed, Limits(4, 416, 100), "cpu", kv_cache_tokens=224)) as engine:
        engine.speculator = Speculator(True, clock=float)
        [scored] = engine.generate([tokens], None)
        assert np.allclose(scored.logits, plain_logits(spec, WEIGHTS, tokens), atol=1e-2)

        reused, other = engine.generate([[*tokens, 1], tokens[::-2]], GREEDY)
        assert reused.cached_tokens == 320
        for request in (reused, other):
            logits = plain_logits(spec, WEIGHTS, request.tokens)[request.prompt_length - 1 : -1]
            expected = logits.max(1) - np.log(np.exp(logits).sum(1))
            assert [entry.chosen for entry in request.logprobs] == pytest.approx(expected, abs=1e-2)

        request = engine.prepare(tokens, replace(GREEDY, prompt_logprobs=1))
        engine.add(request)
        while engine.busy:
            engine.step()
        logprobs = scored.logits - np.log(np.exp(scored.logits).sum(1, keepdims=True))
        chosen = logprobs[np.arange(329), tokens[1:]]
        assert [entry.chosen for entry in request.prompt_logprobs] == pytest.approx(chosen, abs=1e-4)
        assert [next(iter(entry.top)) for entry in request.prompt_logprobs] == logprobs[:-1].argmax(1).tolist()
