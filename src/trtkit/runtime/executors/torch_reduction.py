"""Reduces rows of logits that lie in a torch tensor, on any device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

import numpy as np
import torch

from trtkit.runtime.sampling import Floats, append_sample
from trtkit.runtime.step import Chunk, Logprobs, StepOutput, rows_by_reduction


def reduce_tensor(logits: torch.Tensor, chunks: Sequence[Chunk]) -> StepOutput:
    """`logits` has the rows that `pack(chunks)` asks for, in any type of float.

    Rows are scored on the tensor's device. Those to sample from go to the host, whose sampler needs no Triton kernel.
    """
    logits, rows = logits.detach().float(), rows_by_reduction(chunks)

    def on_host(indices: list[int]) -> Floats:
        return (logits if len(indices) == len(logits) else logits[indices]).cpu().numpy()

    output = StepOutput([])
    if rows.sampled:
        samples = (sampling for chunk in chunks for sampling in chunk.samples)
        for row, sampling in zip(on_host(rows.sampled), samples, strict=True):
            append_sample(output, row, sampling)
    if rows.scored:
        targets, top_ks = scoring_targets(chunks)
        collect = start_scoring(
            logits[rows.scored].log_softmax(-1), torch.tensor(targets, device=logits.device), top_ks
        )
        if logits.is_cuda:
            torch.cuda.current_stream(logits.device).synchronize()
        output.scores = split_scores(collect(), chunks)
    if rows.raw:
        output.logits = split_logits(on_host(rows.raw), chunks)
    return output


def start_scoring(logprobs: torch.Tensor, targets: torch.Tensor, top_ks: Sequence[int]) -> Callable[[], list[Logprobs]]:
    """Each row's entry for its target, and its `top_ks` largest. Call the result once the device has caught up."""
    chosen = logprobs.gather(1, targets.long()[:, None])[:, 0]
    top = logprobs.topk(min(max(top_ks), logprobs.shape[1]))
    copies = [result.to("cpu", non_blocking=result.is_cuda) for result in (chosen, top.indices, top.values)]

    def collect() -> list[Logprobs]:
        rows = zip(top_ks, *(copy.tolist() for copy in copies), strict=True)
        return [Logprobs(own, dict(zip(ids[:top_k], values, strict=False))) for top_k, own, ids, values in rows]

    return collect


def scoring_targets(chunks: Sequence[Chunk]) -> tuple[list[int], list[int]]:
    """The target of each scored row, and its top-k."""
    scorings = [chunk.scoring for chunk in chunks if chunk.scoring]
    targets = [token for scoring in scorings for token in scoring.targets]
    return targets, [scoring.top_k for scoring in scorings for _ in scoring.targets]


def split_scores(scores: Iterable[Logprobs], chunks: Sequence[Chunk]) -> list[list[Logprobs]]:
    rest = iter(scores)
    return [list(islice(rest, len(chunk.scoring.targets))) for chunk in chunks if chunk.scoring]


def split_logits(logits: Floats, chunks: Sequence[Chunk]) -> list[Floats]:
    ends = np.cumsum([len(chunk.tokens) for chunk in chunks if chunk.wants_logits], dtype=int)
    return np.split(logits, ends)[:-1]
