"""What an accuracy measurement finds. report.json is these classes, field for field."""

from __future__ import annotations

from dataclasses import dataclass, field

BY_LAYER = "transformers"  # the `backend` of a candidate that was run a layer at a time


@dataclass(frozen=True)
class WeightError:
    name: str
    error: float  # the norm of the difference from the source, over the source's norm
    faulty_rows: int  # those that lie further off than rounding could have put them
    rows: int
    resembles: str | None  # the other weight whose values a faulty one holds
    format: str


@dataclass(frozen=True)
class LayerBlame:
    name: str
    index: int | None  # None for the embedding, the head and the KV cache
    kl: float  # on the sample, with only this layer taken from the candidate
    share: float  # of the sum over all of them


@dataclass(frozen=True)
class Choice:
    token: str | None
    probability: float


@dataclass(frozen=True)
class Moved:
    window: int
    position: int
    kl: float
    context: str | None  # None, like every token here, for a user's text that is not to be quoted
    next_token: str | None
    reference: Choice
    candidate: Choice


@dataclass(frozen=True)
class ReplyPair:
    """Two greedy replies: what they share, and how each goes on from the first token that differs."""

    prompt: str
    shared: str
    reference: list[str]  # that token, then the rest; empty where the replies are equal
    candidate: list[str]


@dataclass(frozen=True)
class Histogram:
    edges: list[float]  # the first and last bins also hold what lies beyond them
    counts: list[int]


@dataclass(frozen=True)
class Span:
    """Some positions of every window, counted from 1."""

    first: int
    last: int
    kl_mean: float


@dataclass(frozen=True)
class Yardstick:
    """A change to the source that people make freely, and its mean KL."""

    name: str
    kl: float


@dataclass(frozen=True)
class TaskScore:
    task: str
    metric: str
    questions: int
    reference: float
    candidate: float
    loss: float  # as a fraction of the reference's score; negative for a gain
    possible_loss: float  # the same at the bad end of the interval, if there is one
    interval: list[float] | None  # 95%, of candidate - reference, where a score is a mean over questions
    worse: int | None  # answers that flipped each way, where an answer is right or wrong
    better: int | None


@dataclass(frozen=True)
class Rates:
    """One that varied too much from round to round is None."""

    prefill_tokens_per_s: float | None
    decode_tokens_per_s: float | None


@dataclass(frozen=True)
class Candidate:
    name: str
    model: str
    recipe: str
    backend: str
    device: str
    bytes: int  # of its weights in memory
    disk_bytes: int  # of the folder that was measured
    perplexity: float
    kl_mean: float
    kl_standard_error: float
    kl_median: float
    kl_p99: float
    kl_max: float
    top1_agreement: float
    top5_agreement: float
    kl_histogram: Histogram
    kl_by_position: list[Span]
    moved: list[Moved]
    faults: list[str]  # what rounding cannot explain
    bits: float  # the mean over the matrices that its recipe's `layers` names, with their scales
    imported: bool  # another tool chose its codes
    tasks: list[TaskScore] = field(default_factory=list)
    # A quick report leaves out the rest. A model that is run a layer at a time has neither speed nor replies.
    caveat: str | None = None  # why blame is missing, or coarser than usual
    speed: Rates | None = None
    replies: list[ReplyPair] = field(default_factory=list)
    layers: list[LayerBlame] = field(default_factory=list)  # the costliest first, as in the next two
    outside_layers: list[LayerBlame] = field(default_factory=list)
    weights: list[WeightError] = field(default_factory=list)  # those that differ from the source


@dataclass(frozen=True)
class Baseline:
    model: str
    revision: str | None
    lora: str | None
    run_by: str  # "transformers", or "trtkit" where transformers lacks the family
    perplexity: float
    bytes: int
    disk_bytes: int  # of its weights' files
    runtime_kl: float | None  # of trtkit's unquantized run against transformers, on the first window
    speed: Rates | None  # of that run
    yardsticks: list[Yardstick]
    yardstick_windows: int  # they are measured on the first so many


@dataclass(frozen=True)
class Text:
    file: str | None  # None where the model wrote it
    windows: int
    window_len: int  # the longest
    positions: int
    tokens_sha256: str
    is_chat_log: bool  # each window is a conversation, and only the assistant's turns are scored


@dataclass(frozen=True)
class Findings:
    reference: Baseline
    candidates: list[Candidate]
    text: Text
