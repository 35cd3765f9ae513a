"""What a report finds out about an engine beyond its KL: replies and blame."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.llm import LLM
from trtkit.measure.ablation import Ablation
from trtkit.measure.corpus import Windows, own_prompts
from trtkit.model.kv_format import KvFormat
from trtkit.progress import progress
from trtkit.report import blame, examples
from trtkit.report.findings import Candidate
from trtkit.storage.engine_folder import EngineFolder

SAMPLE_WINDOWS, SAMPLE_LEN = 2, 192  # each layer is tried on the starts of the first windows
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
            progress("Letting the source model reply"),
        ):
            self._prompts = own_prompts(llm.engine, llm.tokenizer, _REPLIES, length)
            self._replies = examples.greedy_replies(llm, self._prompts)

    def with_replies(self, candidate: Candidate, llm: LLM) -> Candidate:
        try:
            with progress(f"Letting {candidate.name} reply"):
                triples = zip(self._prompts, self._replies, examples.greedy_replies(llm, self._prompts), strict=True)
                replies = [examples.side_by_side(*triple, llm.tokenizer) for triple in triples]
                return replace(candidate, replies=replies)
        except TrtkitError as error:  # what is too damaged to run is what most needs the rest
            return replace(candidate, faults=[*candidate.faults, f"it cannot generate ({error})"])

    def with_blame(self, candidate: Candidate, engine: EngineFolder, kv_format: KvFormat) -> Candidate:
        return blame.blame_engine(candidate, engine, kv_format, self._unquantized, self._ablation)


def sample(windows: Windows) -> Windows:
    """Of one length. Conversations differ, so of those it takes the first that are long enough."""
    length = min(SAMPLE_LEN, sorted(map(len, windows))[-SAMPLE_WINDOWS:][0])
    return [window[:length] for window in windows if len(window) >= length][:SAMPLE_WINDOWS]
