"""What a report finds out about an engine beyond its KL: replies, speed and blame."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.ablation import Ablation
from trtkit.measure.corpus import Windows, own_prompts
from trtkit.measure.speed import measure_speed
from trtkit.model.kv_format import KvFormat
from trtkit.progress import progress
from trtkit.report import blame, examples
from trtkit.report.findings import Candidate, Rates
from trtkit.runtime.params import SamplingParams
from trtkit.storage.engine_folder import EngineFolder

SAMPLE_WINDOWS, SAMPLE_LEN = 2, 192  # each layer is tried on the starts of the first windows
TIMED_PROMPT, TIMED_REPLY = 128, 32
_REPLIES = 3
# Timed replies soon loop, and n-gram matches would then flatter the speed.
NO_SPECULATION: dict[str, Any] = {"max_batch_size": 1, "prompt_lookup": False}


class Diagnosis:
    """The unquantized engine stands in for the source."""

    def __init__(self, unquantized: EngineFolder, windows: Windows, length: int, device: str) -> None:
        self._unquantized = unquantized
        self._ablation = Ablation(unquantized, sample(windows))
        with (
            LLM(unquantized.folder, device=device, **NO_SPECULATION) as llm,
            progress("Timing the source model"),
        ):
            self._prompts = own_prompts(llm.engine, llm.tokenizer, _REPLIES, length)
            self._replies = examples.greedy_replies(llm, self._prompts)
            self.speed = _rates(llm)

    def with_replies_and_speed(self, candidate: Candidate, llm: LLM) -> Candidate:
        try:
            with progress(f"Timing {candidate.name}"):
                triples = zip(self._prompts, self._replies, examples.greedy_replies(llm, self._prompts), strict=True)
                replies = [examples.side_by_side(*triple, llm.tokenizer) for triple in triples]
                return replace(candidate, replies=replies, speed=_rates(llm))
        except TrtkitError as error:  # what is too damaged to run is what most needs the rest
            return replace(candidate, faults=[*candidate.faults, f"it cannot generate ({error})"])

    def with_blame(self, candidate: Candidate, engine: EngineFolder, kv_format: KvFormat) -> Candidate:
        return blame.blame_engine(candidate, engine, kv_format, self._unquantized, self._ablation)


def sample(windows: Windows) -> Windows:
    return [window[:SAMPLE_LEN] for window in windows[:SAMPLE_WINDOWS]]


def _rates(llm: LLM) -> Rates | None:
    if llm.engine.max_length < TIMED_PROMPT + TIMED_REPLY:
        return None
    params = SamplingParams(max_tokens=TIMED_REPLY, temperature=0, ignore_eos=True)
    speed = measure_speed(llm.engine, llm.spec.vocab_size, 1, TIMED_PROMPT, params, runs=3)
    return Rates(speed.prefill_tokens_per_s, speed.decode_tokens_per_s)
