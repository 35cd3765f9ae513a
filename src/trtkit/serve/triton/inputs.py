"""A Triton request's inputs, as a prompt and its sampling settings."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from trtkit.errors import TrtkitError
from trtkit.runtime.params import SamplingParams

_SAME_NAME = ("max_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty", "ignore_eos")


def read_inputs(tensors: Mapping[str, list[Any]], parameters: Collection[str]) -> tuple[str, SamplingParams, bool]:
    """Also returns whether to stream. Over HTTP, `parameters` are the keys that name no input."""
    single = {name: values[0] for name, values in tensors.items() if values}
    if unknown := [name for name in parameters if name not in tensors and not name.startswith("triton_")]:
        raise TrtkitError(f"{min(unknown):.100} is not an input of this model. Leave it out.")
    if any(tensors.get("bad_words", ())):
        raise TrtkitError("bad_words is not supported. Leave it out.")
    if single.get("beam_width", 1) != 1:
        raise TrtkitError("Beam search is not supported. Leave out beam_width.")

    # As in NVIDIA's ensemble, a filter of 0 is no filter, and a request is greedy unless it asks for chance.
    filters = {name: single[name] for name in ("top_k", "top_p") if single.get(name)}
    params = SamplingParams(
        temperature=single.get("temperature", float(bool(filters) or "seed" in single)),
        seed=single.get("seed"),
        stop=[_text(word, "stop_words") for word in tensors.get("stop_words", ()) if word],
        stop_token_ids=tensors.get("end_id", ()),
        **filters,
        **{name: single[name] for name in _SAME_NAME if name in single},
    )
    return _text(single["text_input"], "text_input"), params, single.get("stream", False)


def _text(data: bytes, name: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise TrtkitError(f"{name} is not valid UTF-8.") from None
